"""The bind cache: from the types of a call's arguments straight to its programs.

A warm call is a look-up, an allocation and a launch. Addresses, strides and the growing length are run-time values.
The key has all else that the checks and the plans depend on, so it passes only for a call that they would pass.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from heedful._core.operands import ArrayType, Operand
from heedful._core.operation import Operation
from heedful._core.signature import lies_heads_last
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.layouts import Result
from heedful._cpu.runtime.plans import length_class, plans_of
from heedful._cpu.runtime.programs import Image, Program, Source, source_of
from heedful._frameworks import framework_of
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.registry import operators_for
from heedful._frameworks.torch.storage import PLAIN_TYPES, is_cpu_memory

T = TypeVar("T")
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_caches: "weakref.WeakSet[BindCache]" = weakref.WeakSet()


def _swapped(axes: Sequence[T]) -> tuple[T, ...]:
    """With heads and rows exchanged."""
    return *axes[:-3], axes[-2], axes[-3], axes[-1]


def _own_axes(operand: Operand, rank: int, heads_last: bool) -> Sequence[int]:
    """The operand's axes in the order of the user's array, which lacks those that always have length one."""
    axes = [*range(rank - 3), *(rank - 3 + index for index, axis in enumerate(operand.axes) if axis != 1)]
    return _swapped(axes) if operand.main and heads_last else axes


def _in_users_layout(result: Result) -> Result:
    return result._replace(shape=_swapped(result.shape), strides=_swapped(result.strides))


class _Argument(NamedTuple):
    """One of the user's tensors, of which an operand is a view."""

    operand: ArrayType
    source: Source
    is_swapped: bool

    def as_operand(self, tensor: Tensor) -> Tensor:
        return tensor.swapaxes(-2, -3) if self.is_swapped else tensor.reshape(self.operand.shape)


def _argument(declared: Operand, operand: Tensor, tensor: Tensor, heads_last: bool) -> _Argument | None:
    """None unless the checks only renamed its axes. They may also have converted it, and looked at its values."""
    axes = _own_axes(declared, operand.ndim, heads_last)[-tensor.ndim :]
    is_view = (operand.dtype, operand.data_ptr(), operand.numel()) == (tensor.dtype, tensor.data_ptr(), tensor.numel())
    has_its_rank = tensor.ndim == operand.ndim or not declared.main
    if not (
        is_view and has_its_rank and tensor.numel() and [operand.shape[axis] for axis in axes] == list(tensor.shape)
    ):
        return None
    places = tuple(axis if operand.shape[axis] > 1 else None for axis in axes)
    source = Source(arrays.dtype_name(tensor), operand.ndim, places, tensor.itemsize)
    return _Argument(TENSORS.type_of(operand), source, declared.main and heads_last)


class _Binding:
    """The programs of one kind of call. Their main operands have the user's order of axes."""

    def __init__(self, operation: Operation, call: Any, arguments: Mapping[str, _Argument]) -> None:
        self._operation, self._plans, self.arguments = operation, plans_of(operation), arguments
        signature, self._heads_last = operation.signature, lies_heads_last(call)
        self._scalars, self._threads = signature.scalar_values(call), TENSORS.threads()
        self.needed = [
            name
            for name in signature.differentiable
            if name in arguments and arrays.requires_gradient(getattr(call, name))
        ]
        self.out: str = next(iter(signature.outputs))
        self._types = {name: argument.operand for name, argument in arguments.items()}
        self._sources = {name: argument.source for name, argument in arguments.items()}
        types, wanted = self._plans.with_length_class(self._types)[0], signature.for_backward if self.needed else ()
        self._program = self._plans.forward_program(types, self._threads, self._scalars, wanted, None)
        self.forward = self._image(self._program, self._sources)
        self.saved = [name for name in signature.saved if name in self._program.results]

    def _image(self, program: Program, sources: Mapping[str, Source]) -> Image:
        image, signature = Image(program, sources), self._operation.signature
        main = {self.out, *(f"d_{name}" for name in signature.main)}
        image.results = {
            name: _in_users_layout(x) if self._heads_last and name in main else x for name, x in image.results.items()
        }
        return image

    @functools.cached_property
    def backward(self) -> Image | None:
        """None if the program's results are not yet the gradients."""
        signature, types, sources = self._operation.signature, dict(self._types), dict(self._sources)
        for name in *self.saved, f"d_{self.out}":
            dtype, shape, _, _ = self._program.results[name.removeprefix("d_")]
            types[name] = ArrayType(dtype, shape)
            source = source_of(types[name], in_bytes=False)
            is_swapped = self._heads_last and signature.operand(name).main
            sources[name] = source._replace(axes=_swapped(source.axes)) if is_swapped else source
        wanted = tuple(name for name in signature.optional_gradients if name in self.needed)
        program = self._plans.backward_program(types, self._threads, self._scalars, wanted, None)
        fits = all(program.results[f"d_{name}"][:2] == types[name] for name in signature.main)
        return self._image(program, sources) if fits and not (wanted or self._plans.finish_gradients) else None

    def ordinary_gradients(self, tensors: Sequence[Tensor], d_out: Tensor) -> dict[str, Tensor]:
        """`tensors` are the arguments, then the saved outputs."""
        given = dict(zip((*self.arguments, *self.saved, f"d_{self.out}"), (*tensors, d_out), strict=True))
        inputs = {name: argument.as_operand(given[name]) for name, argument in self.arguments.items()}
        saved = {name: x for name, x in given.items() if name not in inputs}
        if self._heads_last:
            saved |= {name: saved[name].swapaxes(-2, -3) for name in (self.out, f"d_{self.out}")}
        call = self._operation.signature.call_of(inputs, self._scalars)
        found = operators_for("cpu", self._operation).gradients(call, saved, self.needed)
        return {
            name: found[name].swapaxes(-2, -3)
            if self.arguments[name].is_swapped
            else found[name].reshape(given[name].shape)
            for name in self.needed
        }


