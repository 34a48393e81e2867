"""The bind cache: from the types of a call's arguments straight to its programs.

A warm call is a look-up, an allocation and a launch. Addresses, strides and the growing length are run-time values.
The key has all else that the checks and the plans depend on, so it passes only for a call that they would pass.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._core.checks import Shape
from heedful._core.operation import Operation
from heedful._core.qkv import lse_if
from heedful._core.signature import lies_heads_last
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.plans import length_class, plans_of
from heedful._frameworks import framework_of
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.arrays import is_plain_eager
from heedful._frameworks.torch.binding import Binding, apply_bound, argument_for, own_axes
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import PLAIN_TYPES, is_cpu_memory

_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_caches: "weakref.WeakSet[BindCache]" = weakref.WeakSet()


@functools.lru_cache(PROGRAMS_KEPT)
def _with_length_class(shape: Shape, axis: int) -> tuple[Shape, int]:
    """The shape with this axis rounded to its class, and the axis's true length."""
    if len(shape) < -axis:
        return shape, 1
    sizes = [*shape]
    sizes[axis] = length_class(sizes[axis])
    return tuple(sizes), shape[axis]


def _growing_axes(operation: Operation, heads_last: bool) -> dict[str, int]:
    """Where the user's arrays have the growing axis, counting from their ends."""
    found = {}
    for name, axis in plans_of(operation).growing.items():
        axes = own_axes(operation.signature.inputs[name], 3, heads_last)
        found[name] = axes.index(axis + 3) - len(axes)
    return found


class BindCache:
    """Of one public function."""

    def __init__(
        self,
        operation: Operation,
        call_to_bind: Callable[..., Any],
        keywords: frozenset[str],
        values_key: Callable[..., Any] | None = None,
        draw: Callable[..., Tensor] | None = None,
    ) -> None:
        self._operation, self._call_to_bind, self._keywords = operation, call_to_bind, keywords
        self._main, self._values_key, self._draw = operation.signature.main, values_key, draw
        self._growing = _growing_axes(operation, heads_last=False), _growing_axes(operation, heads_last=True)
        self._bindings: OrderedDict[tuple[Any, ...], Binding | None] = OrderedDict()
        _caches.add(self)

    def run(self, arguments: tuple[Any, ...], options: dict[str, Any], is_trial: bool = False) -> Any:
        """The output or a tuple of them, or None if this call must take the ordinary way. A trial gives its binding."""
        if private.is_any_autocast_enabled() or not is_plain_eager():
            return None
        names, tensors = self._main, arguments
        key: list[Any] = [TENSORS.threads()]
        for name, value in options.items():
            kind = type(value)
            if name == "seed" and kind is int and -(2**63) <= value < 2**64:
                key.append(name)
            elif kind in _SCALAR_TYPES:
                key += name, kind, value  # with their types, since 1 == True
            elif kind in PLAIN_TYPES and name not in names:
                names, tensors = (*names, name), (*tensors, value)
            elif kind is tuple and _SCALAR_TYPES.issuperset(map(type, value)):
                key += name, value, *map(type, value)
            else:
                return None

        frame, length, trains = [0], 0, False
        growing, has_gradients = self._growing[options.get("layout") == "blhd"], torch.is_grad_enabled()
        for index, tensor in enumerate(tensors):
            if not is_cpu_memory(tensor):
                return None
            name = names[index]
            if has_gradients and tensor.requires_grad:
                trains = True
                key.append("trained")
            if name in growing:
                shape, own_length = _with_length_class(tensor.shape, growing[name])
                length = length or own_length
                key += name, tensor.dtype, shape, own_length == length
            else:
                key += name, tensor.dtype, tensor.shape
            frame.append(tensor.data_ptr())
            frame += tensor.stride()
        if private.has_dual_level() and arrays.has_tangents(tensors):
            return None
        if trains:
            if private.saved_tensor_hooks():  # a checkpoint's repeat, which might not be bound, must save the same
                return None
            key.append(length)  # a backward program is for one length
        if self._values_key is not None:
            key.append(self._values_key(arrays, dict(zip(names, tensors, strict=True))))
            if key[-1] is None:
                return None

        binding: Any = self._bindings.get(tuple(key), False)
        if binding is False:
            if len(self._bindings) >= PROGRAMS_KEPT:
                self._bindings.popitem(last=False)
            binding = self._bindings[tuple(key)] = self._bind(dict(zip(names, tensors, strict=True)), options)
        if binding is None or is_trial:
            return binding
        frame[0] = length
        if binding.drawn_shape and self._draw:  # only now, or the ordinary way might draw again
            tensors = *tensors, self._draw(arrays, binding.drawn_shape, options.get("seed"))
            frame += TENSORS.place_of(tensors[-1])
        if binding.needed:
            return apply_bound(binding, frame, *tensors)
        results = TENSORS.run_frame(binding.forward, frame)
        return (results[binding.out], *map(results.get, binding.others)) if binding.others else results[binding.out]

    def _bind(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Binding | None:
        if not self._keywords.issuperset(options):
            return None
        arguments, signature = [tensors[name] for name in self._main], self._operation.signature
        call = self._call_to_bind(framework_of(arguments[0]), *arguments, **options)
        if call is None:
            return None
        drawn = {name: x[..., 0] for name, x in signature.arrays(call).items() if signature.inputs[name].drawn}
        if signature.arrays(call).keys() != (tensors := tensors | drawn).keys():
            return None
        found = {
            name: argument_for(signature.inputs[name], getattr(call, name), tensor, lies_heads_last(call))
            for name, tensor in tensors.items()
        }
        views = {name: argument for name, argument in found.items() if argument is not None}
        asked = lse_if(options.get("return_lse", False))
        binding = Binding(self._operation, call, views, asked) if len(views) == len(tensors) else None
        return None if binding and binding.needed and binding.others else binding


def forget_bindings() -> None:
    for cache in _caches:
        cache._bindings.clear()
