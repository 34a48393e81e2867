"""LLVM's types and constants, as the text that names them. `builder.py` writes the instructions.

The names are those of `llvmlite.ir`, whose objects take five times as long to make and print.
"""

import ctypes
import functools
import struct
from dataclasses import dataclass
from typing import Any

Undefined = object()


@dataclass(frozen=True, eq=False)
class Type:
    """Each exists once, so `==` compares identities. Calling one makes a constant, with None for zeros."""

    text: str
    width: int = 0  # of a scalar, in bits
    element: Any = None  # of a vector, or what a pointer points to
    count: int = 0  # of a vector's lanes
    members: tuple["Type", ...] = ()  # of a structure

    def __str__(self) -> str:
        return self.text

    def as_pointer(self) -> "Type":
        return _pointer_to(self)

    def __call__(self, constant: Any) -> Any:
        return Constant(self, self._spelled(constant), constant)

    def _spelled(self, constant: Any) -> str:
        if constant is None or constant is Undefined:
            return "zeroinitializer" if constant is None else "undef"
        if self.count:
            if constant.count(constant[0]) == self.count and constant[0] != 0:  # zeros may differ in their signs
                return f"splat ({self.element(constant[0])})"
            return f"<{', '.join(str(self.element(lane)) for lane in constant)}>"
        if self.text.startswith("i"):
            return str(int(constant))
        rounded = ctypes.c_float(constant).value if self.width == 32 else constant
        return f"0x{struct.pack('>d', rounded).hex()}"


class Value:
    __slots__ = "name", "type"

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"


class Constant(Value):
    __slots__ = ("constant",)

    def __init__(self, kind: Type, name: str, constant: Any) -> None:
        self.type, self.name, self.constant = kind, name, constant


@functools.cache
def _pointer_to(element: Type) -> Type:
    return Type("ptr", element=element)


@functools.cache
def VectorType(element: Type, count: int) -> Type:
    return Type(f"<{count} x {element}>", element=element, count=count)


@functools.cache
def StructType(*members: Type) -> Type:
    return Type(f"{{{', '.join(map(str, members))}}}", members=members)


VOID = Type("void")
I1, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
BF16, F16, F32, F64 = Type("bfloat", 16), Type("half", 16), Type("float", 32), Type("double", 64)
