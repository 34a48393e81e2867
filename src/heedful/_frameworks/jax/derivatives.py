"""The operations as primitives, with their derivatives.

The derivative of `_forward` is `_tangents`, and the transpose of that is `_backward`, so reverse mode runs only the
kernels. Where `_tangents` itself must run, or a derivative is differentiated, the reference serves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from heedful._core.arrays import Array
from heedful._core.fallback import warn_once
from heedful._core.operation import Operation, Wanted
from heedful._cpu.runtime.threads import process_threads, thread_count
from heedful._frameworks.jax import lowering
from heedful._frameworks.jax.lowering import Named, Setup
from heedful._frameworks.jax.primitives import TreePrimitive
from heedful._frameworks.jax.sharding import on_each_shard, varying_alike

Leaves = Sequence[Array]


def _warn_of_reference(setup: Setup, derivative: str) -> None:
    if setup.operation.quadratic_reference:
        warn_once('backend="reference"', f"the fused kernels have no {derivative}")


def _nonzero(tangents: Named) -> Named:
    return {name: x for name, x in tangents.items() if not isinstance(x, ad.Zero)}


def _zero_tangent(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def _reference_tangents(setup: Setup, given: Named, tangents: Named) -> Named:
    """Under vmap, either of an input and its tangent may be mapped without the other."""
    pairs = {name: jnp.broadcast_arrays(given[name], tangent) for name, tangent in tangents.items()}
    primals, tangents = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    return jax.jvp(lambda some: lowering.formula(setup, given | some), [primals], [tangents])[1]


def _reference_gradients(setup: Setup, given: Named, upstream: Named) -> Named:
    primals = {name: jnp.broadcast_to(given[name], shape) for name, shape in setup.gradient_shapes}
    outputs, pull_back = jax.vjp(lambda some: lowering.formula(setup, given | some), primals)
    return pull_back({name: jnp.zeros_like(x) + upstream.get(name, 0) for name, x in outputs.items()})[0]


def _tangent_types(setup: Setup, given: Named, saved: Named, tangents: Named) -> Named:
    kinds, batch = (
        lowering.differentiable(setup, lowering.output_types(setup, given)),
        lowering.batch_of(setup, given, tangents),
    )
    return {name: jax.ShapeDtypeStruct((*batch, *x.shape[-3:]), x.dtype) for name, x in kinds.items()}


def _compute_tangents(setup: Setup, on_cpu: bool, given: Named, saved: Named, tangents: Named) -> Named:
    _warn_of_reference(setup, "forward-mode derivative")
    return _reference_tangents(setup, given, tangents)


_forward = TreePrimitive("heedful_forward", lowering.output_types, lowering.forward)
_tangents = TreePrimitive("heedful_tangents", _tangent_types, _compute_tangents)
_backward = TreePrimitive("heedful_backward", lowering.gradient_types, lowering.backward)


def _differentiate_forward(leaves: Leaves, leaf_tangents: Leaves, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
    signature, (given,), (tangents,) = setup.signature, tree.unflatten(leaves), tree.unflatten(leaf_tangents)
    tangents = {name: x for name, x in _nonzero(tangents).items() if name in signature.differentiable}
    outputs = _forward(setup._replace(wanted=tuple(dict.fromkeys(setup.wanted + signature.for_backward))), given)
    found = _tangents(setup, given, {name: x for name, x in outputs.items() if name in signature.saved}, tangents)
    names = sorted(lowering.output_types(setup, given))  # the order of a dict's leaves
    return [outputs[name] for name in names], [
        found[name] if name in found else _zero_tangent(outputs[name]) for name in names
    ]


def _transpose_tangents(cotangents: Leaves, *leaves: Any, setup: Setup, tree: Any) -> list[Array]:
    marked = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in leaves]
    given, saved, tangents = tree.unflatten(marked)
    upstream = dict(zip(sorted(_tangent_types(setup, given, saved, tangents)), cotangents, strict=True))
    main = {name: ad.instantiate_zeros(x) for name, x in upstream.items() if setup.signature.outputs[name].main}
    shapes = tuple([(name, x.shape) for name, x in tangents.items() if isinstance(x, jax.ShapeDtypeStruct)])
    gradients = _backward(setup._replace(gradient_shapes=shapes), given, saved, _nonzero(upstream) | main)
    in_order = iter(jax.tree.leaves(gradients))
    return [next(in_order) if ad.is_undefined_primal(leaf) else None for leaf in leaves]


def _differentiate_by_reference(primitive: TreePrimitive, formula: Callable[[Setup, Named, Named], Named]) -> None:
    """For a primitive of (inputs, saved outputs, others). The reference recomputes what was saved."""

    def rule(leaves: Leaves, leaf_tangents: Leaves, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
        _warn_of_reference(setup, "second derivative")
        tangents = {index: x for index, x in enumerate(leaf_tangents) if not isinstance(x, ad.Zero)}

        def function(some: dict[int, Array]) -> list[Array]:
            given, _, others = tree.unflatten([some.get(index, leaf) for index, leaf in enumerate(leaves)])
            return jax.tree.leaves(formula(setup, given, others))

        return jax.jvp(function, [{index: leaves[index] for index in tangents}], [tangents])

    ad.primitive_jvps[primitive.primitive] = rule


ad.primitive_jvps[_forward.primitive] = _differentiate_forward
ad.primitive_transposes[_tangents.primitive] = _transpose_tangents
_differentiate_by_reference(_tangents, _reference_tangents)
_differentiate_by_reference(_backward, _reference_gradients)


def own_backend_refusal(backend: str, operation: Operation, call: Any) -> str | None:
    return None if backend == "xla" else "it does not serve a JAX array"


def run_kernels(backend: str, operation: Operation, call: Any, wanted: Wanted) -> Any:
    threads, signature = thread_count(process_threads) if backend == "cpu" else 1, operation.signature
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    setup = Setup(operation.name, signature.scalar_values(call), backend, threads, precision, wanted)

    def run(given: Named) -> Named:
        return setup.flipped(_forward(setup, varying_alike(setup.flipped(given))))

    return signature.outputs_type(**on_each_shard(run, signature.arrays(call), signature))
