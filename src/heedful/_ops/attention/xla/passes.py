"""Exact attention, tile by tile."""

from collections.abc import Mapping

import jax.numpy as jnp

from heedful._core.arrays import Array
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays
from heedful._ops.attention import reference
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.visibility import places
from heedful._ops.attention.xla import engine
from heedful._ops.attention.xla.tiles import KeySet


def all_keys(call: AttentionCall) -> KeySet:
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
    if call.blocks is not None and call.blocks.size:
        (height, width), is_live = call.block_shape, call.blocks[..., ::2]
        starts = jnp.arange(is_live.shape[-1]) * width
        first = jnp.maximum(first, jnp.where(is_live, starts, length).min(-1)[..., at.query // height])
        end = jnp.minimum(end, jnp.where(is_live, starts + width, 0).max(-1)[..., at.query // height])
    return KeySet(call, at, first, end)


formula = reference.attend


def forward(call: AttentionCall, wanted: Wanted) -> dict[str, Array]:
    return engine.forward(arrays, [all_keys(call)])._asdict()


def backward(call: AttentionCall, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    keys, row = all_keys(call), engine.upstream_of(arrays, saved)
    gradients = engine.backward(arrays, keys, row, [name for name in wanted if name != "sinks"])._asdict()
    if "sinks" in wanted:
        weights = jnp.exp(reference.sink_logits(arrays, call, keys.at) - row.row_max) * row.shares
        gradients["sinks"] = jnp.where(weights == 0, 0.0, weights * (row.d_lse - row.mean))
    return gradients
