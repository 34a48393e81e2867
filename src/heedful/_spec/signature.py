"""How an operation declares its arrays, and the one check that holds a call record to that declaration.

The public functions explain a user's mistakes in the user's terms. This check is for calls that did not come through
them: a traced or exported program calls an operator with whatever it is given.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from heedful._spec.checks import Shape

KERNEL_FLOATS = ("float32", "bfloat16", "float16")
LIKE_Q = ("q",)  # in place of dtypes: the one that q has


class ArrayType(NamedTuple):
    """What is checked of an array."""

    dtype: str
    shape: Shape


class Operand(NamedTuple):
    """An array with q's batch axes, then three more. Axes of one name have one length throughout a call."""

    axes: tuple[str | int, str | int, str | int]
    dtypes: tuple[str, ...]
    broadcasts: tuple[str, ...] = ("batch",)  # the axes that may have length one instead
    needs: tuple[str, ...] = ()  # operands that must be given if this one is


@dataclass(frozen=True, eq=False)
class Signature:
    """Its functions take a call record that has an ArrayType in place of each array."""

    inputs: Mapping[str, Operand]  # in the call record's order
    outputs: Mapping[str, Operand]  # the gradient of `name` is `d_name`, and has the same type
    implied_lengths: Callable[[Any], dict[str, int]]  # of axes that are not simply as long as in their first operand
    problems: Callable[[Any], Iterable[str]]  # with its scalars and sizes, once its arrays fit together

    def operand(self, name: str) -> Operand:
        return self.inputs[name] if name in self.inputs else self.outputs[name.removeprefix("d_")]


def outside(name: str, value: float | None, least: float, most: float) -> Iterator[str]:
    """A problem, unless the value is None or in the range."""
    if value is not None and not least <= value <= most:
        yield f"{name} must be from {least} to {most}, got {value}"


def _shape_problem(name: str, operand: Operand, shape: Shape, batch: Shape, lengths: dict[str, int]) -> str | None:
    """An axis that `lengths` does not have yet takes its length from this operand."""
    own = [
        axis if isinstance(axis, int) else lengths.setdefault(axis, length)
        for axis, length in zip(operand.axes, shape[-3:], strict=True)
    ]
    axes, wanted = (*["batch"] * len(batch), *operand.axes), (*batch, *own)
    for axis, length, expected in zip(axes, shape, wanted, strict=True):
        if length != expected and not (length == 1 and axis in operand.broadcasts):
            described = f"(*batch, {', '.join(map(str, operand.axes))}) = {wanted}"
            or_one = f", or length one in {', '.join(operand.broadcasts)}" if operand.broadcasts else ""
            return f"{name} must have shape {described}{or_one}, got {shape}"
    return None


def check_call(operator: str, signature: Signature, call: Any, results: Mapping[str, ArrayType]) -> None:
    """`call` has ArrayTypes for arrays. `results` are the outputs and gradients that a backward pass is given."""
    given = {name: array for name in signature.inputs if (array := getattr(call, name)) is not None} | dict(results)
    rank = max(len(call.q.shape), 3)
    for name, array in given.items():
        operand = signature.operand(name)
        dtypes = (call.q.dtype,) if operand.dtypes == LIKE_Q else operand.dtypes
        if array.dtype not in dtypes:
            raise TypeError(f"{operator}: {name} must be {' or '.join(dtypes)}, got {array.dtype}")
        if len(array.shape) != rank:
            raise ValueError(f"{operator}: {name} must have {rank} axes, got {array.shape}")
        if missing := [other for other in operand.needs if other not in given]:
            raise ValueError(f"{operator}: {name} needs {' and '.join(missing)}, got None")
    lengths = signature.implied_lengths(call)
    for name, array in given.items():
        if problem := _shape_problem(name, signature.operand(name), array.shape, call.q.shape[:-3], lengths):
            raise ValueError(f"{operator}: {problem}")
    for problem in signature.problems(call):
        raise ValueError(f"{operator}: {problem}")
