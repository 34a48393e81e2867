"""The feature maps that need no stabilising, and their slopes. FAVOR is in `sources.py` and `readers.py`."""

from heedful._cpu.compiler.language import inline
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.vectors import Vec, maximum, minimum, select, splat
from heedful._ops.linear.cpu.job import ELU, RELU
from heedful._ops.linear.spec import RELU_FLOOR


@inline
def plain_feature(feature_map: int, x: Vec) -> Vec:
    zero = splat(0.0)
    if feature_map == RELU:
        return maximum(zero, x) + splat(RELU_FLOOR)
    if feature_map == ELU:
        return select(zero < x, x + splat(1.0), exp(minimum(zero, x)))
    return x


@inline
def plain_slope(feature_map: int, x: Vec, feature: Vec) -> Vec:
    zero, one = splat(0.0), splat(1.0)
    if feature_map == RELU:
        return select(zero < x, one, zero)
    return select(zero < x, one, feature) if feature_map == ELU else one
