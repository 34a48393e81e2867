"""Exact attention, tile by tile."""

from collections.abc import Sequence

import jax.numpy as jnp

from heedful._kernels.reference.attention import sink_logits
from heedful._kernels.xla import engine
from heedful._kernels.xla.tiles import KeySet
from heedful._spec.arrays import Array, Arrays
from heedful._spec.call import AttentionCall
from heedful._spec.visibility import places


def all_keys(arrays: Arrays, call: AttentionCall) -> KeySet:
    at, length = places(arrays, call), call.k.shape[-2]
    start, end = jnp.zeros_like(at.query), jnp.full_like(at.query, length)
    if at.sequence is not None:
        bounds = jnp.clip(call.k_bounds, 0, length).mT
        start, end = (jnp.take_along_axis(bounds, at.sequence + step, axis=-2, mode="clip") for step in (0, 1))
    position = start + at.query + at.offset
    first = start if call.left is None else jnp.maximum(start, position - call.left)
    end = end if call.right is None else jnp.minimum(end, position + call.right + 1)
    if at.sequence is not None:
        first, end = jnp.where(at.is_packed_row, first, length), jnp.where(at.is_packed_row, end, 0)
    return KeySet(call, at, first, end)


def forward(arrays: Arrays, call: AttentionCall) -> tuple[Array, Array, Array]:
    return engine.forward(arrays, [all_keys(arrays, call)])


def backward(arrays: Arrays, call: AttentionCall, saved: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
    keys, row, d_sinks = all_keys(arrays, call), engine.upstream_of(arrays, saved), None
    if wanted[2]:
        weights = jnp.exp(sink_logits(arrays, call, keys.at) - row.row_max) * row.shares
        d_sinks = jnp.where(weights == 0, 0.0, weights * (row.d_lse - row.mean))
    return [*engine.backward(arrays, keys, row, *wanted[:2]), d_sinks]
