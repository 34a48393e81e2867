"""Pointers, records, scratch memory and the work queue."""

import operator
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr, signature
from numba.extending import lower_getattr_generic, lower_setattr_generic, models, register_model

from heedful._kernels.cpu.jobs import Numbers, Operand, Queue
from heedful._kernels.cpu.simd.language import (
    F32,
    F64,
    I1,
    I8,
    I32,
    I64,
    NUMBA_TYPES,
    Builder,
    MachineType,
    define,
    inline,
    intrinsic,
    machine_type,
    numba_type,
    primitive,
)

T = TypeVar("T")
CACHE_LINE = 64
_BYTES = I8.as_pointer()


class Pointer(typing.Generic[T]):
    """Made from an address, as in `Floats(address)`; indexed and advanced by elements."""

    if TYPE_CHECKING:

        def __init__(self, address: int) -> None: ...
        def __add__(self, count: int) -> Self: ...
        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...


def _pointer_to(element: ir.Type, python_type: type) -> Any:
    """Class decorator for a pointer. Narrow integers widen to int64 when read."""

    def register(python_class: type) -> type:
        pointer = numba_type(machine_type(element.as_pointer())(python_class))
        value, index = numba_type(python_type), types.int64
        narrow = element in (I8, I32)

        def read(_: Any, b: Builder, args: Any) -> Any:
            loaded = b.load(b.gep(args[0], [args[1]]), align=1)
            return b.sext(loaded, I64) if narrow else loaded

        def write(_: Any, b: Builder, args: Any) -> None:
            b.store(b.trunc(args[2], element) if narrow else args[2], b.gep(args[0], [args[1]]), align=1)

        define(python_class, signature(pointer, index), lambda _, b, args: b.inttoptr(args[0], pointer.llvm_type))
        define(operator.add, signature(pointer, pointer, index), lambda _, b, args: b.gep(args[0], [args[1]]))
        define(operator.getitem, signature(value, pointer, index), read)
        define(operator.setitem, signature(types.none, pointer, index, value), write)
        return python_class

    return register


@_pointer_to(F32, float)
class Floats(Pointer[float]):
    pass


@_pointer_to(I8, int)
class Bytes(Pointer[int]):
    pass


@_pointer_to(I32, int)
class Ints(Pointer[int]):
    pass


@_pointer_to(I64, int)
class Longs(Pointer[int]):
    pass


class Record:
    """Base of the structures that kernels keep in scratch memory, made from an address like a pointer."""

    if TYPE_CHECKING:

        def __init__(self, address: int) -> None: ...


class _RecordType(MachineType):
    """A pointer to fields of one word each, or `Annotated[Floats, n]` for n elements stored inside."""

    def __init__(self, python_class: type) -> None:
        super().__init__(python_class, _BYTES)
        self.fields: dict[str, tuple[Any, int, bool]] = {}
        self.read_only = issubclass(python_class, tuple)  # a job and its operands
        offset = 0
        for name, annotation in python_class.__annotations__.items():
            inside = hasattr(annotation, "__metadata__")
            kind, count = typing.get_args(annotation) if inside else (annotation, 1)
            size = count * (8 if kind is Longs or not inside else 4)
            offset += -offset % (CACHE_LINE if inside else 8)
            self.fields[name] = kind, offset, inside
            offset += size
        self.size = offset + -offset % CACHE_LINE

    def field(self, builder: Builder, base: Any, name: str, stored_as: ir.Type) -> Any:
        return builder.bitcast(builder.gep(base, [I64(self.fields[name][1])]), stored_as.as_pointer())


def record(python_class: type[T]) -> type[T]:
    """Let kernels read and write the annotated fields of this class through a pointer."""
    kind = NUMBA_TYPES[python_class] = _RecordType(python_class)
    define(python_class, signature(kind, types.int64), lambda _, b, args: b.inttoptr(args[0], _BYTES))
    return python_class


def size_of(record_class: type) -> int:
    """A record's size in bytes, a whole number of cache lines."""
    return numba_type(record_class).size


register_model(_RecordType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_type))


@infer_getattr
class _RecordFields(AttributeTemplate):  # type: ignore[misc]
    key = _RecordType

    def generic_resolve(self, kind: _RecordType, name: str) -> Any:
        return numba_type(kind.fields[name][0]) if name in kind.fields else None


