"""The operations as primitives, with their derivatives.

With J the Jacobian and H the Hessian of `d_out . out`: `_tangents` is `J t`, and its transpose is `_backward`. The
derivative of `_backward` is `_hessian`, `H t`, which is its own transpose. That of `_tangents` is `_curvature`, whose
transpose is `_hessian` too. These follow the inputs through the saved outputs. Third derivatives are the reference's.
"""

import functools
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
Formula = Callable[[Setup, Named], Named]


def _nonzero(tangents: Named) -> Named:
    return {name: x for name, x in tangents.items() if not isinstance(x, ad.Zero)}


def _input_tangents(setup: Setup, tangents: Named) -> Named:
    return {name: x for name, x in _nonzero(tangents).items() if name in setup.signature.differentiable}


def _zero_tangent(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def _with_saved(setup: Setup) -> Setup:
    return setup._replace(wanted=tuple(dict.fromkeys(setup.wanted + setup.signature.for_backward)))


def _saved_among(setup: Setup, outputs: Named) -> Named:
    return {name: x for name, x in outputs.items() if name in setup.signature.saved}


def _jvp(function: Callable[[Named], Named], given: Named, tangents: Named) -> Named:
    """Under vmap, either of an input and its tangent may be mapped without the other."""
    pairs = {name: jnp.broadcast_arrays(given[name], tangent) for name, tangent in tangents.items()}
    primals, tangents = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    return jax.jvp(lambda some: function(given | some), [primals], [tangents])[1]


def _blockwise(setup: Setup, given: Named) -> Named:
    """Its loops keep forward mode in linear memory. They have no reverse mode."""
    return lowering.differentiable(setup, lowering.forward(setup._replace(gradient_shapes=()), False, given))


def _tangent_types(setup: Setup, given: Named, *others: Named) -> Named:
    kinds, batch = lowering.output_types(setup, given), lowering.batch_of(setup, given, *others)
    return {
        name: jax.ShapeDtypeStruct((*batch, *x.shape[-3:]), x.dtype)
        for name, x in lowering.differentiable(setup, kinds).items()
    }


def _tangents_by(formula: Formula, setup: Setup, given: Named, saved: Named, *directions: Named) -> Named:
    """The outputs' derivative along each of these directions in turn."""
    function: Callable[[Named], Named] = functools.partial(formula, setup)
    for direction in directions:
        function = functools.partial(_jvp, function, tangents=direction)
    found, types = function(given), _tangent_types(setup, given, saved, *directions)
    return {name: jnp.broadcast_to(found[name], kind.shape) for name, kind in types.items()}


def _compute_tangents(setup: Setup, on_cpu: bool, given: Named, saved: Named, *directions: Named) -> Named:
    if on_cpu and len(directions) == 1 and setup.operation.paths["cpu"].has_tangents:
        found = lowering.cpu_tangents(setup, given, saved, *directions)
        return {name: found[name] for name in _tangent_types(setup, given)}
    return _tangents_by(_blockwise, setup, given, saved, *directions)


def _compute_hessian(setup: Setup, on_cpu: bool, given: Named, saved: Named, upstream: Named, tangents: Named) -> Named:
    if on_cpu and setup.operation.paths["cpu"].has_hessian:
        moved = lowering.cpu_tangents(setup, given, saved, tangents)
        return lowering.backward(setup, True, given, saved, upstream, tangents | moved)

    def gradients(inputs: Named) -> Named:
        outputs = lowering.forward(_with_saved(setup)._replace(gradient_shapes=()), False, inputs)
        return lowering.backward(setup, False, inputs, _saved_among(setup, outputs), upstream)

    return _jvp(gradients, given, tangents)


def _reference_hessian(setup: Setup, given: Named, saved: Named, upstream: Named, tangents: Named) -> Named:
    def gradients(inputs: Named) -> Named:
        types, plain = lowering.gradient_types(setup, inputs), setup._replace(gradient_shapes=())
        batch = lowering.batch_of(setup, inputs, upstream)
        whole = {name: jnp.broadcast_to(inputs[name], (*batch, *inputs[name].shape[-3:])) for name in types}
        outputs, pull_back = jax.vjp(lambda some: lowering.formula(plain, inputs | some), whole)
        found = pull_back({name: jnp.zeros_like(x) + upstream.get(name, 0) for name, x in outputs.items()})[0]
        return {name: lowering.summed_to(found[name], kind) for name, kind in types.items()}

    return _jvp(gradients, given, tangents)


_forward = TreePrimitive("heedful_forward", lowering.output_types, lowering.forward)
_tangents = TreePrimitive("heedful_tangents", _tangent_types, _compute_tangents)
_curvature = TreePrimitive("heedful_curvature", _tangent_types, _compute_tangents)
_backward = TreePrimitive("heedful_backward", lowering.gradient_types, lowering.backward)
_hessian = TreePrimitive("heedful_hessian", lowering.gradient_types, _compute_hessian)


def _differentiate_forward(leaves: Leaves, leaf_tangents: Leaves, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
    (given,), (tangents,) = tree.unflatten(leaves), tree.unflatten(leaf_tangents)
    outputs = _forward(_with_saved(setup), given)
    found = _tangents(setup, given, _saved_among(setup, outputs), _input_tangents(setup, tangents))
    names = sorted(lowering.output_types(setup, given))  # the order of a dict's leaves
    return [outputs[name] for name in names], [
        found[name] if name in found else _zero_tangent(outputs[name]) for name in names
    ]


def _as_upstream(setup: Setup, gradients: Named) -> Named:
    """The main output must have one."""
    main = {name: ad.instantiate_zeros(x) for name, x in gradients.items() if setup.signature.outputs[name].main}
    return _nonzero(gradients) | main


def _differentiate_derivative(own: TreePrimitive, second: TreePrimitive) -> None:
    """For a primitive of (inputs, saved outputs, x) that is linear in x. `second` follows the inputs."""

    def rule(leaves: Leaves, leaf_tangents: Leaves, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
        (given, saved, linear), (t_given, _, t_linear) = tree.unflatten(leaves), tree.unflatten(leaf_tangents)
        results, parts = jax.tree.leaves(own(setup, given, saved, linear)), []
        if _nonzero(t_linear):
            t_linear = _as_upstream(setup, t_linear) if own is _backward else _nonzero(t_linear)
            parts.append(own(setup, given, saved, t_linear))
        if tangents := _input_tangents(setup, t_given):
            parts.append(second(setup, given, saved, linear, tangents))
        if not parts:
            return results, list(map(_zero_tangent, results))
        sums = [functools.reduce(jnp.add, terms) for terms in zip(*map(jax.tree.leaves, parts), strict=True)]
        return results, [jnp.broadcast_to(x, result.shape) for x, result in zip(sums, results, strict=True)]

    ad.primitive_jvps[own.primitive] = rule


def _transpose_in_last(own: TreePrimitive, transposed: Callable[..., Named]) -> None:
    """`transposed(setup, cotangents, *the other trees)` is given a setup for the gradients of the last tree."""

    def rule(cotangents: Leaves, *leaves: Any, setup: Setup, tree: Any) -> list[Array]:
        marked = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in leaves]
        *others, last = tree.unflatten(marked)
        incoming = dict(zip(sorted(own.types(setup, *others, last)), cotangents, strict=True))
        types = {name: x for name, x in last.items() if isinstance(x, jax.ShapeDtypeStruct)}
        shapes = tuple([(name, x.shape) for name, x in types.items() if name in setup.signature.inputs])
        found = transposed(setup._replace(gradient_shapes=shapes), incoming, *others)
        in_order = iter([lowering.summed_to(found[name], types[name]) for name in sorted(types)])
        return [next(in_order) if ad.is_undefined_primal(leaf) else None for leaf in leaves]

    ad.primitive_transposes[own.primitive] = rule


def _differentiate_by_reference(own: TreePrimitive, formula: Callable[..., Named]) -> None:
    def rule(leaves: Leaves, leaf_tangents: Leaves, *, setup: Setup, tree: Any) -> tuple[Any, Any]:
        if setup.operation.quadratic_reference:
            warn_once('backend="reference"', "the fused kernels have no third derivative")
        tangents = {index: x for index, x in enumerate(leaf_tangents) if not isinstance(x, ad.Zero)}

        def function(some: dict[int, Array]) -> list[Array]:
            return jax.tree.leaves(
                formula(setup, *tree.unflatten([some.get(i, leaf) for i, leaf in enumerate(leaves)]))
            )

        return jax.jvp(function, [{index: leaves[index] for index in tangents}], [tangents])

    ad.primitive_jvps[own.primitive] = rule


ad.primitive_jvps[_forward.primitive] = _differentiate_forward
_differentiate_derivative(_tangents, _curvature)
_differentiate_derivative(_backward, _hessian)
_differentiate_by_reference(_curvature, functools.partial(_tangents_by, lowering.formula))
_differentiate_by_reference(_hessian, _reference_hessian)
_transpose_in_last(_tangents, lambda setup, ct, given, saved: _backward(setup, given, saved, _as_upstream(setup, ct)))
_transpose_in_last(_backward, lambda setup, ct, given, saved: _tangents(setup, given, saved, _nonzero(ct)))
_transpose_in_last(_hessian, lambda setup, ct, *others: _hessian(setup, *others, _nonzero(ct)))
_transpose_in_last(
    _curvature, lambda setup, ct, given, saved, first: _hessian(setup, given, saved, _as_upstream(setup, ct), first)
)


def own_backend_refusal(backend: str, operation: Operation, call: Any) -> str | None:
    return None if backend == "xla" else "it does not serve a JAX array"


def run_kernels(backend: str, operation: Operation, call: Any, wanted: Wanted) -> Any:
    threads, signature = thread_count(process_threads) if backend == "cpu" else 1, operation.signature
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    setup = Setup(operation.name, signature.scalar_values(call), backend, threads, precision, wanted)

    def run(given: Named) -> Named:
        return setup.flipped(_forward(setup, varying_alike(setup.flipped(given))))

    return signature.outputs_type(**on_each_shard(run, signature.arrays(call), signature))
