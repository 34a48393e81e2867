"""How arrays lie in memory, and what the CPU kernels need from a framework to reach them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from heedful._spec.arrays import Array

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "bool": 1, "int64": 8}
# As NumPy does for its arrays: faulting a fresh result in 4 KB at a time can cost a tenth of the call, or more.
WORTH_HUGE_PAGES, MADV_HUGEPAGE = 4 << 20, 14


class Layout(NamedTuple):
    """All about an array but its address, so that calls on arrays alike can share one plan."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stride_bytes: int  # the unit of `strides`


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def dense_strides(shape: Sequence[int], heads_last: bool) -> tuple[int, ...]:
    """In elements. With `heads_last`, the heads axis of (*batch, heads, length, dim) lies inside the length axis."""
    order = list(range(len(shape)))
    if heads_last:
        order[-3], order[-2] = order[-2], order[-3]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


class Result(NamedTuple):
    """An array that a kernel fills."""

    layout: Layout
    fill: float | None  # what it holds beforehand


def result(shape: Sequence[int], dtype: str, heads_last: bool = False, zeroed: bool = False) -> Result:
    layout = Layout(dtype, tuple(shape), dense_strides(shape, heads_last), ELEMENT_BYTES[dtype])
    return Result(layout, 0 if zeroed else None)


class Planning(Protocol):
    """What a plan needs to know of a front end's arrays and threads."""

    def layout_of(self, array: Array) -> tuple[Any, ...]:
        """The fields of a Layout, as a plain tuple, which is quicker to make."""

    def threads(self) -> int: ...


class Memory(Planning, Protocol):
    """A front end whose arrays exist now."""

    def address_of(self, array: Array) -> int: ...

    def allocate(self, layout: Layout, fill: float | None) -> Array: ...

    def openmp_parallel(self) -> Any:
        """`GOMP_parallel` of the OpenMP runtime that the framework has loaded, or None."""


def layout_key(arrays: Sequence[Array], memory: Planning) -> tuple[Any, ...]:
    """What a plan for these arrays is memoised under."""
    return tuple([None if array is None else memory.layout_of(array) for array in arrays])


def layouts_of(raw_layouts: Sequence[Any]) -> list[Layout | None]:
    return [fields and Layout(*fields) for fields in raw_layouts]
