"""Attention over chosen keys on JAX's other devices: the formula, for some queries at a time."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays
from heedful._frameworks.jax.scanning import gradients_of_formula, in_chunks, joined
from heedful._ops.attention.spec import SoftmaxOutputs
from heedful._ops.sparse import reference
from heedful._ops.sparse.spec import SIGNATURE, SparseCall


def formula(arrays: Arrays, call: SparseCall) -> SoftmaxOutputs:
    queries, most = call.q.shape[-2], reference.queries_per_piece(call)
    if queries <= most:
        return reference.attend(arrays, call)
    wide = call._replace(k=call.k.astype(jnp.promote_types(call.k.dtype, "float32")))  # for the sums of gradients
    wide = wide._replace(v=call.v.astype(wide.k.dtype))

    @jax.checkpoint
    def piece(own: tuple[Array, Array]) -> tuple[Array, Array]:
        return reference.attend(arrays, wide._replace(q=own[0], indices=own[1]))[:2]

    pieces = jax.lax.map(piece, (in_chunks(call.q, most), in_chunks(call.indices, most, -1)))
    return SoftmaxOutputs(*(joined(x, queries) for x in pieces))


def forward(call: SparseCall, wanted: Wanted) -> dict[str, Array]:
    out, lse, _ = formula(arrays, call)
    return {"out": out, "lse": lse, "stats": jnp.concat([lse, lse], axis=-1)}  # its backward pass reads none


def backward(call: SparseCall, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    return gradients_of_formula(formula, SIGNATURE, call, saved, wanted)
