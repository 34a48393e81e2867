"""Logarithms and powers of float32 vectors, through float64, so that nearly every result is correctly rounded.

A user's function may truncate one, as T5's buckets do, and must then find the same integer as its framework.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from heedful._cpu.compiler.language import Builder, intrinsic
from heedful._cpu.simd.integers import DOUBLES, WIDE, constant
from heedful._cpu.simd.vectors import FLOATS
from heedful._cpu.target import LANES

_LN_2, _TINY = math.log(2), 1e-5
_ROUNDER = 1.5 * 2**52 + 1023  # adding it leaves round(x) + 1023 in the low bits: the exponent field of 2**round(x)
_ONE, _ROOT_HALF = 0x3FF0000000000000, 0x3FE6A09E667F3BCD


def _number(value: float) -> Any:
    return constant(DOUBLES, value)


def _of_doubles(b: Builder, name: str, *operands: Any) -> Any:
    return intrinsic(b, f"llvm.{name}.v{LANES}f64", DOUBLES, *operands)


def _polynomial(b: Builder, x: Any, coefficients: Sequence[float]) -> Any:
    result = _number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _of_doubles(b, "fmuladd", result, x, _number(coefficient))
    return result


def _exp2(b: Builder, x: Any) -> Any:
    for comparison, limit in (">", 1000.0), ("<", -1000.0):
        x = b.select(b.fcmp_ordered(comparison, x, _number(limit)), _number(limit), x)
    rounded = b.fadd(x, _number(_ROUNDER))
    rest = b.fsub(x, b.fsub(rounded, _number(_ROUNDER)))
    power = b.bitcast(b.shl(b.bitcast(rounded, WIDE), constant(WIDE, 52)), DOUBLES)
    return b.fmul(_polynomial(b, rest, [_LN_2**n / math.factorial(n) for n in range(11)]), power)


def _log2(b: Builder, x: Any) -> Any:
    # x = m * 2**exponent with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh(z) for z = (m - 1) / (m + 1).
    shifted = b.add(b.bitcast(x, WIDE), constant(WIDE, _ONE - _ROOT_HALF))
    field = b.bitcast(b.or_(b.lshr(shifted, constant(WIDE, 52)), b.bitcast(_number(2.0**52), WIDE)), DOUBLES)
    m = b.bitcast(b.add(b.and_(shifted, constant(WIDE, 2**52 - 1)), constant(WIDE, _ROOT_HALF)), DOUBLES)
    z = b.fdiv(b.fsub(m, _number(1.0)), b.fadd(m, _number(1.0)))
    series = _polynomial(b, b.fmul(z, z), [2 / _LN_2 / n for n in range(1, 17, 2)])
    result = _of_doubles(b, "fmuladd", z, series, b.fsub(field, _number(2.0**52 + 1023)))
    result = b.select(b.fcmp_ordered("<", x, _number(math.inf)), result, x)
    not_positive = b.select(b.fcmp_ordered("==", x, _number(0.0)), _number(-math.inf), _number(math.nan))
    return b.select(b.fcmp_ordered(">", x, _number(0.0)), result, not_positive)


def _unless_tiny(b: Builder, x: Any, result: Any, second_term: float) -> Any:
    is_tiny = b.fcmp_ordered("<", _of_doubles(b, "fabs", x), _number(_TINY))
    return b.select(is_tiny, _polynomial(b, x, [0.0, 1.0, second_term]), result)


def _log1p(b: Builder, x: Any) -> Any:
    return _unless_tiny(b, x, b.fmul(_log2(b, b.fadd(x, _number(1.0))), _number(_LN_2)), -0.5)


def _expm1(b: Builder, x: Any) -> Any:
    return _unless_tiny(b, x, b.fsub(_exp(b, x), _number(1.0)), 0.5)


def _pow(b: Builder, x: Any, y: Any) -> Any:
    def is_whole(value: Any) -> Any:
        return b.fcmp_ordered("==", _of_doubles(b, "floor", value), value)

    size = _of_doubles(b, "fabs", x)
    is_one = b.or_(b.fcmp_ordered("==", y, _number(0.0)), b.fcmp_ordered("==", size, _number(1.0)))
    result = b.select(is_one, _number(1.0), _exp2(b, b.fmul(y, _log2(b, size))))
    signed = b.select(is_whole(b.fmul(y, _number(0.5))), result, _of_doubles(b, "copysign", result, x))
    has_no_root = b.and_(b.fcmp_ordered("<", x, _number(0.0)), b.fcmp_ordered(">", x, _number(-math.inf)))
    return b.select(is_whole(y), signed, b.select(has_no_root, _number(math.nan), result))


def _exp(b: Builder, x: Any) -> Any:
    return _exp2(b, b.fmul(x, _number(1 / _LN_2)))


def _sinh(b: Builder, x: Any) -> Any:
    return b.fmul(b.fsub(_expm1(b, x), _expm1(b, b.fneg(x))), _number(0.5))


def _cosh(b: Builder, x: Any) -> Any:
    return b.fmul(b.fadd(_exp(b, x), _exp(b, b.fneg(x))), _number(0.5))


def _hypot(b: Builder, x: Any, y: Any) -> Any:
    result = _of_doubles(b, "sqrt", b.fadd(b.fmul(x, x), b.fmul(y, y)))
    for side in x, y:  # an infinity outweighs a NaN
        result = b.select(
            b.fcmp_ordered("==", _of_doubles(b, "fabs", side), _number(math.inf)), _number(math.inf), result
        )
    return result


def _through_doubles(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda b, *operands: b.fptrunc(emit(b, *[b.fpext(x, DOUBLES) for x in operands]), FLOATS)


_OF_DOUBLES: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "exp2": _exp2,
    "sinh": _sinh,
    "cosh": _cosh,
    "hypot": _hypot,
    "expm1": _expm1,
    "log": lambda b, x: b.fmul(_log2(b, x), _number(_LN_2)),
    "log2": _log2,
    "log10": lambda b, x: b.fmul(_log2(b, x), _number(math.log10(2))),
    "log1p": _log1p,
    "pow": _pow,
}
EMITTERS = {name: _through_doubles(emit) for name, emit in _OF_DOUBLES.items()}
