"""What the primitives compute, on the CPU kernels or blockwise.

Their arrays go by name, have one rank, and have batch axes that broadcast. The main ones and their gradients lie as the
caller has them, so that XLA never transposes one.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array
from heedful._core.checks import Shape
from heedful._core.operation import OPERATIONS, Operation, Wanted
from heedful._core.signature import Signature, lies_heads_last, own_name
from heedful._cpu.runtime.plans import CpuPath, plans_of
from heedful._frameworks.jax import arrays
from heedful._frameworks.jax.batch_loop import loop_over_batch, sums_dtype
from heedful._frameworks.jax.ffi import View, XlaLauncher

Named = dict[str, Array]  # without those that are absent


class Setup(NamedTuple):
    """All that is static in a call."""

    name: str
    scalars: tuple[Any, ...]
    backend: str
    threads: int
    precision: str | None  # JAX's setting for products when the call was traced
    wanted: Wanted
    gradient_shapes: tuple[tuple[str, Shape], ...] = ()  # backward: of the inputs that need one
    may_be_on_cpu: bool = True  # the device is known only when a primitive is lowered

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    @property
    def signature(self) -> Signature:
        return self.operation.signature

    @property
    def heads_last(self) -> bool:
        return lies_heads_last(self.signature.call_of({}, self.scalars))

    def is_flipped(self, name: str) -> bool:
        return self.heads_last and self.signature.operand(name).main

    def flipped(self, named: Mapping[str, Array]) -> Named:
        """With the main arrays turned from heads first to the caller's layout, or back."""
        return {name: x.swapaxes(-2, -3) if self.is_flipped(name) else x for name, x in named.items()}

    def flipped_shape(self, name: str, shape: Shape) -> Shape:
        return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if self.is_flipped(name) else shape

    def path(self, on_cpu: bool) -> Any:
        if on_cpu:
            return CpuPath(plans_of(self.operation), XlaLauncher(self.threads))
        return self.operation.paths["xla"].load()


def batch_of(setup: Setup, *groups: Named) -> Shape:
    apart = setup.signature.with_own_axis
    shapes = [(*x.shape[:-4], 1) if name in apart else x.shape[:-3] for group in groups for name, x in group.items()]
    return jnp.broadcast_shapes(*shapes)


def _broadcast(setup: Setup, name: str, array: Array, shape: Shape, in_place: bool) -> Array:
    """To this shape, and with heads first. The kernels read a large array in place."""
    operand, shape = setup.signature.operand(name), setup.flipped_shape(name, shape)
    if in_place and (operand.main or getattr(operand, "too_large_to_copy", False)):
        return View(array, shape, setup.is_flipped(name))
    return jnp.broadcast_to(setup.flipped({name: array})[name], shape)


def _call(setup: Setup, given: Named, batch: Shape, in_place: bool) -> Any:
    """The main inputs get the whole batch shape, and any others that of their gradients."""
    shapes = {name: jnp.broadcast_shapes(shape, given[name].shape) for name, shape in setup.gradient_shapes}
    shapes |= {name: (*batch, *given[name].shape[-3:]) for name in setup.signature.main}
    whole = {name: _broadcast(setup, name, given[name], shape, in_place) for name, shape in shapes.items()}
    return setup.signature.call_of(given | whole, setup.scalars)


def _at_low_rank(compute: Callable[..., Named], setup: Setup, types: Named, *groups: Named) -> Named:
    """`compute(setup, *groups)`, for array operations, which on the CPU get one batch axis at most."""
    batch = jnp.broadcast_shapes(batch_of(setup, *groups), batch_of(setup, types))
    keeps_last = batch[-1:] != (1,) or bool(setup.signature.with_own_axis)
    axes = len(batch[:-1] if keeps_last else batch)
    if not (axes and setup.may_be_on_cpu):
        return compute(setup, *groups)
    inner = setup._replace(gradient_shapes=tuple([(name, shape[axes:]) for name, shape in setup.gradient_shapes]))
    return loop_over_batch(lambda parts: compute(inner, *parts), groups, types, axes)


