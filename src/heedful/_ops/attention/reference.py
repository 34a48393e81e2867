"""Exact attention as its formula."""

import math

from heedful._core import dropout
from heedful._core.arrays import Array, Arrays
from heedful._ops.attention.functions import kept_pairs, modified_scores, with_mask_faults
from heedful._ops.attention.spec import AttentionCall, SoftmaxOutputs
from heedful._ops.attention.visibility import Places, in_reach, intersect, places, without_unreachable


def widen(arrays: Arrays, array: Array) -> Array:
    """Half precision as float32; wider types as they are."""
    return array if arrays.dtype_name(array) == "float64" else arrays.xp.astype(array, arrays.xp.float32, copy=False)


def grouped_product(left: Array, right: Array) -> Array:
    """(*batch, H, L, n) times (*batch, Hkv, n, m), without repeating the shared heads."""
    *batch, heads, length, size = left.shape
    kv_heads = right.shape[-3]
    product = left.reshape((*batch, kv_heads, heads // kv_heads * length, size)) @ right
    return product.reshape((*batch, heads, length, right.shape[-1]))


def _per_query(arrays: Arrays, per_sequence: Array, at: Places) -> Array:
    if at.sequence is None or per_sequence.shape[-2] == 1:
        return per_sequence
    if per_sequence.shape[-2] == 0:
        return arrays.xp.sum(per_sequence, axis=-2, keepdims=True)
    return arrays.xp.take_along_axis(per_sequence, at.sequence, axis=-2)


def visible_pairs(arrays: Arrays, call: AttentionCall, at: Places, reach: Array) -> Array:
    """What `reach`, the mask and the bias all allow, or None for everything."""
    by_bias = None if call.bias is None else call.bias != -math.inf
    return intersect(reach, call.mask, kept_pairs(arrays, call, at), by_bias)


def final_scores(arrays: Arrays, call: AttentionCall, at: Places, reach: Array, visible: Array) -> Array:
    # Hidden entries are replaced before each step, not only at the end: a gradient of 0 times NaN is NaN.
    xp, q = arrays.xp, widen(arrays, call.q)
    if visible is not None:
        q = xp.where(xp.any(visible, axis=-1, keepdims=True), q, 0.0)
    k = without_unreachable(arrays, reach, widen(arrays, call.k))
    scores = grouped_product(q * (call.scalar_scale if call.scales is None else call.scales), k.mT)
    if call.softcap is not None:
        scores = call.softcap * xp.tanh((scores if visible is None else xp.where(visible, scores, 0.0)) / call.softcap)
    if call.alibi is not None:
        distance = xp.astype(xp.abs(at.query + at.offset - at.key), scores.dtype)
        scores = scores - _per_query(arrays, call.alibi, at) * distance
    if call.bias is not None:
        scores = scores + widen(arrays, call.bias)
    if visible is not None:
        scores = with_mask_faults(arrays, call, at, xp.where(visible, scores, -math.inf))
    return modified_scores(arrays, call, at, scores) if call.score_mod else scores


def softmax(arrays: Arrays, logits: Array) -> tuple[Array, Array]:
    """Weights and `lse` along the last axis; zeros and -inf, with zero gradients, where all logits are -inf."""
    xp = arrays.xp
    row_max = arrays.stop_gradient(xp.max(logits, axis=-1, keepdims=True))
    empty = row_max == -math.inf
    weights = xp.exp(xp.where(empty, -math.inf, logits - xp.where(empty, 0.0, row_max)))
    row_sum = xp.where(empty, 1.0, xp.sum(weights, axis=-1, keepdims=True))
    return weights / row_sum, row_max + xp.log(row_sum)


def sink_logits(arrays: Arrays, call: AttentionCall, at: Places) -> Array:
    """For each query, (*batch, H, Lq, 1); -inf where there is no sink."""
    xp = arrays.xp
    none = xp.full_like(widen(arrays, call.q[..., :1]), -math.inf)
    if call.sinks is None:
        return none
    sinks = xp.broadcast_to(call.sinks, none.shape)
    return sinks if at.is_packed_row is None else xp.where(at.is_packed_row, sinks, none)


def after_dropout(arrays: Arrays, call: AttentionCall, at: Places, weights: Array) -> Array:
    if not call.dropout:
        return weights
    xp, (dtype, word) = arrays.xp, dropout.words_of(arrays)
    indices = at.query + (call.first_query or 0), at.key + (call.first_key or 0)
    query, key = (xp.astype(index, dtype, copy=False) for index in indices)
    kept = dropout.is_kept(_per_query(arrays, call.seeds, at), query, key, call.dropout, word)
    return weights * xp.astype(kept, weights.dtype) * dropout.keep_scale(call.dropout)


def _weights(arrays: Arrays, call: AttentionCall, at: Places, reach: Array) -> tuple[Array, Array]:
    xp, visible = arrays.xp, visible_pairs(arrays, call, at, reach)
    scores = final_scores(arrays, call, at, reach, visible)
    weights, lse = softmax(arrays, xp.concat([scores, sink_logits(arrays, call, at)], axis=-1))
    weights = weights[..., :-1] if visible is None else xp.where(visible, weights[..., :-1], 0.0)
    return after_dropout(arrays, call, at, weights), lse


def weights(arrays: Arrays, call: AttentionCall) -> tuple[Array, Array]:
    """The (*batch, H, Lq, Lk) weights, and `lse` of shape (*batch, H, Lq, 1)."""
    with arrays.exact_arithmetic(call.q):
        at = places(arrays, call)
        result, lse = _weights(arrays, call, at, in_reach(call, at))
        return arrays.xp.astype(result, call.q.dtype, copy=False), lse


def attend(arrays: Arrays, call: AttentionCall) -> SoftmaxOutputs:
    with arrays.exact_arithmetic(call.q):
        at = places(arrays, call)
        reach = in_reach(call, at)
        probabilities, lse = _weights(arrays, call, at, reach)
        out = grouped_product(probabilities, without_unreachable(arrays, reach, widen(arrays, call.v)))
        out = arrays.xp.where(lse == -math.inf, 0.0, out)
        return SoftmaxOutputs(arrays.xp.astype(out, call.q.dtype, copy=False), lse)
