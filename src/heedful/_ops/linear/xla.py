"""Linear attention: the reference's chunks in a scan. Its gradients keep one state for each chunk."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays as jax_arrays
from heedful._frameworks.jax.scanning import gradients_of_formula, in_chunks, joined
from heedful._ops.linear import reference
from heedful._ops.linear.reference import CHUNK, State
from heedful._ops.linear.spec import SIGNATURE, STATE, LinearCall, LinearOutputs


def _scan(arrays: Arrays, state: State, *tokens: Array) -> tuple[Array, Array, State]:
    @jax.checkpoint
    def step(state: State, chunk: Sequence[Array]) -> tuple[State, Any]:
        *found, state = reference.causal_chunk(arrays, state, *chunk)
        return state, found

    no_key = 0.0 if state.feature_max is None else -math.inf
    # Inside shard_map, a carry must vary over the same axes from the start.
    state = jax.tree.map(lambda x: x + jnp.zeros_like(tokens[0][..., :1, :1]), state)
    state, found = jax.lax.scan(
        step, state, [in_chunks(x, CHUNK, fill) for x, fill in zip(tokens, (0.0, no_key, 0.0, 0.0), strict=True)]
    )
    sums, shifts = jax.tree.map(lambda x: joined(x, tokens[0].shape[-2]), found)
    return sums, shifts, state


def formula(arrays: Arrays, call: LinearCall) -> LinearOutputs:
    """The reference, without a copy of its code for each chunk in the compiled program."""
    state = {name: getattr(call, name) for name in STATE}
    whole = jax.tree.map(lambda x: jnp.broadcast_to(x, (*call.q.shape[:-3], *x.shape[-3:])), state)
    return reference.attend(arrays, call._replace(**whole), _scan)


def forward(call: LinearCall, wanted: Wanted) -> dict[str, Array]:
    outputs = formula(jax_arrays, call)
    unread = jnp.zeros_like(outputs.lse, shape=(*outputs.lse.shape[:-1], 2))
    return outputs._replace(stats=unread)._asdict()


def backward(call: LinearCall, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    return gradients_of_formula(formula, SIGNATURE, call, saved, wanted)
