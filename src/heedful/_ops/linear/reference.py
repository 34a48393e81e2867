"""Linear attention in array operations: the formula within a chunk of tokens, and a state between chunks.

Features of "favor" stay logarithms until a maximum has been subtracted from them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from heedful._core.arrays import Array, Arrays
from heedful._ops.attention.reference import widen
from heedful._ops.linear.spec import NO_MAX, RELU_FLOOR, LinearCall, LinearOutputs

CHUNK = 32  # "favor" forms chunk x chunk x features terms at once


class State(NamedTuple):
    sums: Array  # the values' sums, then the features' as one more row
    feature_max: Array


def features(xp: Any, call: LinearCall, x: Array) -> Array:
    """phi(x); for "favor", its logarithm without the factor of `_log_factor`."""
    if call.projection is not None:
        x = x @ (call.projection.mT * x.shape[-1] ** -0.25)
    if call.feature_map == "relu":
        return xp.where(x <= 0, 0.0, x) + RELU_FLOOR
    if call.feature_map == "elu":
        return xp.where(x > 0, x + 1, xp.exp(xp.where(x > 0, 0.0, x)))
    return x


def _log_factor(xp: Any, x: Array) -> Array:
    return xp.sum(x * x, axis=-1, keepdims=True) * (-0.5 * x.shape[-1] ** -0.5)


def keys_and_values(arrays: Arrays, call: LinearCall) -> tuple[Array, Array]:
    """For each query head: the keys' features, nil at padding, and the values with a column of ones."""
    xp, k, v = arrays.xp, widen(arrays, call.k), widen(arrays, call.v)
    real, favor = None if call.key_mask is None else call.key_mask.mT, call.feature_map == "favor"
    if real is not None:
        k, v = xp.where(real, k, 0.0), xp.where(real, v, 0.0)
    keys = features(xp, call, k) + _log_factor(xp, k) if favor else features(xp, call, k)
    if real is not None:
        keys = xp.where(real, keys, -math.inf if favor else 0.0)
    values, group = xp.concat([v, xp.ones_like(v[..., :1])], axis=-1), call.q.shape[-3] // k.shape[-3]
    return (keys, values) if group == 1 else (xp.repeat(keys, group, axis=-3), xp.repeat(values, group, axis=-3))


def _first_state(arrays: Arrays, call: LinearCall, values: Array) -> State:
    xp = arrays.xp
    if call.values is not None:
        return State(xp.concat([call.values, call.feature_sums], axis=-2), call.feature_max)
    sums = xp.zeros(
        (*values.shape[:-2], values.shape[-1], call.features), dtype=values.dtype, device=arrays.device_of(values)
    )
    return State(sums, sums[..., :1, :] + NO_MAX if call.feature_map == "favor" else None)


def _largest(arrays: Arrays, parts: list[Array], axis: int) -> Array:
    xp = arrays.xp
    return arrays.stop_gradient(xp.clip(xp.max(xp.concat(parts, axis=axis), axis=axis, keepdims=True), min=NO_MAX))


def _absorb(arrays: Arrays, state: State, keys: Array, values: Array, key_decay: Any, state_decay: Any) -> State:
    """Add keys to the state. The decays are from each key, and from the old state, to the last of these tokens."""
    xp = arrays.xp
    if state.feature_max is None:
        return State(state.sums * xp.exp(state_decay) + values.mT @ (keys * xp.exp(key_decay)), None)
    feature_max = _largest(arrays, [state.feature_max + state_decay, keys + key_decay], axis=-2)
    kept = xp.exp(state.feature_max - feature_max + state_decay)
    return State(state.sums * kept + values.mT @ xp.exp(keys - feature_max + key_decay), feature_max)


def _read(arrays: Arrays, state: State, queries: Array) -> tuple[Array, Array]:
    """The queries' weighted sums, divided by exp(shift); and the shifts."""
    if state.feature_max is None:
        return queries @ state.sums.mT, None
    shifts = _largest(arrays, [queries + state.feature_max], axis=-1)
    return arrays.xp.exp(queries + state.feature_max - shifts) @ state.sums.mT, shifts


