"""The delta rule: the reference's chunks in a scan. Its gradients keep one state for each chunk."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays as jax_arrays
from heedful._frameworks.jax.scanning import gradients_of_formula, in_chunks, joined
from heedful._ops.delta import reference
from heedful._ops.delta.spec import SIGNATURE, DeltaCall, DeltaOutputs


def _scan(arrays: Arrays, erases: bool, state: Array, *tokens: Array) -> tuple[Array, Array]:
    @jax.checkpoint
    def step(state: Array, chunk: Sequence[Array]) -> tuple[Array, Array]:
        return reference.advance(arrays, erases, state, *chunk)[::-1]

    # Inside shard_map, a carry must vary over the same axes from the start.
    state = state + jnp.zeros_like(tokens[2][..., :1, :1])
    state, out = jax.lax.scan(step, state, [in_chunks(x, reference.chunk_size(tokens[-1])) for x in tokens])
    return joined(out, tokens[0].shape[-2]), state


def formula(arrays: Arrays, call: DeltaCall) -> DeltaOutputs:
    return reference.attend(arrays, call, _scan)


def forward(call: DeltaCall, wanted: Wanted) -> dict[str, Array]:
    return formula(jax_arrays, call)._asdict()


def backward(call: DeltaCall, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    return gradients_of_formula(formula, SIGNATURE, call, saved, wanted)
