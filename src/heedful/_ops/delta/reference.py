"""The delta rule in array operations, a chunk of tokens at a time. It also serves the devices that have no kernel.

Within a chunk, with A the strictly lower triangle of beta times the keys' decayed products, the values that are
written solve (I + A) U = beta (V - K S).
"""

import math
from collections.abc import Callable
from typing import Any

from heedful._core.arrays import Array, Arrays, indices
from heedful._ops.attention.reference import widen
from heedful._ops.attention.visibility import unpack
from heedful._ops.delta.spec import NORM_EPSILON, DeltaCall, DeltaOutputs

Walk = Callable[..., tuple[Array, Array]]


def chunk_size(decay: Array) -> int:
    return 64 if decay.shape[-1] == 1 else 16  # with a decay for each channel, it forms chunk x chunk x dim terms


def _inverse(xp: Any, lower: Array, index: Array) -> Array:
    """Of I + lower, by joining diagonal blocks in pairs. A series in its powers would cancel badly."""
    inverse, size = xp.astype(index[:, None] == index, lower.dtype), 1
    while size < lower.shape[-1]:
        joins = (index[:, None] // size == index // size + 1) & (index // size % 2 == 0)
        inverse, size = inverse - inverse @ xp.where(joins, lower, 0.0) @ inverse, 2 * size
    return inverse


def advance(arrays: Arrays, erases: bool, state: Array, *chunk: Array) -> tuple[Array, Array]:
    """The chunk's outputs, and the next state."""
    xp, (q, k, v, beta, decay) = arrays.xp, chunk
    index = indices(arrays, q.shape[-2], q)
    is_later = index[:, None] > index
    # Each pair has a sum of its own: a difference of running sums would be NaN after -inf.
    from_key = xp.exp(xp.cumulative_sum(xp.where(is_later[..., None], decay[..., None, :], 0.0), axis=-3))
    from_state = xp.exp(xp.cumulative_sum(decay, axis=-2))

    def products(x: Array) -> Array:
        if decay.shape[-1] == 1:
            return x @ k.mT * from_key[..., 0]
        return xp.sum(x[..., None, :] * k[..., None, :, :] * from_key, axis=-1)

    written = beta * v
    if erases:
        lower = xp.where(is_later, beta * products(k), 0.0)
        written = _inverse(xp, lower, index) @ (written - beta * k * from_state @ state)
    weights = xp.where(is_later.mT, 0.0, products(q))
    # One product, not two: in jaxlib 0.10, one with an empty state's constant zeros reads uninitialised memory.
    out = xp.concat([q * from_state, weights], axis=-1) @ xp.concat([state, written], axis=-2)
    return out, state * from_state[..., -1:, :].mT + (k * from_key[..., -1, :, :]).mT @ written


def _chunk_by_chunk(arrays: Arrays, erases: bool, state: Array, *tokens: Array) -> tuple[Array, Array]:
    size, outputs, heads = chunk_size(tokens[-1]), [], state.shape[:-2]
    # One axis for all the heads, since XLA crashes on arrays of seven: see `_frameworks/jax/batch_loop.py`.
    state, *rows = [x.reshape((math.prod(heads), *x.shape[-2:])) for x in (state, *tokens)]
    for start in range(0, tokens[0].shape[-2], size):
        out, state = advance(arrays, erases, state, *[x[..., start : start + size, :] for x in rows])
        outputs.append(out)
    out = arrays.xp.concat(outputs, axis=-2)
    return out.reshape((*heads, *out.shape[-2:])), state.reshape((*heads, *state.shape[-2:]))


def _tokens(arrays: Arrays, call: DeltaCall, real: Array) -> list[Array]:
    """For each of v's heads: q, k, v, beta and the decay, of which only q is not zero where a token is not `real`."""
    xp, group = arrays.xp, call.v.shape[-3] // call.q.shape[-3]

    def cleaned(x: Array) -> Array:
        return widen(arrays, x) if real is None else xp.where(real, widen(arrays, x), 0.0)

    q, k, v = widen(arrays, call.q), cleaned(call.k), cleaned(call.v)
    if call.normalize_qk:
        q, k = [x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + NORM_EPSILON) for x in (q, k)]
    if group > 1:
        q, k = xp.repeat(q, group, axis=-3), xp.repeat(k, group, axis=-3)
    decay = zeros = xp.zeros_like(v[..., :1])
    for part in call.log_decay, call.channel_log_decay:
        decay = decay if part is None else decay + cleaned(part)
    return [q * call.scalar_scale, k, v, zeros + (1.0 if call.beta is None else cleaned(call.beta)), decay]


def _run(arrays: Arrays, call: DeltaCall, walk: Walk, state: Array, tokens: list[Array]) -> tuple[Array, Array]:
    xp, (q, _, v, _, _) = arrays.xp, tokens
    zeros = xp.zeros((*v.shape[:-2], q.shape[-1], v.shape[-1]), dtype=v.dtype, device=arrays.device_of(v))
    state = zeros if state is None else zeros + state
    return walk(arrays, call.erases, state, *tokens) if v.shape[-2] else (v, state)


def _packed(arrays: Arrays, call: DeltaCall, walk: Walk) -> tuple[Array, Array]:
    xp = arrays.xp
    sequence, place, inside = [x.mT for x in unpack(arrays, call.bounds, indices(arrays, call.q.shape[-2], call.q))]
    real = inside if call.key_mask is None else inside & call.key_mask.mT
    q, *rest, decay = _tokens(arrays, call, real)
    if call.state is None and not call.with_state:  # then a sequence need only forget the one before it
        return _run(arrays, call, walk, None, [xp.where(inside, q, 0.0), *rest, xp.where(place == 0, -math.inf, decay)])
    # Each sequence becomes a sample, in which the others' tokens are padding.
    is_own = (indices(arrays, call.sequences, q).reshape((-1, *[1] * q.ndim)) == sequence) & inside
    state, heads = call.state, tuple(call.v.shape[:-2])
    if state is not None:
        state = xp.moveaxis(state.reshape((*state.shape[:-2], call.sequences, q.shape[-1], state.shape[-1])), -3, 0)
    out, state = _run(arrays, call, walk, state, [xp.where(is_own, x, 0.0) for x in (q, *rest, decay)])
    return xp.sum(out, axis=0), xp.moveaxis(state, 0, -3).reshape((*heads, call.sequences * q.shape[-1], out.shape[-1]))


def attend(arrays: Arrays, call: DeltaCall, walk: Walk = _chunk_by_chunk) -> DeltaOutputs:
    with arrays.exact_arithmetic(call.q):
        if call.bounds is None:
            tokens = _tokens(arrays, call, None if call.key_mask is None else call.key_mask.mT)
            out, state = _run(arrays, call, walk, call.state, tokens)
        else:
            out, state = _packed(arrays, call, walk)
        return DeltaOutputs(arrays.xp.astype(out, call.q.dtype, copy=False), state if call.with_state else None)
