"""Linear attention with a decay for each feature, or with packed sequences: the delta rule's kernels, without erasing.

The features are formed first, in array operations. FAVOR+ keeps each relative to its running maximum, whose growth
becomes one more decay.
"""

import math
from typing import Any

from heedful._core.arrays import Array, Arrays, indices
from heedful._frameworks import Framework
from heedful._ops.attention.reference import widen
from heedful._ops.attention.visibility import unpack
from heedful._ops.delta.api import run_delta
from heedful._ops.delta.options import state_samples, with_bounds, with_decays, with_state
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.linear import reference
from heedful._ops.linear.options import with_linear_state
from heedful._ops.linear.spec import NO_MAX, LinearCall, LinearOutputs


def _running_maxima(xp: Any, keys: Array, decays: Array) -> Array:
    """m[t] = max(m[t - 1] + decays[t], keys[t]), by doubling."""
    step = 1
    while step < keys.shape[-2]:
        later = xp.maximum(keys[..., :-step, :] + decays[..., step:, :], keys[..., step:, :])
        keys = xp.concat([keys[..., :step, :], later], axis=-2)
        decays = xp.concat([decays[..., :step, :], decays[..., :-step, :] + decays[..., step:, :]], axis=-2)
        step *= 2
    return xp.clip(keys, min=NO_MAX)


def _rows_at(xp: Any, rows: Array, places: Array) -> Array:
    return xp.take(rows, xp.clip(places.reshape((-1,)), 0, rows.shape[-2] - 1), axis=-2)


def _stabilized(arrays: Arrays, call: DeltaCall, first_max: Array, causal: bool) -> tuple[DeltaCall, Array, Array]:
    """From the features' logarithms: the call, the queries' shifts, and the last maxima. Both maxima have a row for
    each sequence.
    """
    xp, tokens = arrays.xp, indices(arrays, call.q.shape[-2], call.q)
    keys = arrays.with_fixed_lengths(call.k, [-2])[0]  # for the loop that finds the maxima
    if call.q.shape[-2] == 0 or call.sequences == 0:
        return call, call.q[..., :1], first_max
    bounds = indices(arrays, 2, call.q) * len(tokens) if call.bounds is None else call.bounds.reshape((-1,))
    sequence, place, _ = unpack(arrays, bounds[None], tokens)
    starts, decays = (place == 0).mT, xp.zeros_like(keys)
    for part in call.log_decay, call.channel_log_decay:
        if part is not None:
            decays = decays + (part if call.key_mask is None else xp.where(call.key_mask.mT, part, 0.0))
    inherited, fixed = _rows_at(xp, first_max, sequence), arrays.stop_gradient(decays)
    seeds = xp.maximum(arrays.stop_gradient(keys), xp.where(starts, inherited + fixed, -math.inf))
    maxima = _running_maxima(xp, seeds, xp.where(starts, -math.inf, fixed))
    last_max = xp.where((bounds[1:] > bounds[:-1])[:, None], _rows_at(xp, maxima, bounds[1:] - 1), first_max)
    decays = xp.where(starts, inherited, xp.roll(maxima, 1, axis=-2)) - maxima + decays
    queries = call.q + (maxima if causal else _rows_at(xp, last_max, sequence))
    shifts = arrays.stop_gradient(xp.max(queries, axis=-1, keepdims=True))
    features = {"q": xp.exp(queries - shifts), "k": xp.exp(keys - maxima)}
    return call._replace(**features, log_decay=None, channel_log_decay=decays), shifts, last_max


def _run(framework: Framework, call: DeltaCall, causal: bool, backend: Any) -> tuple[Array, Array]:
    if not causal:  # the keys fill each sequence's state, which the queries then only read
        call = with_state(call, run_delta(framework, call._replace(with_state=True), backend)[1])
        call = call._replace(k=framework.xp.zeros_like(call.k), channel_log_decay=None)
    return run_delta(framework, call, backend)


def gated_outputs(
    framework: Framework,
    call: LinearCall,
    channel_log_decay: Any,
    cu_seqlens: Any,
    state: tuple[Any, list[str]],
    backend: Any,
) -> LinearOutputs:
    """`state` is the user's, and the keys that it must have."""
    if channel_log_decay is not None and not call.causal:
        raise ValueError("channel_log_decay needs causal=True, got causal=False; without an order there is no past")
    if call.q.shape[-2] != call.k.shape[-2]:
        raise ValueError(f"cu_seqlens needs q and k of one length, got {call.q.shape[-2]} and {call.k.shape[-2]}")
    xp, is_favor = framework.xp, call.feature_map == "favor"
    with framework.exact_arithmetic(call.q):
        q, (keys, values) = widen(framework, call.q), reference.keys_and_values(framework, call)
        own = DeltaCall(reference.features(xp, call, q), keys, values, log_decay=call.log_decay, key_mask=call.key_mask)
        own = own._replace(scale=1.0, erases=False, with_state=call.with_state)
        own = with_bounds(framework, with_decays(framework, own, None, channel_log_decay), cu_seqlens)
        heads, shifts, last_max = (*state_samples(own), q.shape[-3]), None, None
        first_max = xp.full((*heads, 1, call.features), NO_MAX, dtype=q.dtype, device=framework.device_of(q))
        if state[0] is not None:
            given = with_linear_state(framework, call, *state, heads)
            own, first_max = (
                with_state(own, xp.concat([given.values, given.feature_sums], axis=-2).mT),
                given.feature_max,
            )
        if is_favor:
            rows = (
                first_max
                if own.bounds is None
                else first_max.swapaxes(0, 2).reshape((*q.shape[:-2], -1, call.features))
            )
            own, shifts, last_max = _stabilized(framework, own, rows, call.causal)
            if own.bounds is not None:
                last_max = last_max.reshape((1, q.shape[-3], own.sequences, call.features)).swapaxes(0, 2)
        sums, last = _run(framework, own, call.causal, backend)
        out, lse = reference.normalized(framework, call, sums, shifts)
    parts = (last.mT[..., :-1, :], last.mT[..., -1:, :], last_max) if call.with_state else ()
    return LinearOutputs(framework.contiguous(out.swapaxes(-2, -3)) if call.heads_last else out, lse, *parts)
