"""How arguments reach a kernel: in a *job*, a named record of 64-bit words."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

FLOAT32, BFLOAT16, FLOAT16, BOOL, INT64, BYTE, INT32 = range(7)
DTYPE_CODES = {
    "float32": FLOAT32,
    "bfloat16": BFLOAT16,
    "float16": FLOAT16,
    "bool": BOOL,
    "int64": INT64,
    "uint8": BYTE,
    "int32": INT32,
}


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


class Numbers(tuple[int, ...]):
    """Any number of integers. A kernel sees a pointer to them."""

    __slots__ = ()


class Jobs(tuple["Job", ...]):
    """Any number of other jobs. A kernel sees a pointer to their distances from it, in words."""

    __slots__ = ()


class Callee(tuple[int, ...]):
    """The type of a field that holds a kernel, for the job's own kernel to call. Its words are their distance from the
    image's start, and the kernel's index among the program's.
    """

    __slots__ = ()


class Extension:
    """The type of a field that holds another job, of a kind that only some kernels know."""


NO_EXTENSION = Extension()


class _RunTimeLength(int):
    pass


RUN_TIME_LENGTH = _RunTimeLength()  # as a field's value: the length that each launch is given


class Job:
    """Its fields are its base's, then the `operands` that its class statement lists, then its annotated ones.

    Those are numbers, flags, `Numbers`, operands, kernels, other jobs, `Jobs` or an `Extension`. An operand is the
    program's array of the same name, or of the name that is given as its value. It is absent if there is no such array.
    """

    fields: ClassVar[dict[str, Any]] = {}
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, operands: Iterable[str] = ()) -> None:
        cls.fields = {**cls.fields, **dict.fromkeys(operands, Operand), **cls.__annotations__}
        cls._defaults = {name: name for name, kind in cls.fields.items() if kind is Operand}
        cls._defaults |= {name: getattr(cls, name) for name in cls.fields if hasattr(cls, name)}

    def __init__(self, **values: Any) -> None:
        self.contents = self._defaults | values
        if misfits := self.contents.keys() ^ self.fields.keys():
            raise TypeError(f"{type(self).__name__} lacks a field or a value for {', '.join(sorted(misfits))}")

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.contents | changes)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Operand: ...


class Queue:
    """One for each stage of a program. Through it the threads share out the stage's work items."""

    next_item: int
    end_item: int
    threads: int
    inside: int  # how many threads are in the kernel now
    out_of_memory: bool
    kernel: int  # its index among the program's
    job: int  # its offset in the image, in words

    if TYPE_CHECKING:

        def __init__(self, address: int) -> None: ...


class Header:
    """The start of a program's image. The stages' queues follow it."""

    first_stage: int  # those that this launch runs
    end_stage: int
    threads: int
    kernels: int  # the address of their addresses
    links: int  # their offset in the image, in words
    link_count: int
    out_of_memory: bool

    if TYPE_CHECKING:

        def __init__(self, address: int) -> None: ...


QUEUE_WORDS = 16  # the header takes as many. That keeps each contended counter on cache lines of its own


def word_of(record: type, name: str) -> int:
    return list(record.__annotations__).index(name)
