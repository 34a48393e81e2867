"""A binding: the programs of one kind of call, made to take the user's tensors as they are."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from heedful._core.operands import ArrayType, Operand
from heedful._core.operation import Operation, Wanted
from heedful._core.signature import lies_heads_last
from heedful._cpu.runtime.layouts import Result
from heedful._cpu.runtime.plans import plans_of
from heedful._cpu.runtime.programs import Image, Program, Source, source_of
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.registry import operators_for
from heedful._frameworks.torch.storage import is_cpu_memory

T = TypeVar("T")


def _swapped(axes: Sequence[T]) -> tuple[T, ...]:
    """With heads and rows exchanged."""
    return *axes[:-3], axes[-2], axes[-3], axes[-1]


def own_axes(operand: Operand, rank: int, heads_last: bool) -> Sequence[int]:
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
        """One that has since been given other data is left for the operator's checks to refuse."""
        if tensor.numel() != math.prod(self.operand.shape) or tensor.ndim != len(self.source.axes):
            return tensor
        return tensor.transpose(-2, -3) if self.is_swapped else tensor.reshape(self.operand.shape)


def argument_for(declared: Operand, operand: Tensor, tensor: Tensor, heads_last: bool) -> _Argument | None:
    """None unless the checks only renamed its axes. They may also have converted it, and looked at its values."""
    axes = own_axes(declared, operand.ndim, heads_last)[-tensor.ndim :]
    is_view = (operand.dtype, operand.data_ptr(), operand.numel()) == (tensor.dtype, tensor.data_ptr(), tensor.numel())
    has_its_rank = tensor.ndim == operand.ndim or not declared.main
    if not (
        is_view and has_its_rank and tensor.numel() and [operand.shape[axis] for axis in axes] == list(tensor.shape)
    ):
        return None
    places = tuple(axis if operand.shape[axis] > 1 else None for axis in axes)
    source = Source(arrays.dtype_name(tensor), operand.ndim, places, tensor.itemsize)
    return _Argument(TENSORS.type_of(operand), source, declared.main and heads_last)


class Binding:
    """The programs of one kind of call. Their main operands have the user's order of axes."""

    def __init__(self, operation: Operation, call: Any, arguments: Mapping[str, _Argument], asked: Wanted) -> None:
        self._operation, self._plans, self.arguments = operation, plans_of(operation), arguments
        signature, self._heads_last = operation.signature, lies_heads_last(call)
        self._scalars, self._threads = signature.scalar_values(call), TENSORS.threads()
        self.needed = [
            name
            for name in signature.differentiable
            if name in arguments and arrays.requires_gradient(getattr(call, name))
        ]
        self.drawn_shape = next(
            (x.operand.shape[:-1] for name, x in arguments.items() if signature.inputs[name].drawn), None
        )
        self.out: str = next(iter(signature.outputs))
        self._types = {name: argument.operand for name, argument in arguments.items()}
        self._sources = {name: argument.source for name, argument in arguments.items()}
        types = self._plans.with_length_class(self._types)[0]
        wanted = asked + (signature.for_backward if self.needed else ())
        facts = self._plans.facts(call, TENSORS)
        self._program = self._plans.forward_program(types, self._threads, self._scalars, wanted, facts)
        self.forward = self._image(self._program, self._sources)
        self.others = [
            name
            for name in signature.outputs
            if name in self._program.results.keys() - {self.out, *signature.for_backward}
        ]
        self.saved = [name for name in signature.saved if name in self._program.results]

    def _image(self, program: Program, sources: Mapping[str, Source]) -> Image:
        image, signature = Image(program, sources), self._operation.signature
        main = {self.out, *(f"d_{name}" for name in signature.main)}
        image.results = {
            name: _in_users_layout(x) if self._heads_last and name in main else x for name, x in image.results.items()
        }
        if lse := image.results.get("lse"):
            image.results["lse"] = lse._replace(shape=lse.shape[:-1], strides=lse.strides[:-1])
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
            saved |= {name: saved[name].transpose(-2, -3) for name in (self.out, f"d_{self.out}") if name in saved}
        call = self._operation.signature.call_of(inputs, self._scalars)
        found = operators_for("cpu", self._operation).gradients(call, saved, self.needed)
        return {
            name: found[name].transpose(-2, -3)
            if self.arguments[name].is_swapped
            else found[name].reshape(given[name].shape)
            for name in self.needed
        }


class BoundCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, binding: Binding, frame: list[int], *tensors: Tensor) -> Tensor:
        results = TENSORS.run_frame(binding.forward, frame)
        saved = *tensors, *[results[name] for name in binding.saved]
        ctx.save_for_backward(*saved)
        ctx.binding, ctx.types = binding, [(x.dtype, x.shape) for x in saved]
        return results[binding.out]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        binding, tensors = ctx.binding, ctx.saved_tensors
        # Since the forward pass, a saved tensor may have been offloaded or given other data.
        is_plain = (
            not torch.is_grad_enabled()
            and arrays.is_plain_eager()
            and all(map(is_cpu_memory, (*tensors, d_out)))
            and not arrays.has_tangents((*tensors, d_out))
        )
        if is_plain and binding.backward and ctx.types == [(x.dtype, x.shape) for x in tensors]:
            found = TENSORS.run(binding.backward, (*tensors, d_out), 0)
            return None, None, *[found.get(f"d_{name}") for name in binding.arguments]
        return None, None, *map(binding.ordinary_gradients(tensors, d_out).get, binding.arguments)


apply_bound = private.bare_apply(BoundCall)
