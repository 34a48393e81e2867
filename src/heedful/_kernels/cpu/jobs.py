"""How a call's arguments reach a kernel: a named record of 64-bit words.

A job is a NamedTuple of `int`, `bool`, `float`, `Operand` and `Numbers` fields. Kernels read it by field name.
"""

import functools
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from heedful._kernels.cpu.layouts import Layout, Result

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


def operand(layout: Layout | None) -> Operand:
    """Its address is left at zero, to be filled in at each launch."""
    if layout is None:
        return ABSENT
    axes = zip(layout.shape, layout.strides, strict=True)
    strides = [stride * layout.stride_bytes if size > 1 else 0 for size, stride in axes]
    return Operand((True, DTYPE_CODES[layout.dtype], 0, *reversed(strides)))


def operands(arrays: Mapping[str, Layout | Result | None]) -> dict[str, Any]:
    return {name: operand(array.layout if isinstance(array, Result) else array) for name, array in arrays.items()}


class Queue:
    """The words in front of every job, through which its threads share out the work items."""

    next_item: int
    end_item: int
    threads: int
    out_of_memory: bool

    if TYPE_CHECKING:

        def __init__(self, address: int) -> None: ...


QUEUE_BYTES = 128  # keeps the contended counter off the job's cache lines
_ADDRESS = list(Operand.__annotations__).index("address")


class PackedJob(NamedTuple):
    data: bytes  # an empty queue, the job's fields, then the words of its operands and numbers
    address_words: list[int]  # where each given operand's address goes, in the order of the fields


def pack(job: tuple[Any, ...]) -> PackedJob:
    """The field of an operand or of numbers holds their distance in words from the job's start."""
    words, address_words = [*job, *ABSENT], []
    for index, value in enumerate(job):
        if value is ABSENT:
            words[index] = len(job)
        elif isinstance(value, tuple):
            if isinstance(value, Operand):
                address_words.append(QUEUE_BYTES // 8 + len(words) + _ADDRESS)
            words[index] = len(words)
            words += value
    codes = _field_codes(type(job))
    return PackedJob(struct.pack(f"{QUEUE_BYTES}x{codes}{len(words) - len(job)}q", *words), address_words)


@functools.cache
def _field_codes(job_type: type) -> str:
    return "".join("d" if kind is float else "q" for kind in job_type.__annotations__.values())
