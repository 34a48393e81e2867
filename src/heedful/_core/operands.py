"""How an operation declares its operands: as annotations on the fields of its call and of its outputs.

Every array has the axes (*batch, heads, rows, columns), so one more batch axis is all that `vmap` needs. Axes of one
name have one length throughout a call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from heedful._core.checks import Shape

KERNEL_FLOATS = ("float32", "bfloat16", "float16")
LIKE_FIRST = ("first",)  # in place of dtypes: the one that the call's first array has


class ArrayType(NamedTuple):
    """All that checks and plans need to know of an array."""

    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Operand:
    axes: tuple[str | int, str | int, str | int]  # those after the batch axes
    dtypes: tuple[str, ...] = ("float32",)
    broadcasts: tuple[str, ...] = ("batch",)  # the axes that may have length one instead
    # A main operand is in every call, and comes before the others. It has the whole batch shape, lies in memory in
    # the caller's layout, and its gradient is always formed. An operation with other outputs saves its main one.
    main: bool = False
    differentiable: bool = False
    schema_name: str | None = None  # in the operators, where saved programs rely on it


@dataclass(frozen=True)
class Input(Operand):
    needs: tuple[str, ...] = ()  # inputs that must be given if this one is
    too_large_to_copy: bool = False
    drawn: bool = False  # it may be drawn at random, after a backend has been chosen
    label: str | None = None  # for messages, if the user knows it by another name
    own_axis: str | None = None  # a fourth axis, such as a cache's pages. It takes the place of the last batch axis


@dataclass(frozen=True)
class Output(Operand):
    saved: bool = False  # the backward pass reads it
    on_request: bool = False  # it is formed only if its name is among those that are `wanted`
    exists: Callable[[Any], bool] = lambda call: True


class Within(NamedTuple):
    """The range of a scalar."""

    least: float
    most: float


def outside(name: str, value: float | None, least: float, most: float) -> Iterator[str]:
    """A problem, unless the value is None or in the range."""
    if value is not None and not least <= value <= most:
        yield f"{name} must be from {least} to {most}, got {value}"
