"""The operations as primitives, with their derivatives.

The derivative of `_forward` is `_tangents`, and the transpose of that is `_backward`, so reverse mode runs only the
kernels. Where `_tangents` itself must run, or a derivative is differentiated, the reference serves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from heedful._frameworks.jax import lowering
from heedful._frameworks.jax.lowering import Many, Setup
from heedful._frameworks.jax.primitives import TreePrimitive
from heedful._frameworks.jax.sharding import on_each_shard, varying_alike
from heedful._kernels.cpu.threads import process_threads, thread_count
from heedful._kernels.operations import Operation
from heedful._spec.arrays import Array
from heedful._spec.fallback import warn_once


def _warn_of_reference(setup: Setup, derivative: str) -> None:
    if setup.operation.quadratic_reference:
        warn_once('backend="reference"', f"the fused kernels have no {derivative}")


def _or_none(tangent: Any) -> Array:
    return None if isinstance(tangent, ad.Zero) else tangent


def _zero_tangent(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def _of_some(function: Callable[[Many], Any], given: Many, chosen: Many) -> tuple[Callable[[Many], Any], list[Array]]:
    """The function of only those of `given` for which `chosen` is not None, and those."""
    some = [None if mark is None else x for x, mark in zip(given, chosen, strict=False)]

    def partial(some: Many) -> Any:
        return function([*(old if x is None else x for x, old in zip(some, given, strict=False)), *given[len(some) :]])

    return partial, some


def _reference_tangents(setup: Setup, given: Many, tangents: Many) -> list[Array]:
    function, some = _of_some(lambda given: lowering.formula(setup, given), given, tangents)
    return jax.jvp(function, [some], [list(tangents)])[1]


def _reference_gradients(setup: Setup, given: Many, upstream: Many) -> list[Array]:
    given = lowering.with_gradient_shapes(setup, given)
    function, some = _of_some(lambda given: lowering.formula(setup, given), given, setup.gradient_shapes)
    outputs, pull_back = jax.vjp(function, some)
    pairs = zip(outputs, upstream, strict=True)
    return pull_back([x if x is None else jnp.zeros_like(x) + (0 if d is None else d) for x, d in pairs])[0]


def _tangent_types(setup: Setup, given: Many, saved: Many, tangents: Many) -> list[Any]:
    outputs, batch = lowering.output_types(setup, given), lowering.batch_of(given, tangents)
    kinds = outputs[: setup.operation.differentiable_outputs]
    return [x if x is None else jax.ShapeDtypeStruct((*batch, *x.shape[-3:]), x.dtype) for x in kinds]


def _broadcast_tangents(setup: Setup, given: Many, tangents: Many) -> list[Array]:
    """Under vmap, either of an input and its tangent may be mapped without the other."""
    given, tangents = list(given), list(tangents)
    for index, tangent in enumerate(tangents):
        if tangent is not None:
            given[index], tangents[index] = jnp.broadcast_arrays(given[index], tangent)
    return _reference_tangents(setup, given, tangents)


def _compute_tangents(setup: Setup, on_cpu: bool, given: Many, saved: Many, tangents: Many) -> list[Array]:
    _warn_of_reference(setup, "forward-mode derivative")
    return _broadcast_tangents(setup, given, tangents)


_forward = TreePrimitive("heedful_forward", lowering.output_types, lowering.forward)
_tangents = TreePrimitive("heedful_tangents", _tangent_types, _compute_tangents)
_backward = TreePrimitive("heedful_backward", lowering.gradient_types, lowering.backward)


def _differentiate_forward(leaves: Many, leaf_tangents: Many, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
    operation, (given,) = setup.operation, tree.unflatten(leaves)
    tangents = tree.unflatten(map(_or_none, leaf_tangents))[0][: operation.differentiable_inputs]
    outputs = _forward(setup._replace(with_stats=True), given)
    found = _tangents(setup, given, [outputs[index] for index in operation.saved_outputs], tangents)
    outputs = outputs if setup.with_stats else outputs[:-1]
    found += [None if x is None else _zero_tangent(x) for x in outputs[len(found) :]]
    return jax.tree.leaves(outputs), [x for x in found if x is not None]


def _transpose_tangents(cotangents: Many, *leaves: Any, setup: Setup, tree: Any) -> list[Array]:
    marked = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in leaves]
    given, saved, tangents = tree.unflatten(marked)
    kinds: Any = jax.tree.structure(_tangent_types(setup, given, saved, tangents))
    upstream = kinds.unflatten([ad.instantiate_zeros(cotangents[0]), *map(_or_none, cotangents[1:])])
    shapes = tuple([x.shape if isinstance(x, jax.ShapeDtypeStruct) else None for x in tangents])
    gradients = iter(jax.tree.leaves(_backward(setup._replace(gradient_shapes=shapes), given, saved, upstream)))
    return [next(gradients) if ad.is_undefined_primal(leaf) else None for leaf in leaves]


def _differentiate_by_reference(primitive: TreePrimitive, formula: Callable[[Setup, Many, Many], Many]) -> None:
    """For a primitive of (inputs, saved outputs, others). The reference recomputes what was saved."""

    def rule(leaves: Many, leaf_tangents: Many, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
        _warn_of_reference(setup, "second derivative")

        def function(leaves: Many) -> list[Array]:
            given, _, others = tree.unflatten(leaves)
            return jax.tree.leaves(formula(setup, given, others))

        tangents = [_or_none(tangent) for tangent in leaf_tangents]
        partial, some = _of_some(function, leaves, tangents)
        return jax.jvp(partial, [some], [tangents])

    ad.primitive_jvps[primitive.primitive] = rule


ad.primitive_jvps[_forward.primitive] = _differentiate_forward
ad.primitive_transposes[_tangents.primitive] = _transpose_tangents
_differentiate_by_reference(_tangents, _broadcast_tangents)
_differentiate_by_reference(_backward, _reference_gradients)


def own_backend_refusal(backend: str, call: Any) -> str | None:
    return None if backend == "xla" else "it does not serve a JAX array"


def run_kernels(backend: str, operation: Operation, call: Any, with_lse: bool) -> Sequence[Array]:
    threads = thread_count(process_threads) if backend == "cpu" else 1
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    setup = Setup(operation.name, call[operation.array_inputs :], backend, threads, precision, with_lse)

    def run(given: Many) -> list[Array]:
        return setup.flipped(_forward(setup, varying_alike(setup.flipped(given, 3))), 1)

    return on_each_shard(run, call.arrays)