def causal_chunk(
    arrays: Arrays, state: State, queries: Array, keys: Array, values: Array, log_decay: Array
) -> tuple[Array, Array, State]:
    """What `_read` gives, with each query also seeing the chunk's keys up to its own; and the next state."""
    xp = arrays.xp
    index = xp.arange(queries.shape[-2], device=arrays.device_of(queries))
    visible = index[:, None] >= index
    from_state = xp.cumulative_sum(log_decay, axis=-2)
    # Each pair has a sum of its own: a difference of running sums would be NaN after -inf.
    from_key = xp.cumulative_sum(xp.where(index[:, None] > index, log_decay, 0.0), axis=-2)
    if state.feature_max is None:
        past, shifts = queries * xp.exp(from_state), None
        weights = xp.where(visible, queries @ keys.mT, 0.0) * xp.exp(from_key)
    else:
        terms = queries[..., None, :] + keys[..., None, :, :] + from_key[..., None]
        terms, past = xp.where(visible[..., None], terms, -math.inf), queries + state.feature_max + from_state
        shifts = _largest(arrays, [past, xp.max(arrays.stop_gradient(terms), axis=-1)], axis=-1)
        past, weights = xp.exp(past - shifts), xp.sum(xp.exp(terms - shifts[..., None]), axis=-1)
    after = _absorb(arrays, state, keys, values, from_key[..., -1:, :].mT, from_state[..., -1:, :])
    # One product, not two: in jaxlib 0.10, one with an empty state's constant zeros reads uninitialised memory.
    return xp.concat([past, weights], axis=-1) @ xp.concat([state.sums.mT, values], axis=-2), shifts, after


def _chunk_by_chunk(arrays: Arrays, state: State, *tokens: Array) -> tuple[Array, Array, State]:
    """`causal_chunk` for any number of tokens."""
    xp, sums, shifts = arrays.xp, [], []
    for start in range(0, tokens[0].shape[-2], CHUNK):
        chunk_sums, chunk_shifts, state = causal_chunk(
            arrays, state, *[x[..., start : start + CHUNK, :] for x in tokens]
        )
        sums.append(chunk_sums)
        shifts.append(chunk_shifts)
    return xp.concat(sums, axis=-2), None if state.feature_max is None else xp.concat(shifts, axis=-2), state


def _decays(xp: Any, call: LinearCall, values: Array) -> Array:
    zeros = xp.zeros_like(values[..., :1])
    if call.log_decay is None:
        return zeros
    return zeros + (call.log_decay if call.key_mask is None else xp.where(call.key_mask.mT, call.log_decay, 0.0))


def normalized(arrays: Arrays, call: LinearCall, sums: Array, shifts: Array) -> tuple[Array, Array]:
    """The output and `lse`, from what `_read` gives."""
    xp = arrays.xp
    out, empty = sums[..., :-1], sums[..., -1:] == 0
    row_sum = xp.where(empty, 1.0, sums[..., -1:])
    lse = xp.log(row_sum)
    if shifts is not None:
        shifts = shifts + _log_factor(xp, widen(arrays, call.q)) - math.log(call.features)
        lse, out = lse + shifts, out if call.normalize else out * xp.exp(shifts)
    if call.normalize:
        out = xp.where(empty, 0.0, out / row_sum)
    return xp.astype(out, call.q.dtype, copy=False), xp.where(empty, -math.inf, lse)


def attend(arrays: Arrays, call: LinearCall, walk: Callable[..., Any] = _chunk_by_chunk) -> LinearOutputs:
    xp = arrays.xp
    with arrays.exact_arithmetic(call.q):
        q = widen(arrays, call.q)
        queries, (keys, values) = features(xp, call, q), keys_and_values(arrays, call)
        state = _first_state(arrays, call, values)
        if call.causal and q.shape[-2] > 0:
            sums, shifts, state = walk(arrays, state, queries, keys, values, _decays(xp, call, values))
        else:
            no_decay = xp.sum(_decays(xp, call, values)[..., :0, :])  # zero, but a function of log_decay
            state = _absorb(arrays, state, keys, values, no_decay, no_decay)
            sums, shifts = _read(arrays, state, queries)

        parts = state.sums[..., :-1, :], state.sums[..., -1:, :], state.feature_max
        return LinearOutputs(*normalized(arrays, call, sums, shifts), *(parts if call.with_state else ()))
