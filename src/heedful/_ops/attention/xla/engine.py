"""The online softmax over tiles, and its gradients. The scores within a tile are the reference's."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from heedful._core.arrays import Array, Arrays
from heedful._ops.attention import reference
from heedful._ops.attention.spec import SoftmaxOutputs
from heedful._ops.attention.visibility import without_unreachable
from heedful._ops.attention.xla.tiles import Block, KeySet, Tile, add, cut, for_each_block, for_each_tile, put


class Gradients(NamedTuple):
    """Named as in an AttentionCall. None stands for one that is not wanted."""

    q: Array = None
    k: Array = None
    v: Array = None
    bias: Array = None
    scales: Array = None
    score_floats: Array = None


def _scores_and_values(arrays: Arrays, tile: Tile, inputs: Gradients) -> tuple[Array, Array]:
    call = tile.with_pairs(tile.call._replace(**{name: x for name, x in inputs._asdict().items() if x is not None}))
    scores = reference.final_scores(arrays, call, tile.at, tile.reach, tile.visible)
    return scores, without_unreachable(arrays, tile.reach, reference.widen(arrays, call.v))


def forward(arrays: Arrays, key_sets: Sequence[KeySet]) -> SoftmaxOutputs:
    call = key_sets[0].call
    sinks = reference.sink_logits(arrays, call, key_sets[0].at)
    # The maxima take no tangents: they cancel, and a maximum's is NaN if XLA rounds a repeated score differently.
    first_max = lax.stop_gradient(jnp.maximum(sinks, jnp.finfo(sinks.dtype).min))  # -inf minus -inf would be NaN

    def absorb(tile: Tile, row_max: Array, row_sum: Array, sums: Array) -> tuple[Array, Array, Array]:
        scores, values = _scores_and_values(arrays, tile, Gradients())
        new_max = jnp.maximum(row_max, lax.stop_gradient(scores).max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        added = reference.grouped_product(reference.after_dropout(arrays, tile.call, tile.at, weights), values)
        return new_max, row_sum * rescale + weights.sum(-1, keepdims=True), sums * rescale + added

    def step(tile: Tile, state: Any) -> Any:
        return lax.cond(tile.visible.any(), lambda: absorb(tile, *state), lambda: state)

    def attend(rows: Block, results: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, row_max = rows._replace(fresh=jnp.ones_like(rows.fresh)), cut(first_max, rows)
        sums = jnp.zeros_like(row_max, shape=(*row_max.shape[:-1], call.v.shape[-1]))
        state = row_max, jnp.exp(cut(sinks, rows) - row_max), sums
        for keys in key_sets:
            state = for_each_tile(keys, rows, step, state)
        row_max, row_sum, sums = state
        out = jnp.where(row_sum == 0, 0.0, sums / row_sum)
        return put(results[0], out, rows), put(results[1], jnp.concat([row_max, row_sum], axis=-1), rows)

    out = jnp.zeros_like(call.q, shape=(*call.q.shape[:-1], call.v.shape[-1]))
    out, stats = for_each_block(call.q, attend, (out, jnp.zeros_like(sinks, shape=(*sinks.shape[:-1], 2))))
    row_max, row_sum = stats[..., :1], stats[..., 1:]
    return SoftmaxOutputs(out, jnp.where(row_sum == 0, -math.inf, row_max + jnp.log(row_sum)), stats)


class Upstream(NamedTuple):
    """What the gradients need of each query."""

    row_max: Array
    shares: Array  # one over the sum of weights, or 0 if it saw nothing
    d_out: Array
    mean: Array  # of the gradients of its weights
    d_lse: Array


def upstream_of(arrays: Arrays, saved: Mapping[str, Array]) -> Upstream:
    out, stats, d_out, d_lse = saved["out"], saved["stats"], saved["d_out"], saved.get("d_lse")
    row_max, row_sum = stats[..., :1], stats[..., 1:]
    mean = jnp.sum(reference.widen(arrays, out) * reference.widen(arrays, d_out), axis=-1, keepdims=True)
    shares = jnp.where(row_sum == 0, 0.0, 1 / row_sum)
    return Upstream(row_max, shares, d_out, mean, jnp.zeros_like(mean) if d_lse is None else d_lse)


def _tile_gradients(arrays: Arrays, tile: Tile, inputs: Gradients, row: Upstream) -> Gradients:
    (scores, values), to_inputs = jax.vjp(lambda inputs: _scores_and_values(arrays, tile, inputs), inputs)
    relative = scores - row.row_max
    relative = relative - lax.stop_gradient(jnp.maximum(relative, 0))  # `minimum` would halve the largest's tangent
    weights = jnp.where(scores == -math.inf, 0.0, jnp.exp(relative) * row.shares)

    def weigh(weights: Array, values: Array) -> Array:
        return reference.grouped_product(reference.after_dropout(arrays, tile.call, tile.at, weights), values)

    d_weights, d_values = jax.vjp(weigh, weights, values)[1](reference.widen(arrays, row.d_out))
    # A weight of one cancels against the mean exactly; what rounding left would be multiplied by a huge key.
    d_scores = weights * (jnp.where(weights == 1, 0.0, d_weights - row.mean) + row.d_lse)
    return to_inputs((jnp.where(weights == 0, 0.0, d_scores), d_values))[0]


def backward(arrays: Arrays, keys: KeySet, upstream: Upstream, optional: Collection[str]) -> Gradients:
    """What one set of keys adds to the gradients of q, k, v and these others, in the dtype of the sums."""

    def wanted(call: Any) -> Gradients:
        return Gradients(call.q, call.k, call.v, **{name: getattr(call, name) for name in optional})

    def step(tile: Tile, sums: Gradients) -> Gradients:
        inputs = jax.tree.map(lambda x: x.astype(upstream.mean.dtype), wanted(tile.call))
        row = Upstream(*(cut(part, tile.rows) for part in upstream))
        # Only the tile's own gradients pass through the branch, which may copy what it is given.
        found = lax.cond(
            tile.visible.any(),
            lambda: _tile_gradients(arrays, tile, inputs, row),
            lambda: jax.tree.map(jnp.zeros_like, inputs),
        )
        return Gradients(
            add(sums.q, found.q, tile.rows),
            add(sums.k, found.k, tile.columns),
            add(sums.v, found.v, tile.columns),
            add(sums.bias, found.bias, tile.rows, tile.columns) if "bias" in optional else None,
            *jax.tree.map(jnp.add, (sums.scales, sums.score_floats), (found.scales, found.score_floats)),
        )

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, upstream.mean.dtype), wanted(keys.call))
    return for_each_block(keys.call.q, lambda rows, sums: for_each_tile(keys, rows, step, sums), zeros)
