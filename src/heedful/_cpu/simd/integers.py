"""Vectors of signed integers, in 32 bits (`Words`) or 64 (`Wide`). No input traps, or gives LLVM an undefined value."""

from typing import Any

from llvmlite import ir

from heedful._cpu.compiler.language import F64, I32, I64, Builder, machine_type, primitive
from heedful._cpu.simd.vectors import FLOATS, Mask, Words
from heedful._cpu.target import LANES

DOUBLES, WIDE = ir.VectorType(F64, LANES), ir.VectorType(I64, LANES)


@machine_type(WIDE)
class Wide:
    """LANES 64-bit integers."""


def constant(kind: ir.VectorType, value: float) -> Any:
    return kind([value] * LANES)


def emit_truncation(b: Builder, x: Any, integers: ir.VectorType) -> Any:
    """Floats to integers. They saturate, and NaN gives the lowest."""
    limit = 2.0 ** (integers.element.width - 1)
    low, high = constant(x.type, -limit), constant(x.type, limit * (1 - 2.0 ** (-24 if x.type == FLOATS else -53)))
    x = b.select(b.fcmp_ordered(">", x, low), x, low)
    return b.fptosi(b.select(b.fcmp_ordered("<", x, high), x, high), integers)


def _nonzero(b: Builder, x: Any) -> Any:
    return b.select(b.icmp_signed("==", x, x.type(None)), constant(x.type, 1), x)


def emit_quotient(b: Builder, x: Any, y: Any) -> Any:
    """Towards zero. Dividing by zero counts as dividing by one."""
    if x.type != WIDE:  # no processor divides vectors of integers, and doubles are exact for these
        return emit_truncation(b, b.fdiv(b.sitofp(x, DOUBLES), b.sitofp(_nonzero(b, y), DOUBLES)), x.type)
    could_overflow = b.icmp_signed("==", y, constant(WIDE, -1))
    return b.select(could_overflow, b.neg(x), b.sdiv(x, b.select(could_overflow, constant(WIDE, 1), _nonzero(b, y))))


def emit_remainder(b: Builder, x: Any, y: Any) -> Any:
    return b.sub(x, b.mul(emit_quotient(b, x, y), _nonzero(b, y)))


def emit_shift(b: Builder, x: Any, bits: Any, left: bool) -> Any:
    most = constant(x.type, x.type.element.width - 1)
    is_inside = b.icmp_unsigned("<=", bits, most)
    bits = b.select(is_inside, bits, most)
    return b.select(is_inside, b.shl(x, bits), x.type(None)) if left else b.ashr(x, bits)


@primitive
def first_word(b: Builder, x: Words) -> int:
    return b.sext(b.extract_element(x, I32(0)), I64)


@primitive
def are_equal(b: Builder, x: Words, y: Words) -> Mask:
    return b.icmp_signed("==", x, y)


@primitive
def at_most(b: Builder, x: Words, limit: Words) -> Words:
    """As unsigned numbers, so that a negative one becomes the limit too."""
    return b.select(b.icmp_unsigned("<", x, limit), x, limit)
