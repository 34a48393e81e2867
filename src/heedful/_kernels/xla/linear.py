"""Linear attention: the reference's chunks in a scan. Its gradients keep one state for each chunk."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from heedful._kernels.reference import linear as reference
from heedful._kernels.reference.linear import CHUNK, State
from heedful._spec.arrays import Array, Arrays
from heedful._spec.linear import LINEAR_DIFFERENTIABLE, LinearCall


def _scan(arrays: Arrays, state: State, *tokens: Array) -> tuple[Array, Array, State]:
    length = tokens[0].shape[-2]
    size, count = min(CHUNK, length), -(-length // CHUNK)

    def chunked(x: Array, padding: float) -> Array:
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, count * size - length), (0, 0)], constant_values=padding)
        return jnp.moveaxis(x.reshape((*x.shape[:-2], count, size, x.shape[-1])), -3, 0)

    def joined(x: Array) -> Array:
        return jnp.moveaxis(x, 0, -3).reshape((*x.shape[1:-2], count * size, x.shape[-1]))[..., :length, :]

    @jax.checkpoint
    def step(state: State, chunk: Sequence[Array]) -> tuple[State, Any]:
        *found, state = reference.causal_chunk(arrays, state, *chunk)
        return state, found

    no_key = 0.0 if state.peaks is None else -math.inf
    # Inside shard_map, a carry must vary over the same axes from the start.
    state = jax.tree.map(lambda x: x + jnp.zeros_like(tokens[0][..., :1, :1]), state)
    state, found = jax.lax.scan(step, state, list(map(chunked, tokens, (0.0, no_key, 0.0, 0.0))))
    sums, shifts = jax.tree.map(joined, found)
    return sums, shifts, state


def attend(arrays: Arrays, call: LinearCall) -> tuple[Array, ...]:
    """The reference, without a copy of its code for each chunk in the compiled program."""
    return reference.attend(arrays, call, _scan)


def forward(arrays: Arrays, call: LinearCall) -> tuple[Array, ...]:
    out, lse, *state = attend(arrays, call)
    return out, lse, *state, jnp.zeros_like(lse, shape=(*lse.shape[:-1], 2))  # `backward` reads no stats


def backward(arrays: Arrays, call: LinearCall, saved: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
    upstream = saved[3:]

    def outputs(*inputs: Array) -> list[Array]:
        found = attend(arrays, call._replace(**dict(zip(call._fields, inputs, strict=False))))
        return [None if gradient is None else x for x, gradient in zip(found, upstream, strict=False)]

    return list(jax.vjp(outputs, *call[:LINEAR_DIFFERENTIABLE])[1](list(upstream)))
