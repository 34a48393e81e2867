"""Neighborhood attention as exact attention with a dense mask and bias."""

import math
from typing import Any

from heedful._core.arrays import Array, Arrays, indices
from heedful._ops.attention import reference as attention
from heedful._ops.attention.spec import SoftmaxOutputs
from heedful._ops.neighborhood.spec import NeighborhoodCall, Window, key_range


def neighbor_pairs(
    xp: Any, windows: list[Window], queries: Array, keys: Array, with_entries: bool
) -> tuple[Array, Array]:
    """For a column of query tokens and a row of keys: whether they are neighbors, and their entry in a head's `rpb`."""
    step = math.prod([window.length for window in windows])
    visible, entries = None, 0
    for window in windows:
        step = step // window.length
        query, key = queries // step % window.length, keys // step % window.length
        first, last = key_range(xp, window, query)
        in_window = (key >= first) & (key <= last) & ((key - first) % window.dilation == 0)
        visible = in_window if visible is None else visible & in_window
        if with_entries:
            entries = entries * (2 * window.kernel - 1) + (key - query) // window.dilation + window.kernel - 1
    return visible, xp.where(visible, entries, 0) if with_entries else None


def mask_and_bias(xp: Any, windows: list[Window], rpb: Array, queries: Array, keys: Array) -> tuple[Array, Array]:
    mask, entries = neighbor_pairs(xp, windows, queries, keys, rpb is not None)
    return mask, None if rpb is None else rpb[..., 0, :][..., entries]


def _followed_by(arrays: Arrays, pairs: Array, count: int, value: float) -> Array:
    if pairs is None:
        return None
    xp = arrays.xp
    return xp.concat(
        [pairs, xp.full((*pairs.shape[:-1], count), value, dtype=pairs.dtype, device=arrays.device_of(pairs))], axis=-1
    )


def attend(arrays: Arrays, call: NeighborhoodCall) -> SoftmaxOutputs:
    xp, tokens = arrays.xp, indices(arrays, call.q.shape[-2], call.q)
    mask, bias = mask_and_bias(xp, call.windows, call.rpb, tokens[:, None], tokens[None, :])
    dense = call.dense._replace(mask=mask, bias=bias)
    if call.extra_keys is not None:
        count = call.extra_keys.shape[-2]
        k, v = (
            xp.concat([own, xp.broadcast_to(extra, (*own.shape[:-2], count, own.shape[-1]))], axis=-2)
            for own, extra in ((call.k, call.extra_keys), (call.v, call.extra_values))
        )
        mask, key_mask = (_followed_by(arrays, pairs, count, 1) for pairs in (mask, call.key_mask))
        dense = dense._replace(
            k=k, v=v, mask=mask, key_mask=key_mask, bias=_followed_by(arrays, dense.bias, count, 0.0)
        )
    return attention.attend(arrays, dense)
