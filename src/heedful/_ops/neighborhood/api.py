"""Neighborhood attention."""

from collections.abc import Sequence
from typing import Any

from heedful._core.arrays import Array
from heedful._core.qkv import lse_if
from heedful._frameworks import Framework, framework_of
from heedful._ops.dispatch import compute
from heedful._ops.neighborhood.operation import NEIGHBORHOOD
from heedful._ops.neighborhood.options import check_fit, neighborhood_call
from heedful._ops.neighborhood.spec import NeighborhoodCall

PerAxis = int | Sequence[int]


def neighborhood_attention(
    q: Array,
    k: Array,
    v: Array,
    kernel_size: PerAxis,
    *,
    dilation: PerAxis = 1,
    stride: PerAxis = 1,
    causal: bool | Sequence[bool] = False,
    rpb: Array | None = None,
    key_mask: Array | None = None,
    extra_keys: Array | None = None,
    extra_values: Array | None = None,
    scale: float | Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Softmax attention in which each token of a 1-, 2- or 3-D map sees a window around itself.

    At a border the window shifts inwards, and keeps its size. Window arguments take one value, or one for each axis.

    Args:
        q: (batch, *spatial, H, D), a PyTorch tensor, a JAX array or a NumPy array.
        k: (batch, *spatial, Hkv, D). Query head h uses key head h // (H / Hkv).
        v: (batch, *spatial, Hkv, Dv).
        kernel_size: the keys in a window. An even one has the odd key before the query.
        dilation: the distance between them. kernel_size x dilation must fit the axis.
        stride: this many neighboring queries share a window. At most `kernel_size`, which gives separate blocks.
        causal: the window ends at the query.
        rpb: (H, 2 * kernel_size - 1, ...), added to the scaled score at (key - query) / dilation + kernel_size - 1.
            Differentiable.
        key_mask: bool or 0/1, (batch, *spatial). Padded keys may hold NaN; windows do not shift to avoid them.
        extra_keys: (batch, n, Hkv, D), seen by every query.
        extra_values: (batch, n, Hkv, Dv).
        scale, dropout, seed: as in `attention`.
        return_lse: also return the log of each softmax denominator, (batch, *spatial, H). Differentiable.
        backend: "cpu", "triton", "xla" or "reference" to force one.

    Returns:
        The output, (batch, *spatial, H, Dv); with `return_lse`, (output, lse).
    """
    framework, wanted = framework_of(q), lse_if(return_lse)
    windows, others = (kernel_size, dilation, stride, causal), (extra_keys, extra_values, scale, dropout, seed)
    call = neighborhood_call(framework, framework.adopt("q", q), k, v, windows, rpb, key_mask, *others)
    check_fit(call.lengths, call.kernels, call.dilations)
    outputs = compute(framework, NEIGHBORHOOD, call, wanted, backend)
    return neighborhood_results(framework, call, outputs.out, outputs.lse, return_lse)


def neighborhood_results(framework: Framework, call: NeighborhoodCall, out: Array, lse: Array, with_lse: bool) -> Any:
    """With their spatial axes again."""
    rows = (out.shape[0], *call.lengths, out.shape[-2])
    out = out.reshape((*rows, out.shape[-1]))
    return (out, framework.contiguous(lse.swapaxes(-2, -3)).reshape(rows)) if with_lse else out
