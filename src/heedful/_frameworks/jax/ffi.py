"""Putting the CPU kernels' plans into an XLA program, as calls that read and write its buffers in place."""

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from heedful._kernels.cpu.ffi.targets import load_target, script, target_name
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.launch import Plan, Stager
from heedful._kernels.cpu.layouts import ELEMENT_BYTES, Layout, dense_strides
from heedful._spec.arrays import Array

_registering = threading.Lock()
_registered: set[str] = set()


class View(NamedTuple):
    """A buffer as a kernel reads it, (*batch, heads, rows, columns). JAX's own transposes and broadcasts would copy."""

    buffer: Array
    shape: tuple[int, ...]
    heads_last: bool


def _registered_target(kernel: Kernel) -> str:
    name = target_name(kernel)
    with _registering:
        if name not in _registered:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(load_target(kernel))), platform="cpu")
            _registered.add(name)
    return name


def _view(array: Array) -> View:
    return array if isinstance(array, View) else View(array, array.shape, False)


def _as_read(buffer: Array) -> Array:
    """Kernels read 64-bit integers, which pairs of 32-bit ones can spell."""
    if buffer.dtype in (jnp.int32, jnp.uint32):
        return jnp.stack([buffer, jnp.zeros_like(buffer) - (buffer < 0).astype(buffer.dtype)], axis=-1)
    return buffer


def _lies_heads_last(layout: Layout) -> bool:
    return layout.strides != dense_strides(layout.shape, heads_last=False)


def _buffer_for(layout: Layout) -> jax.ShapeDtypeStruct:
    shape = layout.shape
    if layout.dtype == "int64":
        return jax.ShapeDtypeStruct((*shape, 2), jnp.int32)
    if _lies_heads_last(layout):
        shape = *shape[:-3], shape[-2], shape[-3], shape[-1]
    return jax.ShapeDtypeStruct(shape, jnp.dtype(layout.dtype))


class Program(Stager):
    """Takes arrays and Views."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def threads(self) -> int:
        return self._threads

    def layout_of(self, array: Array) -> tuple[Any, ...]:
        buffer, shape, heads_last = _view(array)
        dtype = "int64" if jnp.issubdtype(buffer.dtype, jnp.integer) else buffer.dtype.name
        strides = [math.prod(buffer.shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(buffer.shape)]
        if heads_last:
            strides[-3], strides[-2] = strides[-2], strides[-3]
        return dtype, shape, tuple(strides), ELEMENT_BYTES[dtype]

    def stage(self, plan: Plan, inputs: Sequence[Array], later_inputs: Sequence[Array]) -> list[Array]:
        """Each job is a call. It takes over the buffers of the one before it."""
        before, after = ([_as_read(_view(x).buffer) for x in part if x is not None] for part in (inputs, later_inputs))
        given, wanted = before + after, [result for result in plan.results if result is not None]
        places = [*range(len(before)), *range(-1, -1 - len(wanted), -1), *range(len(before), len(given))]
        buffers = [_buffer_for(result.layout) for result in wanted]
        filled = {
            index: jnp.full_like(given[0], result.fill or 0, buffer.dtype, buffer.shape)
            for index, (result, buffer) in enumerate(zip(wanted, buffers, strict=True))
            if result.fill is not None or not (plan.items and plan.jobs)
        }
        for job in plan.jobs if plan.items else ():
            aliases = {len(given) + place: index for place, index in enumerate(filled)}
            run = jax.ffi.ffi_call(_registered_target(plan.kernel), buffers, input_output_aliases=aliases)
            filled = dict(enumerate(run(*given, *filled.values(), script=script(plan, job, places))))
        found = (x.swapaxes(-2, -3) if _lies_heads_last(wanted[i].layout) else x for i, x in filled.items())
        return [result and next(found) for result in plan.results]
