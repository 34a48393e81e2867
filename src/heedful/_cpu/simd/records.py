"""Records: structures that a kernel reads and writes by field name, through a pointer."""

import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from heedful._cpu.compiler.language import F32, F64, I1, I8, I64, Builder, inline, primitive
from heedful._cpu.compiler.types import LLVM_TYPES, define, define_alias, define_record
from heedful._cpu.runtime.jobs import Callee, Extension, Header, Job, Jobs, Numbers, Operand, Queue
from heedful._cpu.simd.memory import CACHE_LINE, Longs

T = TypeVar("T")
_BYTES = I8.as_pointer()


def _lies_elsewhere(kind: type) -> bool:
    """Then the field holds its distance from the record's start, in words."""
    return issubclass(kind, (Operand, Numbers, Jobs, Callee, Extension, Job))


class Record:
    """Base of the structures that kernels keep in scratch memory, made from an address like a pointer."""

    if TYPE_CHECKING:

        def __init__(self, address: int) -> None: ...


class _Layout:
    """A field takes one word. With `Annotated[Floats, n]` it is n elements inside, and likewise for one record."""

    def __init__(self, python_class: type) -> None:
        self.kinds: dict[str, Any] = {}
        self._offsets: dict[str, int] = {}
        self._inside: set[str] = set()
        self._read_only = issubclass(python_class, (tuple, Job))
        offset = 0
        fields = python_class.fields if issubclass(python_class, Job) else python_class.__annotations__
        for name, annotation in fields.items():
            kind, size = annotation, 8
            if hasattr(annotation, "__metadata__"):
                kind, count = typing.get_args(annotation)
                size = count * (size_of(kind) if kind in _layouts else 8 if kind is Longs else 4)
                offset += -offset % CACHE_LINE
                self._inside.add(name)
            offset += -offset % 8
            self.kinds[name], self._offsets[name] = kind, offset
            offset += size
        self.size = offset + -offset % CACHE_LINE

    def _pointer(self, b: Builder, base: Any, name: str, pointer_type: Any) -> Any:
        return b.bitcast(b.gep(base, [I64(self._offsets[name])]), pointer_type)

    def read(self, b: Builder, base: Any, name: str) -> Any:
        kind = self.kinds[name]
        if name in self._inside:
            return self._pointer(b, base, name, LLVM_TYPES[kind])
        stored_as = F64 if kind is float else I64 if kind is bool or _lies_elsewhere(kind) else LLVM_TYPES[kind]
        # LLVM can lift an invariant load out of loops that store.
        word = b.load(self._pointer(b, base, name, stored_as.as_pointer()), is_invariant=self._read_only)
        if _lies_elsewhere(kind):
            return b.bitcast(b.gep(base, [b.mul(word, I64(8))]), LLVM_TYPES[kind])
        return b.fptrunc(word, F32) if kind is float else b.trunc(word, I1) if kind is bool else word

    def write(self, b: Builder, base: Any, name: str, value: Any) -> None:
        kind = self.kinds[name]
        stored = b.fpext(value, F64) if kind is float else b.zext(value, I64) if kind is bool else value
        b.store(stored, self._pointer(b, base, name, stored.type.as_pointer()))


_layouts: dict[type, _Layout] = {}


def record(python_class: type[T]) -> type[T]:
    """Let kernels read and write the fields of this class."""
    _layouts[python_class] = _Layout(python_class)
    define_record(python_class, _layouts[python_class])
    define(python_class, python_class, [int], lambda b, address: b.inttoptr(address, _BYTES))
    return python_class


def size_of(record_class: type) -> int:
    """A record's size in bytes, a whole number of cache lines."""
    return _layouts[record_class].size


define_alias(Numbers, Longs)
define_alias(Jobs, Longs)
define_alias(Callee, Longs)
LLVM_TYPES[Extension] = _BYTES
for _shared in Operand, Queue, Header:
    record(_shared)


@primitive
def batch_strides(b: Builder, operand: Operand) -> Longs:
    return b.gep(b.bitcast(operand, I64.as_pointer()), [I64(len(Operand.__annotations__))])


@inline
def start_of_sample(operand: Operand, batch_shape: Numbers, batch_axes: int, sample: int) -> int:
    """`sample` counts through the batch axes, whose lengths come innermost first."""
    address = operand.address
    for axis in range(batch_axes):
        address += sample % batch_shape[axis] * batch_strides(operand)[axis]
        sample //= batch_shape[axis]
    return address


def address_of_record(python_class: type[T]) -> Callable[[T], int]:
    def address(b: Builder, value: python_class) -> int:  # type: ignore[valid-type]
        return b.ptrtoint(value, I64)

    return primitive(address)


def records_in_numbers(python_class: type[T]) -> Callable[[Numbers, int], T]:
    """For a NamedTuple of integers: a primitive that finds one of several that were laid end to end in a job."""
    record(python_class)

    def at(b: Builder, numbers: Numbers, index: int) -> python_class:  # type: ignore[valid-type]
        return b.bitcast(b.gep(numbers, [b.mul(index, I64(len(python_class.__annotations__)))]), _BYTES)

    return primitive(at)


def jobs_as(job_type: type[T]) -> Callable[[Jobs, int], T]:
    """A primitive that finds one of several jobs of this type."""
    record(job_type)

    def at(b: Builder, jobs: Jobs, index: int) -> job_type:  # type: ignore[valid-type]
        return b.bitcast(b.gep(jobs, [b.load(b.gep(jobs, [index]), is_invariant=True)]), _BYTES)

    return primitive(at)


def extension_as(job_type: type[T]) -> Callable[[Extension], T]:
    """A primitive that reads a job's extension as a job of this type."""
    record(job_type)

    def read_as(b: Builder, extension: Extension) -> job_type:  # type: ignore[valid-type]
        return extension

    return primitive(read_as)
