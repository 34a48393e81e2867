"""An operation on the CPU kernels. Its *plans* turn a call, with ArrayTypes for arrays, into programs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from heedful._core.arrays import Array, Arrays
from heedful._core.operands import LIKE_FIRST, ArrayType
from heedful._core.operation import Operation, Wanted
from heedful._core.signature import Signature, gradients_in, lies_heads_last
from heedful._cpu.runtime.launch import Launcher
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.programs import Program

LENGTH_STEP = 512


def length_class(length: int) -> int:
    """A plan sees a growing length rounded down to this: to three leading bits, and by less than LENGTH_STEP."""
    step = 1 << length.bit_length() >> 3
    return length if step == 0 else length - length % (step if step < LENGTH_STEP else LENGTH_STEP)


@dataclass(frozen=True, eq=False)
class Plans:
    """A program's results have the names of the outputs, or `d_x` for the gradient of x. Any others are scratch."""

    signature: Signature
    forward: Callable[[Any, Wanted, int, Any], Program]  # (call, wanted, threads, facts)
    # The names in `saved` come second; with tangents among them, it is the Hessian. None if nothing is differentiable.
    backward: Callable[[Any, Collection[str], Wanted, int, Any], Program] | None
    facts: Callable[[Any, Launcher], Any] = lambda call, launcher: None  # what plans need of the arrays' values
    finish_gradients: Callable[[Arrays, Any, dict[str, Array], Wanted], dict[str, Array]] | None = None
    # Forward, this axis's length is a run-time value. One program then serves a cache for many steps.
    growing_axis: str | None = None
    tangents: Callable[[Any, int, Any], Program] | None = None  # (call, threads, facts). Its results are `t_x`
    # (call, the forward program's result `faults`). It raises if the kernel has noted any there.
    raise_faults: Callable[[Any, Array], None] | None = None

    @cached_property
    def growing(self) -> dict[str, int]:
        """The inputs that have that axis, and where they have it."""
        inputs, axis = self.signature.inputs, self.growing_axis
        return {name: operand.axes.index(axis) - 3 for name, operand in inputs.items() if axis in operand.axes}

    def with_length_class(self, types: Mapping[str, ArrayType]) -> tuple[dict[str, ArrayType], int]:
        """The types as the forward plan sees them, and the true length."""
        axes = {name: axis for name, axis in self.growing.items() if name in types}
        length = next((types[name].shape[axis] for name, axis in axes.items()), 0)
        rounded = dict(types)
        for name, axis in axes.items():
            shape = list(types[name].shape)
            if shape[axis] == length:
                shape[axis] = length_class(length)
                rounded[name] = ArrayType(types[name].dtype, tuple(shape))
        return rounded, length

    def forward_program(
        self, types: Mapping[str, ArrayType], threads: int, scalars: tuple[Any, ...], wanted: Wanted, facts: Any
    ) -> Program:
        return self.forward(self.signature.call_of(types, scalars), wanted, threads, facts)

    def backward_program(
        self, types: Mapping[str, ArrayType], threads: int, scalars: tuple[Any, ...], wanted: Wanted, facts: Any
    ) -> Program:
        assert self.backward is not None
        saved = [name for name in types if name not in self.signature.inputs]
        return self.backward(self.signature.call_of(types, scalars), saved, wanted, threads, facts)

    def tangent_program(
        self, types: Mapping[str, ArrayType], threads: int, scalars: tuple[Any, ...], facts: Any
    ) -> Program:
        assert self.tangents is not None
        return self.tangents(self.signature.call_of(types, scalars), threads, facts)


def output_results(signature: Signature, call: Any, wanted: Wanted, zeroed: bool = False) -> dict[str, Result]:
    """For a forward plan."""
    results = {}
    for name, shape in signature.output_shapes(call, wanted).items():
        output = signature.outputs[name]
        dtype = call[0].dtype if output.dtypes == LIKE_FIRST else output.dtypes[0]
        results[name] = result(shape, dtype, output.main and lies_heads_last(call), zeroed)
    return results


def tangent_results(signature: Signature, call: Any, zeroed: bool = False) -> dict[str, Result]:
    outputs = output_results(signature, call, signature.for_caller, zeroed)
    return {f"t_{name}": x for name, x in outputs.items() if signature.outputs[name].differentiable}


def sum_copies(arrays: Arrays, gradient: Array, rows: int, heads_last: bool = False) -> Array:
    """Items that would add to the same `rows` rows have a copy of them each, one below the other. The layout stays."""
    *batch, heads, total, columns = gradient.shape
    if total == rows:
        return gradient
    if heads_last:
        copies = gradient.swapaxes(-2, -3).reshape((*batch, total // rows, rows, heads, columns))
        return arrays.xp.sum(copies, axis=-4).swapaxes(-2, -3)
    return arrays.xp.sum(gradient.reshape((*batch, heads, total // rows, rows, columns)), axis=-3)


def plans_of(operation: Operation) -> Plans:
    return operation.paths["cpu"].load().PLANS


class CpuPath(NamedTuple):
    """The functions that a `Path` describes."""

    plans: Plans
    launcher: Launcher

    def forward(self, call: Any, wanted: Wanted) -> dict[str, Array]:
        (plans, launcher), signature = self, self.plans.signature
        inputs = signature.arrays(call)
        types, length = {name: launcher.type_of(array) for name, array in inputs.items()}, 0
        if plans.growing_axis:
            types, length = plans.with_length_class(types)
        arguments = signature.scalar_values(call), wanted, plans.facts(call, launcher)
        results = launcher.run(launcher.image(plans.forward_program, types, *arguments), list(inputs.values()), length)
        if plans.raise_faults and "faults" in results and launcher.runs_now:
            plans.raise_faults(call, results["faults"])
        return {name: array for name, array in results.items() if name in signature.outputs}

    def tangents(self, call: Any, saved: Mapping[str, Array]) -> dict[str, Array]:
        (plans, launcher), signature = self, self.plans.signature
        arguments = signature.scalar_values(call), plans.facts(call, launcher)
        return launcher.launch(plans.tangent_program, {**signature.arrays(call), **saved}, *arguments)

    def backward(self, call: Any, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
        (plans, launcher), signature = self, self.plans.signature
        arguments = signature.scalar_values(call), wanted, plans.facts(call, launcher)
        results = launcher.launch(plans.backward_program, {**signature.arrays(call), **saved}, *arguments)
        if plans.finish_gradients is None:
            return gradients_in(results)
        return plans.finish_gradients(launcher.arrays, call, results, wanted)
