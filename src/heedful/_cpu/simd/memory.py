"""Pointers, and the C library."""

import operator
import typing
from typing import TYPE_CHECKING, Any, Self, TypeVar

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import (
    F32,
    I8,
    I32,
    I64,
    Builder,
    inline,
    intrinsic,
    machine_type,
    primitive,
)
from heedful._cpu.compiler.types import define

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
        pointer: Any = machine_type(element.as_pointer())(python_class)
        narrow = element in (I8, I32)

        def read(b: Builder, start: Any, index: Any) -> Any:
            loaded = b.load(b.gep(start, [index]), align=1)
            return b.sext(loaded, I64) if narrow else loaded

        def write(b: Builder, start: Any, index: Any, value: Any) -> None:
            b.store(b.trunc(value, element) if narrow else value, b.gep(start, [index]), align=1)

        define(pointer, pointer, [int], lambda b, address: b.inttoptr(address, element.as_pointer()))
        define(operator.add, pointer, [pointer, int], lambda b, start, count: b.gep(start, [count]))
        define(operator.getitem, python_type, [pointer, int], read)
        define(operator.setitem, None, [pointer, int, python_type], write)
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


@primitive
def malloc(b: Builder, size: int) -> int:
    """The address of `size` new bytes, or 0."""
    return b.ptrtoint(intrinsic(b, "malloc", _BYTES, size), I64)


@primitive
def free(b: Builder, address: int) -> None:
    intrinsic(b, "free", ir.VOID, b.inttoptr(address, _BYTES))


@primitive
def address_of(b: Builder, pointer: Floats) -> int:
    return b.ptrtoint(pointer, I64)


def emit_prefetch(b: Builder, address: Any) -> None:
    """Start moving a line to the second-level cache, which can wait for more at once. Any address is safe."""
    intrinsic(b, "llvm.prefetch.p0", ir.VOID, b.inttoptr(address, _BYTES), I32(0), I32(2), I32(1))


@primitive
def prefetch(b: Builder, address: int) -> None:
    emit_prefetch(b, address)


@primitive
def call_with_three(b: Builder, function: int, first: int, second: int, third: int) -> int:
    """Call a C function of up to three words. The result means nothing if the function returns nothing."""
    return b.call_pointer(b.inttoptr(function, _BYTES).name, I64, [first, second, third])


@inline
def call(function: int, argument: int) -> int:
    return call_with_three(function, argument, 0, 0)
