"""Attention over chosen keys as its formula, on a copy of each query's keys and values."""

import math

from heedful._core.arrays import Array, Arrays, index_dtype, indices
from heedful._core.checks import with_rank
from heedful._ops.attention.reference import softmax, widen
from heedful._ops.attention.spec import SoftmaxOutputs
from heedful._ops.sparse.spec import SparseCall

_PIECE_ELEMENTS = 1 << 24  # of the copies, where queries are taken some at a time


def queries_per_piece(call: SparseCall) -> int:
    elements = math.prod(call.k.shape[:-2]) * call.indices.shape[-1] * (call.k.shape[-1] + call.v.shape[-1])
    return max(_PIECE_ELEMENTS // max(elements, 1), 1)


def _chosen_rows(arrays: Arrays, rows: Array, chosen: Array, is_used: Array) -> Array:
    """(*batch, Hkv, Lq, n, size), with zeros in the unused places."""
    xp = arrays.xp
    if rows.shape[-2] == 0:
        rows = xp.sum(rows, axis=-2, keepdims=True)
    outer = [
        with_rank(indices(arrays, size, rows), rows.ndim, trailing=rows.ndim - 1 - axis)
        for axis, size in enumerate(rows.shape[:-2])
    ]
    return xp.where(is_used[..., None], widen(arrays, rows[(*outer, xp.where(is_used, chosen, 0))]), 0.0)


def attend(arrays: Arrays, call: SparseCall) -> SoftmaxOutputs:
    xp, (*batch, heads, queries, _), kv_heads = arrays.xp, call.q.shape, call.k.shape[-3]

    def by_query(x: Array) -> Array:
        """(*batch, Hkv, Lq, group, size)."""
        return x.reshape((*batch, kv_heads, heads // kv_heads, queries, x.shape[-1])).swapaxes(-2, -3)

    def by_head(x: Array) -> Array:
        return x.swapaxes(-2, -3).reshape((*batch, heads, queries, x.shape[-1]))

    with arrays.exact_arithmetic(call.q):
        chosen = xp.astype(call.indices, index_dtype(arrays))
        is_used = (chosen >= 0) & (chosen < call.k.shape[-2])
        k, v = (_chosen_rows(arrays, rows, chosen, is_used) for rows in (call.k, call.v))
        q = by_query(widen(arrays, call.q) * (call.scalar_scale if call.scales is None else call.scales))
        scores = xp.where(xp.any(is_used, axis=-1)[..., None, None], q, 0.0) @ k.mT
        if call.softcap is not None:
            scores = call.softcap * xp.tanh(scores / call.softcap)
        sinks = xp.full_like(widen(arrays, call.q[..., :1]), -math.inf)
        sinks = by_query(sinks if call.sinks is None else xp.broadcast_to(call.sinks, sinks.shape))
        weights, lse = softmax(arrays, xp.concat([xp.where(is_used[..., None, :], scores, -math.inf), sinks], axis=-1))
        return SoftmaxOutputs(xp.astype(by_head(weights[..., :-1] @ v), call.q.dtype, copy=False), by_head(lse))
