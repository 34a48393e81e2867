"""Neighborhood attention as exact attention with a dense mask and bias."""

import math
from typing import Any

from heedful._kernels.reference import attention
from heedful._spec.arrays import Array, Arrays
from heedful._spec.neighborhood import NeighborhoodCall, Window, key_range


def neighbor_pairs(arrays: Arrays, windows: list[Window], device: Any, with_entries: bool) -> tuple[Array, Array]:
    """For each query and key: whether the key is a neighbor, and its entry in a head's flattened `rpb`."""
    xp, step = arrays.xp, math.prod([window.length for window in windows])
    tokens = xp.arange(step, dtype=xp.int64, device=device)
    visible, entries = True, 0
    for window in windows:
        step = step // window.length
        key = tokens // step % window.length
        first, last = key_range(xp, window, key[:, None])
        visible = (key >= first) & (key <= last) & ((key - first) % window.dilation == 0) & visible
        if with_entries:
            entries = entries * (2 * window.kernel - 1) + (key - key[:, None]) // window.dilation + window.kernel - 1
    return visible, xp.where(visible, entries, 0) if with_entries else None


def _followed_by(arrays: Arrays, pairs: Array, count: int, value: bool | float) -> Array:
    if pairs is None:
        return None
    xp = arrays.xp
    return xp.concat(
        [pairs, xp.full((*pairs.shape[:-1], count), value, dtype=pairs.dtype, device=pairs.device)], axis=-1
    )


def attend(arrays: Arrays, call: NeighborhoodCall) -> tuple[Array, Array]:
    """The output, and `lse` of shape (*batch, H, N, 1)."""
    xp, (mask, entries) = arrays.xp, neighbor_pairs(arrays, call.windows, call.q.device, call.rpb is not None)
    dense = call.dense._replace(mask=mask, bias=None if entries is None else call.rpb[..., 0, :][..., entries])
    if call.extra_keys is not None:
        count = call.extra_keys.shape[-2]
        k, v = (
            xp.concat([own, xp.broadcast_to(extra, (*own.shape[:-2], count, own.shape[-1]))], axis=-2)
            for own, extra in ((call.k, call.extra_keys), (call.v, call.extra_values))
        )
        mask, key_mask = (_followed_by(arrays, pairs, count, True) for pairs in (mask, call.key_mask))
        dense = dense._replace(
            k=k, v=v, mask=mask, key_mask=key_mask, bias=_followed_by(arrays, dense.bias, count, 0.0)
        )
    return attention.attend(arrays, dense)