def output_types(setup: Setup, given: Named) -> Named:
    signature, first = setup.signature, given[setup.signature.main[0]]
    call = _call(setup._replace(gradient_shapes=()), given, batch_of(setup, given), in_place=True)
    return {
        name: jax.ShapeDtypeStruct(
            setup.flipped_shape(name, shape), first.dtype if signature.outputs[name].main else sums_dtype(first)
        )
        for name, shape in signature.output_shapes(call, setup.wanted).items()
    }


def forward(setup: Setup, on_cpu: bool, given: Named) -> Named:
    def compute(setup: Setup, given: Named) -> Named:
        outputs = setup.path(on_cpu).forward(_call(setup, given, batch_of(setup, given), on_cpu), setup.wanted)
        return setup.flipped({name: outputs[name] for name in output_types(setup, given)})

    return compute(setup, given) if on_cpu else _at_low_rank(compute, setup, output_types(setup, given), given)


def differentiable(setup: Setup, outputs: Named) -> Named:
    return {name: x for name, x in outputs.items() if setup.signature.outputs[name].differentiable}


def formula(setup: Setup, given: Named) -> Named:
    """The outputs that take gradients, in operations that JAX can differentiate in every way."""
    types = differentiable(setup, output_types(setup, given))

    def compute(setup: Setup, given: Named) -> Named:
        outputs = setup.path(on_cpu=False).formula(arrays, _call(setup, given, batch_of(setup, given), in_place=False))
        return setup.flipped({name: getattr(outputs, name) for name in types})

    return _at_low_rank(compute, setup, types, given)


def gradient_types(setup: Setup, given: Named, *others: Named) -> Named:
    """Under vmap, each sample has its own gradient even for an input that all of them share."""
    return {name: jax.ShapeDtypeStruct(shape, given[name].dtype) for name, shape in setup.gradient_shapes}


def summed_to(gradient: Array, wanted: Any) -> Array:
    axes = [axis for axis, size in enumerate(wanted.shape) if size != gradient.shape[axis]]
    if axes:
        gradient = gradient.sum(axes, sums_dtype(gradient), keepdims=True)
    return gradient.astype(wanted.dtype)


def _prefixed(prefix: str, named: Named) -> Named:
    return {prefix + name: x for name, x in named.items()}


def _beside_call(setup: Setup, known: Named, batch: Shape, in_place: bool) -> Named:
    """Saved outputs, gradients and tangents, as a path takes them. An optional input's tangent keeps its shape."""
    kept = [f"t_{name}" for name in setup.signature.optional_gradients]
    return {
        name: x if name in kept else _broadcast(setup, name, x, (*batch, *x.shape[-3:]), in_place)
        for name, x in known.items()
    }


def backward(
    setup: Setup, on_cpu: bool, given: Named, saved: Named, upstream: Named, tangents: Named | None = None
) -> Named:
    """With the tangents of the inputs and the outputs, on the CPU kernels, it gives those of the gradients."""
    known, types = saved | _prefixed("d_", upstream) | _prefixed("t_", tangents or {}), gradient_types(setup, given)
    wanted = tuple(x for x in setup.signature.optional_gradients if x in types)

    def compute(setup: Setup, given: Named, known: Named) -> Named:
        batch = batch_of(setup, given, known)
        call = _call(setup, given, batch, on_cpu)
        found = setup.path(on_cpu).backward(call, _beside_call(setup, known, batch, on_cpu), wanted)
        gradients = setup.flipped({name: found[name] for name in types})
        return {name: summed_to(gradients[name], kind) for name, kind in gradient_types(setup, given).items()}

    return compute(setup, given, known) if on_cpu else _at_low_rank(compute, setup, types, given, known)


def cpu_tangents(setup: Setup, given: Named, saved: Named, tangents: Named) -> Named:
    """Of every output that has one, whether or not it is wanted."""
    known = saved | _prefixed("t_", tangents)
    batch = batch_of(setup, given, known)
    call = _call(setup._replace(gradient_shapes=()), given, batch, in_place=True)
    found = setup.path(on_cpu=True).tangents(call, _beside_call(setup, known, batch, in_place=True))
    return setup.flipped({own_name(name): x for name, x in found.items() if name in setup.signature.output_tangents})
