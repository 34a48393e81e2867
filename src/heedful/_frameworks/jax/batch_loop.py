"""Keeping the rank of the `xla` paths' arrays low, whatever the number of batch axes and of `vmap`s.

XLA's CPU backend hands sums of products to YNNPACK, whose buffers have room for eight axes, and which adds axes of its
own. In jaxlib 0.10.2, such a sum over arrays of seven axes can segfault, and a matrix product of eight aborts. So a
path is given one batch axis at most, and a loop takes the others.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful._core.arrays import Array


def sums_dtype(array: Array) -> Any:
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def loop_over_batch(function: Callable[[Any], Any], arguments: Any, types: Any, axes: int) -> Any:
    """Apply it at each place on the first `axes` axes of a tree of arrays, along which they broadcast.

    `types` describes the results. One that has length one on such an axis is summed along it.
    """
    batch = jnp.broadcast_shapes(*(x.shape[:axes] for x in jax.tree.leaves((arguments, types))))
    count, first = math.prod(batch), jax.tree.leaves(arguments)[0]

    def own_place(x: Any, place: Array) -> Array:
        places = np.arange(math.prod(x.shape[:axes])).reshape(x.shape[:axes])
        return jnp.asarray(np.broadcast_to(places, batch).ravel())[place]

    def flat_shape(x: Any) -> tuple[int, ...]:
        return math.prod(x.shape[:axes]), *x.shape[axes:]

    def step(place: Array, totals: Any) -> Any:
        found = function(jax.tree.map(lambda x: x.reshape(flat_shape(x))[own_place(x, place)], arguments))
        return jax.tree.map(lambda total, x, kind: total.at[own_place(kind, place)].add(x), totals, found, types)

    def zeros(kind: Any) -> Array:
        is_summed = kind.shape[:axes] != batch
        # Inside shard_map, a carry must vary over the same axes from the start.
        return jnp.zeros_like(first, sums_dtype(kind) if is_summed else kind.dtype, flat_shape(kind))

    if count == 1:
        totals = function(jax.tree.map(lambda x: x.reshape(x.shape[axes:]), arguments))
    else:
        totals = jax.tree.map(zeros, types)
        totals = jax.lax.fori_loop(0, count, step, totals) if count else totals
    return jax.tree.map(lambda total, kind: total.reshape(kind.shape).astype(kind.dtype), totals, types)
