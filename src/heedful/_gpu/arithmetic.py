"""Products, casts and functions that mean the same on every GPU and in Triton's interpreter."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # stands for the maximum of nothing, since -inf minus -inf is NaN
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # it takes bfloat16 for an integer, and does not round


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """sums + a @ b, with `a` rounded to b's dtype. `sums` is float32, or None."""
    a = narrow(a, b.dtype)
    if _INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, sums, input_precision=precision)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To float32's relative precision: near zero, where the exponential form cancels, it takes the series."""
    square = x * x
    series = tl.fma(square, tl.full((), 62 / 2835, tl.float32), -17 / 315)
    series = tl.fma(square, tl.fma(square, tl.fma(square, series, 2 / 15), -1 / 3), 1.0)
    return tl.where(square < 0.09, x * series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))


@triton.jit
def clamp(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0
