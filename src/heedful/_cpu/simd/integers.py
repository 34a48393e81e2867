"""Vectors of signed integers, in 32 bits (`Words`) or 64 (`Wide`). No input traps, or gives LLVM an undefined value."""

from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import F64, I1, I32, I64, Builder, intrinsic, machine_type, primitive
from heedful._cpu.simd.vectors import Mask, Words
from heedful._cpu.target import LANES

DOUBLES, WIDE = ir.VectorType(F64, LANES), ir.VectorType(I64, LANES)


@machine_type(WIDE)
class Wide:
    """LANES 64-bit integers."""


def constant(kind: ir.Type, value: float) -> Any:
    return kind([value] * LANES)


def emit_truncation(b: Builder, x: Any, integers: ir.Type) -> Any:
    """Floats to integers. What does not fit, and NaN, gives the lowest, as x86's own instruction does."""
    limit = 2.0 ** (integers.element.width - 1)
    low, high = constant(x.type, -limit), constant(x.type, limit)
    x = b.select(b.fcmp_ordered(">", x, low), x, low)
    return b.fptosi(b.select(b.fcmp_ordered("<", x, high), x, low), integers)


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


def emit_power(b: Builder, base: Any, exponent: Any) -> Any:
    """By repeated squaring, until no lane's exponent has a bit left."""
    one, before, loop, after = constant(base.type, 1), b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    product, square, bits = (b.phi(base.type) for _ in range(3))
    result = b.select(b.icmp_signed("==", b.and_(bits, one), one), b.mul(product, square), product)
    rest = b.lshr(bits, one)
    for value, first, later in (product, one, result), (square, base, b.mul(square, square)), (bits, exponent, rest):
        value.add_incoming(first, before)
        value.add_incoming(later, loop)
    is_done = intrinsic(b, f"llvm.vector.reduce.and.v{LANES}i1", I1, b.icmp_signed("==", rest, rest.type(None)))
    b.cbranch(is_done, after, loop)
    b.position_at_end(after)
    return result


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
