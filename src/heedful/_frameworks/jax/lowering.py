"""What the primitives compute, on the CPU kernels or blockwise.

Their arrays have one rank, and batch axes that broadcast. q, k, v, the output and the gradients of those four lie as
the caller has them, so that XLA never transposes one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from heedful._frameworks.jax import arrays
from heedful._frameworks.jax.ffi import Program, View
from heedful._kernels.operations import EXACT, LINEAR, NEIGHBORHOOD, OPERATIONS, Operation
from heedful._kernels.xla import attention, linear, neighborhood
from heedful._spec.arrays import Array
from heedful._spec.checks import Shape

_BY_NAME = {operation.name: operation for operation in OPERATIONS}
BLOCKWISE: dict[str, Any] = {EXACT.name: attention, LINEAR.name: linear, NEIGHBORHOOD.name: neighborhood}
Many = Sequence[Array]  # with None for those that are absent


class Setup(NamedTuple):
    """All that is static in a call."""

    name: str
    scalars: tuple[Any, ...]
    backend: str
    threads: int
    precision: str | None  # JAX's setting for products when the call was traced
    with_lse: bool
    with_stats: bool = False
    gradient_shapes: tuple[Shape | None, ...] = ()  # backward: of those that are wanted

    @property
    def operation(self) -> Operation:
        return _BY_NAME[self.name]

    def call(self, given: Many) -> Any:
        return self.operation.call_type._make((*given, *self.scalars))

    @property
    def heads_last(self) -> bool:
        return self.scalars[self.operation.call_type._fields.index("heads_last") - self.operation.array_inputs]

    def flipped(self, given: Many, count: int) -> list[Array]:
        """With the first `count` arrays turned from heads first to the caller's layout, or back."""
        turn = self.heads_last
        return [x.swapaxes(-2, -3) if turn and i < count and x is not None else x for i, x in enumerate(given)]

    def heads_first(self, shape: Shape) -> Shape:
        return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if self.heads_last else shape


def batch_of(*groups: Many) -> Shape:
    return jnp.broadcast_shapes(*(x.shape[:-3] for x in jax.tree.leaves(groups)))


def _rows(setup: Setup, array: Array, batch: Shape, in_place: bool) -> Array:
    """One of the arrays in the caller's layout, with heads first and the whole batch shape."""
    shape = setup.heads_first((*batch, *array.shape[-3:]))
    return View(array, shape, setup.heads_last) if in_place else jnp.broadcast_to(setup.flipped([array], 1)[0], shape)


def _call(setup: Setup, given: Many, batch: Shape, in_place: bool) -> Any:
    call = setup.call([*(_rows(setup, x, batch, in_place) for x in given[:3]), *given[3:]])
    if setup.operation is LINEAR and call.values is not None and not in_place:
        state = {name: getattr(call, name) for name in ("values", "totals", "peaks")}
        call = call._replace(**jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[-3:])), state))
    return call


def _asked_for(setup: Setup, outputs: Sequence[Any]) -> list[Any]:
    out, lse, *others, stats = outputs
    return [out, lse if setup.with_lse else None, *others, stats if setup.with_stats else None]


def _sums_dtype(array: Array) -> Any:
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def output_types(setup: Setup, given: Many) -> list[Any]:
    batch, (q, _, v) = batch_of(given), given[:3]
    call, wide = _call(setup, given, batch, in_place=True), _sums_dtype(q)
    later = [(*call.q.shape[:-1], 1), *setup.operation.later_shapes(call)]
    out = jax.ShapeDtypeStruct((*batch, *q.shape[-3:-1], v.shape[-1]), q.dtype)
    return _asked_for(setup, [out, *(shape and jax.ShapeDtypeStruct(shape, wide) for shape in later)])


def forward(setup: Setup, on_cpu: bool, given: Many) -> list[Array]:
    call = _call(setup, given, batch_of(given), on_cpu)
    if on_cpu:
        outputs = setup.operation.forward(call, Program(setup.threads), setup.with_lse, setup.with_stats)
    else:
        outputs = BLOCKWISE[setup.name].forward(arrays, call)
    return setup.flipped(_asked_for(setup, outputs), 1)


def formula(setup: Setup, given: Many) -> list[Array]:
    """The outputs that take gradients, in operations that JAX can differentiate in every way."""
    operation, call = setup.operation, _call(setup, given, batch_of(given), in_place=False)
    outputs = (linear.attend if operation is LINEAR else operation.reference)(arrays, call)
    return setup.flipped(_asked_for(setup, [*outputs, None]), 1)[: operation.differentiable_outputs]


def gradient_types(setup: Setup, given: Many, saved: Many, upstream: Many) -> list[Any]:
    pairs = zip(setup.gradient_shapes, given, strict=False)
    return [shape and jax.ShapeDtypeStruct(shape, source.dtype) for shape, source in pairs]


def _summed_to(gradient: Array, wanted: Any) -> Array:
    axes = [axis for axis, size in enumerate(wanted.shape) if size != gradient.shape[axis]]
    if axes:
        gradient = gradient.sum(axes, _sums_dtype(gradient), keepdims=True)
    return gradient.astype(wanted.dtype)


def with_gradient_shapes(setup: Setup, given: Many) -> list[Array]:
    """Under vmap, each sample has its own gradient even for an input that all of them share."""
    shapes = [*setup.gradient_shapes, *[None] * len(given)]
    return [jnp.broadcast_to(x, shape) if shape else x for x, shape in zip(given, shapes, strict=False)]


def backward(setup: Setup, on_cpu: bool, given: Many, saved: Many, upstream: Many) -> list[Array]:
    batch, types = batch_of(given, saved, upstream), gradient_types(setup, given, saved, upstream)
    call = _call(setup, [*given[:3], *with_gradient_shapes(setup, given)[3:]], batch, on_cpu)
    if on_cpu and setup.operation is EXACT and types[3] is not None:  # too large to copy
        call = call._replace(bias=View(given[3], types[3].shape, False))

    def whole(group: Many) -> list[Array]:
        others = jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[-3:])), list(group[1:]))
        return [_rows(setup, group[0], batch, on_cpu), *others]

    known, wanted = [*whole(saved), *whole(upstream)], [kind is not None for kind in types[3:]]
    if on_cpu:
        found = setup.operation.backward(arrays, call, Program(setup.threads), known, wanted)
    else:
        found = BLOCKWISE[setup.name].backward(arrays, call, known, wanted)
    return [
        None if kind is None else _summed_to(x, kind) for x, kind in zip(setup.flipped(found, 3), types, strict=True)
    ]