def _read_field(context: Any, b: Builder, kind: _RecordType, base: Any, name: str) -> Any:
    field_kind, _, inside = kind.fields[name]
    value_type = context.get_value_type(numba_type(field_kind))
    if inside:
        return b.bitcast(kind.field(b, base, name, I8), value_type)
    stored_as = F64 if field_kind is float else I64 if field_kind in (bool, Operand, Numbers) else value_type
    word = b.load(kind.field(b, base, name, stored_as))
    if kind.read_only:  # lets LLVM lift the load out of loops that store
        word.set_metadata("invariant.load", b.module.add_metadata([]))
    if field_kind in (Operand, Numbers):
        return b.bitcast(b.gep(base, [b.mul(word, I64(8))]), value_type)
    return b.fptrunc(word, F32) if field_kind is float else b.trunc(word, I1) if field_kind is bool else word


def _write_field(context: Any, b: Builder, call: Any, args: Any, name: str) -> None:
    kind, given_type = call.args
    field_kind = kind.fields[name][0]
    value = context.cast(b, args[1], given_type, numba_type(field_kind))
    stored = b.fpext(value, F64) if field_kind is float else b.zext(value, I64) if field_kind is bool else value
    b.store(stored, kind.field(b, args[0], name, stored.type))


lower_getattr_generic(_RecordType)(_read_field)
lower_setattr_generic(_RecordType)(_write_field)
record(Operand)
record(Queue)
NUMBA_TYPES[Numbers] = NUMBA_TYPES[Longs]
_FIRST_BATCH_STRIDE = len(Operand.__annotations__)


@primitive
def batch_strides(b: Builder, operand: Operand) -> Longs:
    return b.gep(b.bitcast(operand, I64.as_pointer()), [I64(_FIRST_BATCH_STRIDE)])


@primitive
def malloc(b: Builder, size: int) -> int:
    """The address of `size` new bytes, or 0."""
    return b.ptrtoint(intrinsic(b, "malloc", _BYTES, size), I64)


@primitive
def free(b: Builder, address: int) -> None:
    intrinsic(b, "free", ir.VoidType(), b.inttoptr(address, _BYTES))


@primitive
def address_of(b: Builder, pointer: Floats) -> int:
    return b.ptrtoint(pointer, I64)


def records_in_numbers(python_class: type[T]) -> Callable[[Numbers, int], T]:
    """For a NamedTuple of integers: a primitive that finds one of several that were laid end to end in a job."""
    record(python_class)

    def at(b: Builder, numbers: Numbers, index: int) -> python_class:  # type: ignore[valid-type]
        return b.bitcast(b.gep(numbers, [b.mul(index, I64(len(python_class.__annotations__)))]), _BYTES)

    return primitive(at)


def emit_prefetch(b: Builder, address: Any) -> None:
    """Start moving a line to the second-level cache, which can wait for more at once. Any address is safe."""
    intrinsic(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(address, _BYTES), I32(0), I32(2), I32(1))


@primitive
def prefetch(b: Builder, address: int) -> None:
    emit_prefetch(b, address)


@primitive
def call_with_three(b: Builder, function: int, first: int, second: int, third: int) -> int:
    """Call a C function of up to three words. The result means nothing if the function returns nothing."""
    return b.call(b.inttoptr(function, ir.FunctionType(I64, [I64] * 3).as_pointer()), [first, second, third])


@inline
def call(function: int, argument: int) -> int:
    return call_with_three(function, argument, 0, 0)


@primitive
def add_atomically(b: Builder, counter: Longs, amount: int) -> int:
    """Return the old count. What other threads wrote before they added is then visible."""
    return b.atomic_rmw("add", counter, amount, "acq_rel")


@inline
def count_arrival(counter: Longs) -> int:
    return add_atomically(counter, 1)


@primitive
def _item_counter(b: Builder, queue: Queue) -> Longs:
    return numba_type(Queue).field(b, queue, "next_item", I64)


@inline
def take_item(queue: Queue) -> int:
    """The next work item, or -1 when none is left."""
    item = count_arrival(_item_counter(queue))
    return item if item < queue.end_item else -1
