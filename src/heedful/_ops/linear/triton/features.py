"""The feature maps."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import narrow, widen
from heedful._gpu.operands import Tile, part_of
from heedful._ops.linear import spec as linear
from heedful._ops.linear.triton.job import ELU, RELU, LinearJob

_RELU_FLOOR = tl.constexpr(linear.RELU_FLOOR)


@triton.jit
def for_products(job: LinearJob, x: tl.tensor) -> tl.tensor:
    """Features and their sums need float32's range, which float16 lacks."""
    if job.q.pointer.dtype.element_ty == tl.bfloat16:
        x = narrow(x, tl.bfloat16)
    elif job.precision == "tf32" and x.dtype == tl.float32:  # a tensor core would truncate, and so shrink every output
        x = tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)
    else:
        x = widen(x)
    return x


@triton.jit
def bounded_exp(x: tl.tensor) -> tl.tensor:
    """Of an exponent that only rounding can make positive. NaN stays NaN."""
    return tl.exp(tl.where(x > 1, 1.0, x))


@triton.jit
def plain_features(job: LinearJob, x: tl.tensor) -> tl.tensor:
    if job.feature_map == RELU:
        x = tl.where(x <= 0, 0.0, x) + _RELU_FLOOR
    elif job.feature_map == ELU:
        x = tl.where(x > 0, x + 1, tl.exp(x))
    return x


@triton.jit
def plain_slopes(job: LinearJob, x: tl.tensor) -> tl.tensor:
    slopes = tl.full(x.shape, 1.0, tl.float32)
    if job.feature_map == RELU:
        slopes = tl.where(x <= 0, 0.0, slopes)
    elif job.feature_map == ELU:
        slopes = tl.where(x > 0, slopes, tl.exp(x))
    return slopes


@triton.jit
def log_factor(job: LinearJob, rows: Tile) -> tl.tensor:
    """FAVOR+'s -|x'|^2 / 2, for each row."""
    squares = tl.zeros(rows.valid.shape, tl.float32)
    for part in tl.range(job.dim.parts, num_stages=1):
        x = widen(part_of(rows, job.dim, part))
        squares += tl.sum(x * x, 1)
    return squares * (-0.5 * job.norm_scale)
