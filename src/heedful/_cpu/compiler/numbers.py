"""The operators on `int`, `float` and `bool`. They follow Python, but an `int` has 64 bits and nothing raises."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.builder import Builder
from heedful._cpu.compiler.ir import F64, I1, I64
from heedful._cpu.compiler.types import (
    NUMBERS,
    Double,
    Value,
    apply,
    common_kind,
    converted,
    define,
)

_COMPARISONS = {
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
    operator.ge: ">=",
    operator.gt: ">",
}


def constant(number: bool | int | float) -> Value:
    if isinstance(number, float):
        return Value(Double, F64(number))
    return Value(bool, I1(int(number))) if isinstance(number, bool) else Value(int, I64(int(number)))


def operate(b: Builder, key: Any, operands: Sequence[Value]) -> Value:
    """An operator. Numbers of different kinds first become the wider of the two."""
    if all(operand.kind in NUMBERS for operand in operands):
        kind = functools.reduce(common_kind, [operand.kind for operand in operands])
        kind = Double if key is operator.truediv and kind is not float else kind
        operands = [Value(kind, converted(b, operand, kind)) for operand in operands]
    return apply(b, key, operands)


def _divide(b: Builder, x: Any, y: Any, wants_quotient: bool) -> Any:
    """Rounding down. Dividing by zero gives zero."""
    known = y.constant if isinstance(y, ir.Constant) else 0
    if known > 0 and known.bit_count() == 1:
        return b.ashr(x, I64(known.bit_length() - 1)) if wants_quotient else b.and_(x, I64(known - 1))
    could_trap = b.icmp_unsigned("<", b.add(y, I64(1)), I64(2))  # 0 and -1, for which the quotient is x * y
    divisor = b.select(could_trap, I64(1), y)
    rest = b.srem(x, divisor)
    went_up = b.and_(b.icmp_signed("!=", rest, I64(0)), b.icmp_signed("<", b.xor(rest, divisor), I64(0)))
    if wants_quotient:
        return b.select(could_trap, b.mul(x, y), b.sub(b.sdiv(x, divisor), b.zext(went_up, I64)))
    return b.add(rest, b.select(went_up, divisor, I64(0)))


def _compare_floats(sign: str, b: Builder, x: Any, y: Any) -> Any:
    return (b.fcmp_unordered if sign == "!=" else b.fcmp_ordered)(sign, x, y)  # only != holds for NaN


def _compare_integers(sign: str, b: Builder, x: Any, y: Any) -> Any:
    return b.icmp_signed(sign, x, y)


_OF_INTEGERS = {
    operator.add: Builder.add_in_range,
    operator.sub: Builder.sub_in_range,
    operator.mul: Builder.mul,
    operator.floordiv: functools.partial(_divide, wants_quotient=True),
    operator.mod: functools.partial(_divide, wants_quotient=False),
    operator.lshift: Builder.shl,
    operator.rshift: Builder.ashr,
}
_OF_BITS = {operator.and_: Builder.and_, operator.or_: Builder.or_, operator.xor: Builder.xor}
_OF_FLOATS = {
    operator.add: Builder.fadd,
    operator.sub: Builder.fsub,
    operator.mul: Builder.fmul,
    operator.truediv: Builder.fdiv,
}

_kind: type
_emit: Any
for _kind, _operators in (int, _OF_INTEGERS | _OF_BITS), (bool, _OF_BITS):
    for _key, _emit in _operators.items():
        define(_key, _kind, [_kind, _kind], _emit)
for _key, _sign in _COMPARISONS.items():
    define(_key, bool, [int, int], functools.partial(_compare_integers, _sign))
define(operator.neg, int, [int], Builder.neg)
define(operator.invert, int, [int], Builder.not_)
define(operator.truth, bool, [bool], lambda b, x: x)
define(operator.truth, bool, [int], lambda b, x: b.icmp_signed("!=", x, I64(0)))

for _kind in Double, float:
    for _key, _emit in _OF_FLOATS.items():
        define(_key, _kind, [_kind, _kind], _emit)
    for _key, _sign in _COMPARISONS.items():
        define(_key, bool, [_kind, _kind], functools.partial(_compare_floats, _sign))
    define(operator.neg, _kind, [_kind], Builder.fneg)
    define(operator.truth, bool, [_kind], lambda b, x: b.fcmp_unordered("!=", x, x.type(0)))
