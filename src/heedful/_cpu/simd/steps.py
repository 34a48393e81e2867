"""The operations of score and mask functions, on vectors. Each emits the code for the types that it meets."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from heedful._core.functions.dtypes import LIMITS
from heedful._core.functions.language import SMALL_NUMBER, Node
from heedful._core.functions.ranges import Range, ranges_of
from heedful._cpu.compiler import ir
from heedful._cpu.compiler.emitting import emit_call
from heedful._cpu.compiler.language import I32, Builder, intrinsic, primitive
from heedful._cpu.compiler.types import LLVM_TYPES
from heedful._cpu.runtime.jobs import BFLOAT16, FLOAT16
from heedful._cpu.simd import precise
from heedful._cpu.simd.dtypes import emit_rounded
from heedful._cpu.simd.functions import tanh
from heedful._cpu.simd.integers import (
    DOUBLES,
    WIDE,
    constant,
    emit_power,
    emit_quotient,
    emit_remainder,
    emit_shift,
    emit_truncation,
)
from heedful._cpu.simd.vectors import FLOATS, WORDS, Mask, Vec, emit_splat, emit_store
from heedful._cpu.target import LANES, TARGET

_MASK = LLVM_TYPES[Mask]
_TYPES = {"bool": _MASK, "float": FLOATS, "double": DOUBLES}
_X86_MODE_WITH_DENORMALS = 0x1F80


def _range_of_leaf(node: Node) -> Range:
    if node.op == "literal":
        return int(node.detail), int(node.detail)
    if node.op in ("query", "key"):
        return 0, 2**30
    return (-SMALL_NUMBER, SMALL_NUMBER) if node.kind == "int32" else LIMITS["int64"]


def vector_types(nodes: Sequence[Node]) -> list[ir.Type]:
    """64-bit integers take twice the registers and divide slowly, so those that must fit in 32 bits get 32."""
    lowest, highest = LIMITS["int32"]
    return [
        _TYPES.get(node.kind) or (WORDS if lowest <= low and high <= highest else WIDE)
        for node, (low, high) in zip(nodes, ranges_of(nodes, _range_of_leaf), strict=True)
    ]


def keep_denormals(b: Builder) -> None:
    """Until this kernel returns."""
    if TARGET.is_x86:
        mode = b.alloca(I32)
        b.store(I32(_X86_MODE_WITH_DENORMALS), mode)
        intrinsic(b, "llvm.x86.sse.ldmxcsr", ir.VOID, mode)


def _is_float(vector: ir.Type) -> bool:
    return vector in (FLOATS, DOUBLES)


def _converted(b: Builder, x: Any, target: ir.Type) -> Any:
    if x.type == target:
        return x
    if target == _MASK:
        return (b.fcmp_unordered if _is_float(x.type) else b.icmp_signed)("!=", x, x.type(None))
    if _is_float(x.type):
        return (
            (b.fpext if target == DOUBLES else b.fptrunc)(x, target)
            if _is_float(target)
            else emit_truncation(b, x, target)
        )
    if _is_float(target):
        return (b.uitofp if x.type == _MASK else b.sitofp)(x, target)
    return (b.zext if x.type == _MASK else b.sext if x.type == WORDS else b.trunc)(x, target)


def _from_c_library(name: str) -> Callable[..., Any]:
    def emit(b: Builder, *operands: Any) -> Any:
        vector = operands[0].type
        result, symbol = vector(ir.Undefined), name if vector == DOUBLES else f"{name}f"
        for lane in map(I32, range(LANES)):
            entry = intrinsic(b, symbol, vector.element, *[b.extract_element(x, lane) for x in operands])
            result = b.insert_element(result, entry, lane)
        return result

    return emit


def _from_llvm(name: str) -> Callable[..., Any]:
    return lambda b, x: intrinsic(b, f"llvm.{name}.v{LANES}f{64 if x.type == DOUBLES else 32}", x.type, x)


def _sigmoid(b: Builder, x: Any) -> Any:
    one = constant(x.type, 1.0)
    return b.fdiv(one, b.fadd(one, _of_floats("exp", x.type)(b, b.fneg(x))))


def _place(b: Builder, index: Any, length: Any) -> Any:
    """One that is out of range becomes the last."""
    place = b.select(b.icmp_signed("<", index, index.type(None)), b.add(index, length), index)
    last = b.sub(length, constant(length.type, 1))
    return b.select(b.icmp_unsigned("<", place, last), place, last)


def _extreme(comparison: str) -> Callable[..., Any]:
    """NaN wins, as in the frameworks."""
    return lambda b, x, y: b.select(b.or_(b.fcmp_ordered(comparison, x, y), b.fcmp_unordered("uno", x, x)), x, y)


_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "neg": Builder.fneg,
    "add": Builder.fadd,
    "sub": Builder.fsub,
    "mul": Builder.fmul,
    "div": Builder.fdiv,
    "min": _extreme("<"),
    "max": _extreme(">"),
    "abs": _from_llvm("fabs"),
    "sqrt": _from_llvm("sqrt"),
    "floor": _from_llvm("floor"),
    "round": _from_llvm("rint"),
    "rem": _from_c_library("fmod"),
    "sigmoid": _sigmoid,
    "float16": lambda b, x: emit_rounded(b, FLOAT16, x),
    "bfloat16": lambda b, x: emit_rounded(b, BFLOAT16, x),
    "hides": lambda b, x: b.fcmp_ordered("==", x, constant(x.type, -math.inf)),
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "neg": Builder.neg,
    "add": Builder.add,
    "sub": Builder.sub,
    "mul": Builder.mul,
    "div": emit_quotient,
    "rem": emit_remainder,
    "pow": emit_power,
    "min": lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y),
    "max": lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y),
    "abs": lambda b, x: b.select(b.icmp_signed("<", x, x.type(None)), b.neg(x), x),
    "index": _place,
    "place": _place,
    "not": lambda b, x: b.xor(x, _MASK([1] * LANES)),
    "and": Builder.and_,
    "or": Builder.or_,
    "xor": Builder.xor,
    "shift_left": functools.partial(emit_shift, left=True),
    "shift_right": functools.partial(emit_shift, left=False),
}


def _of_floats(op: str, vector: ir.Type) -> Callable[..., Any]:
    if op in _OF_FLOATS:
        return _OF_FLOATS[op]
    return precise.EMITTERS[op] if vector == FLOATS and op in precise.EMITTERS else _from_c_library(op)


def emit_step(b: Builder, op: str, result: ir.Type, *operands: Any) -> Any:
    if op == "tanh" and result == FLOATS:
        return emit_call(b, tanh, *operands)
    if op in ("convert", "detach", "divisor"):
        return _converted(b, operands[0], result)
    if op == "exact":
        return b.bitcast(operands[1], DOUBLES) if result == DOUBLES else operands[0]
    if op == "where":
        return b.select(operands[0], *[_converted(b, x, result) for x in operands[1:]])
    if _is_float(operands[0].type):
        if op in _COMPARISONS:
            return b.fcmp_ordered(_COMPARISONS[op], *operands)
        return _of_floats(op, operands[0].type)(b, *operands)
    widest = max([result, *(x.type for x in operands)], key=lambda vector: vector.element.width)
    given = [_converted(b, x, widest) for x in operands]
    found = b.icmp_signed(_COMPARISONS[op], *given) if op in _COMPARISONS else _OF_INTEGERS[op](b, *given)
    return _converted(b, found, result)


def on_floats(op: str) -> Callable[[Vec], Vec]:
    """A step as a primitive, for a kernel that needs its accuracy."""

    def step(b: Builder, x: Vec) -> Vec:
        return emit_step(b, op, FLOATS, x)

    return primitive(step)


class Row:
    """Values on the stack. They are written a vector at a time, and read one at a time, into every lane."""

    def __init__(self, b: Builder, vector: ir.Type, length: int) -> None:
        self._vector, self._stored = vector, WORDS if vector == _MASK else vector
        self._start = b.alloca(self._stored.element, length + LANES)

    def keep(self, b: Builder, place: Any, value: Any) -> None:
        emit_store(b, self._start, place, _converted(b, value, self._stored))

    def spread(self, b: Builder, place: Any) -> Any:
        return _converted(b, emit_splat(b, b.load(b.gep(self._start, [place]))), self._vector)
