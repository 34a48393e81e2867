"""Rotary positions."""

from heedful._core.arrays import Array
from heedful._frameworks import framework_of


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Turn pairs of x's last axis: neighbours if `interleaved`, else one from each half."""
    xp, half = framework_of(x).xp, x.shape[-1] // 2
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    turned = xp.stack([first * cos - second * sin, first * sin + second * cos], axis=-1 if interleaved else -2)
    return xp.astype(turned.reshape((*turned.shape[:-2], 2 * half)), x.dtype, copy=False)