def _is_unobserved() -> bool:
    return arrays.is_plain_eager() and not private.has_dual_level()


class BoundCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, binding: _Binding, length: int, *tensors: Tensor) -> Tensor:
        results = TENSORS.run(binding.forward, tensors, length)
        saved = *tensors, *[results[name] for name in binding.saved]
        ctx.save_for_backward(*saved)
        ctx.binding, ctx.types = binding, [(x.dtype, x.shape) for x in saved]
        return results[binding.out]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        binding, tensors = ctx.binding, ctx.saved_tensors
        # Since the forward pass, a saved tensor may have been offloaded or given other data.
        is_plain = not torch.is_grad_enabled() and _is_unobserved() and all(map(is_cpu_memory, (*tensors, d_out)))
        if is_plain and binding.backward and ctx.types == [(x.dtype, x.shape) for x in tensors]:
            found = TENSORS.run(binding.backward, (*tensors, d_out), 0)
            return None, None, *[found.get(f"d_{name}") for name in binding.arguments]
        return None, None, *map(binding.ordinary_gradients(tensors, d_out).get, binding.arguments)


class BindCache:
    """Of one public function."""

    def __init__(self, operation: Operation, call_to_bind: Callable[..., Any], keywords: frozenset[str]) -> None:
        self._operation, self._call_to_bind, self._keywords = operation, call_to_bind, keywords
        self._bindings: dict[tuple[Any, ...], _Binding | None] = {}
        signature, plans = operation.signature, plans_of(operation)
        self._main = signature.main
        # For each layout, the inputs that have the growing axis, and where, counting from the end of the user's array
        self._growing = [
            {
                name: (own := _own_axes(signature.inputs[name], 3, heads_last)).index(axis + 3) - len(own)
                for name, axis in plans.growing.items()
            }
            for heads_last in (False, True)
        ]
        _caches.add(self)

    def run(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """The result, or None if this call must take the ordinary way."""
        if private.is_any_autocast_enabled() or not _is_unobserved():
            return None
        tensors = dict(zip(self._main, arguments, strict=True))
        key: list[Any] = [TENSORS.threads()]
        for name, value in options.items():
            kind = type(value)
            if kind in _SCALAR_TYPES:
                key += name, kind, value  # with their types, since 1 == True
            elif kind in PLAIN_TYPES and name not in tensors:
                tensors[name] = value
            elif kind is tuple and _SCALAR_TYPES.issuperset(map(type, value)):
                key += name, value, *map(type, value)
            else:
                return None

        has_gradients, trains, length = torch.is_grad_enabled(), False, 0
        growing = self._growing[options.get("layout") == "blhd"]
        for name, tensor in tensors.items():
            if not is_cpu_memory(tensor):
                return None
            shape, is_trained = tensor.shape, has_gradients and tensor.requires_grad
            if name in growing and len(shape) >= -growing[name]:
                sizes, axis = list(shape), growing[name]
                length = length or sizes[axis]
                if sizes[axis] == length:
                    sizes[axis] = -length_class(length)
                shape = tuple(sizes)
            key += name, tensor.dtype, shape, is_trained
            trains |= is_trained
        if trains:
            if (
                private.saved_tensor_hooks()
            ):  # a checkpoint's repeat, which may not be bound, must save the same tensors
                return None
            key.append(length)

        try:
            binding = self._bindings[tuple(key)]
        except KeyError:
            binding = self._remember(tuple(key), self._bind(arguments, options, tensors))
        if binding is None:
            return None
        if binding.needed:
            return BoundCall.apply(binding, length, *tensors.values())
        return TENSORS.run(binding.forward, tensors.values(), length)[binding.out]

    def _bind(self, arguments: tuple[Any, ...], options: dict[str, Any], tensors: dict[str, Tensor]) -> _Binding | None:
        if not self._keywords.issuperset(options):
            return None
        call, signature = (
            self._call_to_bind(framework_of(arguments[0]), *arguments, **options),
            self._operation.signature,
        )
        if call is None or signature.arrays(call).keys() != tensors.keys():
            return None
        heads_last = lies_heads_last(call)
        found = {
            name: _argument(signature.inputs[name], getattr(call, name), x, heads_last) for name, x in tensors.items()
        }
        views = {name: argument for name, argument in found.items() if argument is not None}
        return _Binding(self._operation, call, views) if len(views) == len(tensors) else None

    def _remember(self, key: tuple[Any, ...], binding: _Binding | None) -> _Binding | None:
        if len(self._bindings) >= PROGRAMS_KEPT:
            self._bindings.clear()
        self._bindings[key] = binding
        return binding


def forget_bindings() -> None:
    for cache in _caches:
        cache._bindings.clear()
