"""exp, log and tanh on vectors, accurate to about two units in the last place. NaN stays NaN."""

import math

from heedful._cpu.compiler.language import I16, I32, Builder, inline, intrinsic, primitive
from heedful._cpu.simd.vectors import (
    FLOATS,
    Vec,
    absolute,
    bits_of,
    copy_sign,
    first_lane,
    fma,
    from_bits,
    maximum,
    minimum,
    select,
    signed_to_floats,
    splat,
    splat_word,
)
from heedful._cpu.target import LANES, TARGET

INFINITY = math.inf
LOWEST = -3.4028234663852886e38  # the most negative finite float32
_LOG2_E, _LN_2 = math.log2(math.e), math.log(2)

if LANES == 16 and "avx512dq" in TARGET.features:

    @primitive
    def _fraction(b: Builder, x: Vec) -> Vec:
        """x - floor(x), and 0 for an infinity."""
        return intrinsic(b, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, I32(9), x, I16(-1), I32(4))

    @primitive
    def _times_power_of_two(b: Builder, x: Vec, exponent: Vec) -> Vec:
        """x * 2**floor(exponent)."""
        return intrinsic(b, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, x, exponent, x, I16(-1), I32(4))

    @inline
    def _exp2(x: Vec, is_coarse: bool) -> Vec:
        r = _fraction(x)  # the polynomials are minimax fits on [0, 1], exact at 0
        if is_coarse:
            p = fma(fma(fma(splat(0.0770670414), r, splat(0.227644995)), r, splat(0.695116785)), r, splat(1.0))
            return _times_power_of_two(p, x)
        p = fma(fma(splat(0.00186713045), r, splat(0.00901702952)), r, splat(0.0557999137))
        p = fma(fma(fma(p, r, splat(0.24016445)), r, splat(0.693151312)), r, splat(1.0))
        return _times_power_of_two(p, x)

else:
    _ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127 in the low bits: the exponent field of 2**round(x)

    @inline
    def _exp2(x: Vec, is_coarse: bool) -> Vec:
        clamped = maximum(splat(-127.0), x)
        rounded = clamped + splat(_ROUNDER)
        r = clamped - (rounded - splat(_ROUNDER))  # the polynomials are minimax fits on [-1/2, 1/2], exact at 0
        if is_coarse:
            p = fma(fma(fma(splat(0.0550089292), r, splat(0.242210958)), r, splat(0.693282928)), r, splat(1.0))
            return p * from_bits(bits_of(rounded) << 23)
        p = fma(fma(splat(0.00132647273), r, splat(0.00967151277)), r, splat(0.0555073374))
        p = fma(fma(fma(p, r, splat(0.240222421)), r, splat(0.693146978)), r, splat(1.0))
        return p * from_bits(bits_of(rounded) << 23)


@inline
def exp(x: Vec) -> Vec:
    """e**x for x <= 88: exactly 1 at 0, and exactly 0 at minus infinity."""
    return _exp2(x * splat(_LOG2_E), False)


@inline
def coarse_exp(x: Vec) -> Vec:
    """The same within about 1e-4, for a result that is rounded to eight bits."""
    return _exp2(x * splat(_LOG2_E), True)


@inline
def exp_of(x: float) -> float:
    """e**x for one number of any size."""
    half = exp(minimum(splat(88.0), splat(x) * splat(0.5)))
    return first_lane(half * half)


@inline
def log(x: Vec) -> Vec:
    """The natural logarithm; NaN below zero."""
    # x = m * 2**exponent with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh(z) for z = (m - 1) / (m + 1).
    root_half = bits_of(splat(0.70710678))
    shifted = bits_of(x) + (bits_of(splat(1.0)) - root_half)
    exponent = signed_to_floats((shifted >> 23) - splat_word(127))
    m = from_bits((shifted & splat_word(0x7FFFFF)) + root_half)
    z = (m - splat(1.0)) / (m + splat(1.0))
    square = z * z
    series = fma(fma(fma(splat(2 / 9), square, splat(2 / 7)), square, splat(2 / 5)), square, splat(2 / 3))
    result = fma(exponent, splat(_LN_2), z * fma(series, square, splat(2.0)))
    result = select(x < splat(INFINITY), result, x)
    return select(splat(0.0) < x, result, select(x == splat(0.0), splat(-INFINITY), splat(math.nan)))


@inline
def tanh(x: Vec) -> Vec:
    size = absolute(x)
    decay = exp(size * splat(-2.0))
    far = copy_sign((splat(1.0) - decay) / (splat(1.0) + decay), x)
    # Near zero that subtraction cancels, and a large softcap would magnify the loss: use a minimax polynomial.
    square = x * x
    p = fma(
        fma(fma(splat(0.0172414879), square, splat(-0.0530454928)), square, splat(0.133258789)),
        square,
        splat(-0.333331439),
    )
    return select(size < splat(0.5), fma(p * square, x, x), far)
