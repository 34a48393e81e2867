"""Arrays that are spread over several devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from heedful._core.arrays import Array
from heedful._core.signature import Signature
from heedful._frameworks.jax.lowering import Named


def _varying_axes(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def varying_alike(given: Named) -> Named:
    """Inside shard_map, have each array vary over every axis that any does. A shared one's gradient is then summed."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(given)))

    def vary(array: Array) -> Array:
        missing = tuple(sorted(axes - _varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, given)


def _mesh_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def on_each_shard(function: Callable[[Named], Named], given: Named, signature: Signature) -> Any:
    """Apply it to a call's arrays. On a mesh of explicit axes, each device takes part of the batch and heads."""
    shardings = [jax.typeof(array).sharding for array in given.values()]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return function(given)
    *batch, heads = tuple(shardings[0].spec)[:-2]
    devices = math.prod(mesh.shape[axis] for axis in _mesh_axes(heads))
    heads_at = dict.fromkeys(signature.main, -3)
    for name in signature.with_own_axis:
        batch[-1] = None  # there, it has another axis than the queries
        if "kv_heads" in (axes := signature.inputs[name].axes):
            heads_at[name] = axes.index("kv_heads") - 3
    if any(given[name].shape[axis] % devices for name, axis in heads_at.items()):
        heads = None  # a group of query heads stays with its key head

    def spec_of(name: str) -> PartitionSpec:
        entries = *batch, *[None] * (3 + heads_at.get(name, -3)), heads
        return PartitionSpec(
            *(None if size == 1 else axes for size, axes in zip(given[name].shape, entries, strict=False))
        )

    specs = {name: spec_of(name) for name in given}
    placed = jax.tree.map(lambda x, spec: jax.sharding.reshard(x, NamedSharding(mesh, spec)), given, specs)
    return jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=specs[signature.main[0]])(placed)
