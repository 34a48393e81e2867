"""The one table of the kernels' types, and of what can be done with them.

A *kind* is a type as an annotation names it: a class, `tuple[...]` or None. Everything that a kernel can call, and
every operator, is a *key* with one or more overloads. Each overload emits its own IR.
"""

import operator
import typing
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.builder import Builder
from heedful._cpu.compiler.ir import F32, F64, I1, I8, I64

Kind: TypeAlias = Any


class CompileError(Exception):
    """A kernel steps outside the language. The translator adds where."""


class Double:
    """The kind of a literal such as 0.5, and of arithmetic that has one, as in C. It is stored or passed as `float`."""


class Value(NamedTuple):
    kind: Kind
    llvm: Any  # for a tuple, a Python tuple of these, so that no aggregate reaches the IR


class Overload(NamedTuple):
    result: Kind
    parameters: tuple[Kind, ...]
    emit: Callable[..., Any]  # (builder, *the arguments' LLVM values)


class Fields(Protocol):
    """How the attributes of a record are read and written."""

    kinds: dict[str, Kind]

    def read(self, b: Builder, base: Any, name: str) -> Any: ...

    def write(self, b: Builder, base: Any, name: str, value: Any) -> None: ...


LLVM_TYPES: dict[Kind, ir.Type] = {bool: I1, int: I64, float: F32, Double: F64, None: ir.VOID}
RECORDS: dict[Kind, Fields] = {}
OVERLOADS: dict[Any, list[Overload]] = defaultdict(list)
_ALIASES: dict[Kind, Kind] = {}

# The conversions that happen by themselves. A record also counts as any record that it derives from.
_CONVERSIONS: dict[tuple[Kind, Kind], Callable[..., Any]] = {
    (bool, int): Builder.zext,
    (bool, float): Builder.uitofp,
    (bool, Double): Builder.uitofp,
    (int, float): Builder.sitofp,
    (int, Double): Builder.sitofp,
    (float, Double): Builder.fpext,
    (Double, float): Builder.fptrunc,
}
NUMBERS = bool, int, float, Double


def define(key: Any, result: Kind, parameters: Sequence[Kind], emit: Callable[..., Any]) -> None:
    """Let kernels call `key`, or use the operator that it stands for, such as `operator.add`."""
    OVERLOADS[key].append(Overload(result, tuple(parameters), emit))


def define_alias(python_class: type, same_as: type) -> None:
    LLVM_TYPES[python_class], _ALIASES[python_class] = LLVM_TYPES[same_as], same_as


def define_record(python_class: type, fields: Fields) -> None:
    LLVM_TYPES[python_class], RECORDS[python_class] = I8.as_pointer(), fields


def value_of(kind: Kind, llvm: Any) -> Value:
    return Value(_ALIASES.get(kind, kind), llvm)


def members_of(kind: Kind) -> tuple[Kind, ...] | None:
    """The kinds in a tuple or a NamedTuple. None for any other kind."""
    if kind in LLVM_TYPES:
        return None
    if hasattr(kind, "_fields"):
        return tuple(kind.__annotations__.values())
    if _is_tuple(kind):
        return typing.get_args(kind)
    raise CompileError(f"{name_of(kind)} is not a type that kernels have")


def _is_tuple(kind: Kind) -> bool:
    return getattr(kind, "__origin__", None) is tuple


def name_of(kind: Kind) -> str:
    if _is_tuple(kind):
        return f"tuple[{', '.join(map(name_of, typing.get_args(kind)))}]"
    return "float" if kind is Double else getattr(kind, "__name__", str(kind))


def leaves(kind: Kind, llvm: Any) -> list[Any]:
    """A value's LLVM values, side by side."""
    if (members := members_of(kind)) is None:
        return [llvm]
    return [leaf for member, part in zip(members, llvm, strict=True) for leaf in leaves(member, part)]


def assembled(kind: Kind, next_leaf: Callable[[ir.Type], Any]) -> Any:
    """The opposite of `leaves`."""
    if (members := members_of(kind)) is None:
        return next_leaf(LLVM_TYPES[kind])
    return tuple(assembled(member, next_leaf) for member in members)


def leaf_types(kind: Kind) -> list[ir.Type]:
    return leaves(kind, assembled(kind, lambda llvm_type: llvm_type))


def converts(given: Kind, wanted: Kind) -> bool:
    given, wanted = _ALIASES.get(given, given), _ALIASES.get(wanted, wanted)
    if given == wanted or (given, wanted) in _CONVERSIONS:
        return True
    if given in RECORDS:
        return wanted in RECORDS and issubclass(given, wanted)
    ours, theirs = members_of(given), members_of(wanted)
    if ours is None or theirs is None or hasattr(wanted, "_fields"):  # a NamedTuple is made only by its name
        return False
    return len(ours) == len(theirs) and all(map(converts, ours, theirs))


def converted(b: Builder, value: Value, wanted: Kind) -> Any:
    """Its LLVM value as that kind."""
    if value.kind is wanted:
        return value.llvm
    if not converts(value.kind, wanted):
        raise CompileError(f"expected {name_of(wanted)}, got {name_of(value.kind)}")
    if (value.kind, wanted) in _CONVERSIONS:
        if isinstance(value.llvm, ir.Constant) and value.kind is not float:  # whose number is not yet rounded
            return LLVM_TYPES[wanted]((int if wanted is int else float)(value.llvm.constant))
        return _CONVERSIONS[value.kind, wanted](b, value.llvm, LLVM_TYPES[wanted])
    if (members := members_of(wanted)) is None:
        return value.llvm
    return tuple(converted(b, part, member) for part, member in zip(parts_of(value), members, strict=True))


def parts_of(value: Value) -> list[Value]:
    if (members := members_of(value.kind)) is None:
        raise CompileError(f"expected a tuple, got {name_of(value.kind)}")
    return list(map(value_of, members, value.llvm))


def tuple_of(parts: Sequence[Value]) -> Value:
    return Value(tuple[*(part.kind for part in parts)], tuple(part.llvm for part in parts))  # type: ignore[misc]


def common_kind(first: Kind, second: Kind) -> Kind:
    """The one that can hold either."""
    if first in NUMBERS and second in NUMBERS:
        return Double if {first, second} == {int, float} else max(first, second, key=NUMBERS.index)
    if _is_tuple(first) and _is_tuple(second) and len(first.__args__) == len(second.__args__):
        return tuple[*map(common_kind, first.__args__, second.__args__)]  # type: ignore[misc]
    for narrow, wide in (first, second), (second, first):
        if converts(narrow, wide):
            return wide
    raise CompileError(f"it is {name_of(first)} on one path and {name_of(second)} on another")


def apply(b: Builder, key: Any, arguments: Sequence[Value]) -> Value:
    """Emit the first of the key's overloads that takes these arguments."""
    kinds, overloads = tuple(argument.kind for argument in arguments), OVERLOADS.get(key, ())
    for result, parameters, emit in sorted(overloads, key=lambda overload: overload.parameters != kinds):
        if len(parameters) == len(kinds) and all(map(converts, kinds, parameters)):
            return value_of(result, emit(b, *[converted(b, *pair) for pair in zip(arguments, parameters, strict=True)]))
    name, given = name_of(key), ", ".join(map(name_of, kinds))
    if getattr(operator, name, None) is key:
        raise CompileError(f"there is no such operation on ({given})")
    if not overloads:
        raise CompileError(f"{name} is neither a @helper, an @inline nor a @primitive")
    raise CompileError(f"{name} takes ({', '.join(map(name_of, overloads[0].parameters))}), got ({given})")
