"""Putting the CPU kernels' programs into XLA's, as calls that read and write its buffers in place."""

import ctypes
import math
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array
from heedful._core.fallback import FallbackWarning
from heedful._core.operands import ArrayType
from heedful._core.strides import dense_strides
from heedful._cpu.runtime.ffi.targets import load_target, script, target_name
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import Launcher
from heedful._cpu.runtime.layouts import Result
from heedful._cpu.runtime.programs import Image
from heedful._frameworks.jax import arrays

_registering = threading.Lock()
_registered: set[str] = set()
_is_refused = False


class HandshakeRefused(Exception):
    """XLA does not accept the version of its interface that the kernels' handler declares."""


class View(NamedTuple):
    """A buffer as a kernel reads it, (*batch, heads, rows, columns). JAX's own transposes and broadcasts would copy."""

    buffer: Array
    shape: tuple[int, ...]
    heads_last: bool


def _register(name: str, address: int) -> None:
    global _is_refused
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
        _registered.add(name)
    except jax.errors.JaxRuntimeError as error:
        _is_refused = True  # all targets have the one handler
        message = f'heedful is using the slower backend="xla", since JAX {jax.__version__} refuses its CPU kernels'
        warnings.warn(f"{message}; a newer heedful may fit. XLA says: {error}", FallbackWarning, stacklevel=2)


def _registered_target(kernels: Sequence[Kernel]) -> str:
    name = target_name(kernels)
    with _registering:
        if name not in _registered and not _is_refused:
            _register(name, load_target(kernels))
    if name not in _registered:
        raise HandshakeRefused
    return name


def _view(array: Array) -> View:
    return array if isinstance(array, View) else View(array, array.shape, False)


def _as_read(buffer: Array) -> Array:
    """Kernels read 64-bit integers, which pairs of 32-bit ones can spell."""
    if buffer.dtype in (jnp.int32, jnp.uint32):
        return jnp.stack([buffer, jnp.zeros_like(buffer) - (buffer < 0).astype(buffer.dtype)], axis=-1)
    return buffer


def _strides(array: Array) -> list[int]:
    buffer, _, heads_last = _view(array)
    strides = [math.prod(buffer.shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(buffer.shape)]
    if heads_last:
        strides[-3], strides[-2] = strides[-2], strides[-3]
    return strides


def _lies_heads_last(result: Result) -> bool:
    return result.strides != dense_strides(result.shape, heads_last=False)


def _buffer_for(result: Result) -> jax.ShapeDtypeStruct:
    shape = result.shape
    if result.dtype == "int64":
        return jax.ShapeDtypeStruct((*shape, 2), jnp.int32)
    if _lies_heads_last(result):
        shape = *shape[:-3], shape[-2], shape[-3], shape[-1]
    return jax.ShapeDtypeStruct(shape, jnp.dtype(result.dtype))


class XlaLauncher(Launcher):
    """Takes arrays and Views."""

    arrays, runs_now = arrays, False

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def threads(self) -> int:
        return self._threads

    def type_of(self, array: Array) -> ArrayType:
        buffer, shape, _ = _view(array)
        return ArrayType("int64" if jnp.issubdtype(buffer.dtype, jnp.integer) else buffer.dtype.name, shape)

    def run(self, image: Image, inputs: Iterable[Array], length: int) -> dict[str, Array]:
        views, results = list(map(_view, inputs)), list(image.results.values())
        given, buffers = [_as_read(view.buffer) for view in views], list(map(_buffer_for, results))
        filled = {
            index: jnp.full_like(given[0], result.fill or 0, buffer.dtype, buffer.shape)
            for index, (result, buffer) in enumerate(zip(results, buffers, strict=True))
            if result.fill is not None or not image.kernels
        }
        found: Iterable[Array] = filled.values()
        if image.kernels:
            frame = [length, *(word for view in views for word in (0, *_strides(view)))]
            aliases = {len(given) + place: index for place, index in enumerate(filled)}
            call = jax.ffi.ffi_call(_registered_target(image.kernels), buffers, input_output_aliases=aliases)
            found = call(*given, *filled.values(), script=script(image, frame))
        pairs = zip(image.results.items(), found, strict=True)
        return {name: x.swapaxes(-2, -3) if _lies_heads_last(result) else x for (name, result), x in pairs}
