"""How a call's arguments reach a kernel: a named record of 64-bit words.

A job is a NamedTuple of `int`, `bool`, `float`, `Operand` and `Numbers` fields. Kernels read it by field name.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any, Protocol

FLOAT32, BFLOAT16, FLOAT16, BOOL, INT64 = range(5)
DTYPE_CODES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "bool": BOOL, "int64": INT64}


class Operand(tuple[int, ...]):
    """Where an array of shape (*batch, heads, rows, columns) lies in memory.

    Strides are in bytes, and zero along an axis of length one, so every operand broadcasts.
    The batch strides follow the named words, innermost first.
    """

    __slots__ = ()
    given: bool
    dtype: int
    address: int
    column_stride: int
    row_stride: int
    head_stride: int


ABSENT = Operand((0,) * len(Operand.__annotations__))


class Numbers(tuple[int, ...]):
    """Any number of integers. A kernel sees a pointer to them."""

    __slots__ = ()


def operand(dtype: int, address: int, shape: Sequence[int], strides: Sequence[int], stride_bytes: int) -> Operand:
    words = [stride * stride_bytes if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    words += address, dtype, 1
    return Operand(words[::-1])


class Memory(Protocol):
    """What the CPU kernels need from a framework."""

    def empty(self, shape: Sequence[int], dtype: str, heads_last: bool = False) -> Any:
        """An uninitialised array; with `heads_last`, its heads axis lies inside its rows axis in memory."""

    def zeros(self, shape: Sequence[int], dtype: str, heads_last: bool = False) -> Any: ...

    def describe(self, array: Any) -> Operand:
        """The array's place in memory, or ABSENT for None. The caller keeps the array alive."""

    def dtype_name(self, array: Any) -> str: ...

    def threads(self) -> int: ...

    def openmp_parallel(self) -> Any:
        """`GOMP_parallel` of the OpenMP runtime that the framework has loaded, or None."""


@functools.cache
def _layout(job_type: type) -> tuple[str, tuple[int, ...]]:
    kinds = list(job_type.__annotations__.values())
    codes = "".join("d" if kind is float else "q" for kind in kinds)
    return codes, tuple(index for index, kind in enumerate(kinds) if kind in (Operand, Numbers))


def pack(job: tuple[Any, ...]) -> bytes:
    """The job's fields, then the words of the long ones, whose fields hold their distance from the job's start."""
    codes, long_fields = _layout(type(job))
    words = [*job, *ABSENT]
    for index in long_fields:
        value = words[index]
        if value is ABSENT:
            words[index] = len(codes)
        else:
            words[index] = len(words)
            words += value
    return struct.pack(f"{codes}{len(words) - len(codes)}q", *words)


class Queue:
    """The words in front of every job, through which its threads share out the work items."""

    next_item: int
    end_item: int
    threads: int
    out_of_memory: bool


QUEUE_BYTES = 128  # keeps the contended counter off the job's cache lines
