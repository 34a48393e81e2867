"""The kernels' functions as IR. Each is written once, when a unit first needs it.

A *unit* is what LLVM compiles in one go, into one object file. A kernel is one, with a private copy of each helper that
it reaches. Large functions that many kernels call lie in shared units instead, which are compiled once.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.builder import Builder, Function
from heedful._cpu.compiler.statements import Statements
from heedful._cpu.compiler.syntax import Syntax
from heedful._cpu.compiler.types import CompileError, Kind, assembled, leaf_types, leaves, members_of, value_of
from heedful._cpu.variant import Variant, compiling, current_variant

ANY_PRODUCT = Variant("shared")


class Shared(NamedTuple):
    """A shared unit."""

    name: str
    functions: Callable[["Library"], Iterable[Function]]  # all that it offers
    is_optimal: bool = False  # as it is written, so that only instructions and registers are left for LLVM to choose


class Unit(NamedTuple):
    name: str
    text: str
    is_optimal: bool


class _Definition(NamedTuple):
    write: Callable[[Builder], None]
    attribute: str  # LLVM's "noinline" or "alwaysinline"
    variant: Variant
    home: Shared | None


def signature_of(function: Callable[..., Any]) -> tuple[Kind, list[Kind]]:
    """The kinds of its result and of its parameters."""
    code, annotations = function.__code__, function.__annotations__
    names = "return", *code.co_varnames[: code.co_argcount]
    if missing := [name for name in names if name not in annotations]:
        raise CompileError(f"{code.co_filename}:{code.co_firstlineno}: {code.co_name} does not annotate `{missing[0]}`")
    return annotations["return"], [annotations[name] for name in names[1:]]


def _translate(syntax: Syntax, function: Callable[..., Any], b: Builder) -> None:
    (result, parameters), arguments = signature_of(function), iter(b.function.args)
    values = [value_of(kind, assembled(kind, lambda _: next(arguments))) for kind in parameters]
    Statements(b, syntax, dict(zip(function.__code__.co_varnames, values, strict=False)), result).translate()


class Library:
    """One thread uses it at a time."""

    def __init__(self) -> None:
        self._functions: dict[Any, Function] = {}
        self._uses_of_name: Counter[str] = Counter()
        self._definitions: dict[Function, _Definition] = {}
        self._written: dict[Function, tuple[str, list[Function]]] = {}

    def external(self, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> Function:
        """One of LLVM's intrinsics, or of the C library's functions."""
        return self._functions.get(name) or self._functions.setdefault(name, Function(name, result, parameters))

    def generated(
        self,
        name: str,
        result: ir.Type,
        parameters: Sequence[ir.Type],
        write: Callable[[Builder], None],
        home: Shared | None = None,
    ) -> Function:
        """The function of this name, whose body is made by `write`."""
        if name not in self._functions:
            function = Function(name, result, parameters)
            self._definitions[function] = _Definition(write, "noinline", current_variant(), home)
            self._functions[name] = function
        return self._functions[name]

    def entry(self, name: str, parameters: Sequence[ir.Type], write: Callable[[Builder], None]) -> Function:
        """A kernel's way in from C."""
        function = Function(name, ir.VOID, parameters)
        self._definitions[function] = _Definition(write, "noinline", current_variant(), None)
        return function

    def translated(self, function: Callable[..., Any], attribute: str, home: Shared | None = None) -> Function:
        """The one whose body is this Python function."""
        variant = ANY_PRODUCT if home else current_variant()
        if (function, variant) not in self._functions:
            syntax, (result, parameters) = Syntax(function), signature_of(function)
            try:
                results = leaf_types(result)
                returned = results[0] if members_of(result) is None else ir.StructType(*results)
                taken = [leaf for parameter in parameters for leaf in leaf_types(parameter)]
            except CompileError as error:
                raise syntax.located(error, syntax.tree) from None
            name = variant.symbol(f"{function.__module__.removeprefix('heedful.')}.{function.__qualname__}")
            earlier = self._uses_of_name[name]  # closures share a name
            self._uses_of_name[name] += 1
            declared = Function(f"{name}.{earlier}" if earlier else name, returned, taken)
            self._definitions[declared] = _Definition(
                lambda b: _translate(syntax, function, b), attribute, variant, home
            )
            self._functions[function, variant] = declared
        return self._functions[function, variant]

    def _body_and_callees(self, function: Function) -> tuple[str, list[Function]]:
        if function not in self._written:
            b, (write, attribute, variant, _) = Builder(self, function), self._definitions[function]
            with compiling(variant):
                write(b)
            self._written[function] = f"{function.signature} {attribute} {{\n{b.text()}\n}}", list(b.callees)
        return self._written[function]

    def _text(self, offered: Sequence[Function], needs: list[tuple[Shared, Variant]]) -> str:
        """These functions, and all that they reach outside other units. Those units are added to `needs`."""
        reached, texts = list(offered), []
        for function in reached:  # which grows
            definition = self._definitions.get(function)
            if definition is None or (definition.home and function not in offered):
                texts.append(f"declare {function.signature}")
                if definition and definition.home and (definition.home, definition.variant) not in needs:
                    needs.append((definition.home, definition.variant))
                continue
            body, callees = self._body_and_callees(function)
            texts.append(f"define {body}" if function in offered else f"define internal {body}")
            reached += [callee for callee in callees if callee not in reached]
        return "\n".join(texts)

    def units(self, entry: Function) -> Iterator[Unit]:
        """The unit of a kernel's entry, and then the shared ones that it needs."""
        needs: list[tuple[Shared, Variant]] = []
        yield Unit(entry.name, self._text([entry], needs), is_optimal=False)
        for shared, variant in needs:  # which grows
            with compiling(variant):
                offered = list(shared.functions(self))
            yield Unit(variant.symbol(shared.name), self._text(offered, needs), shared.is_optimal)


def call_translated(b: Builder, callee: Function, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A call of a translated function. Tuples are passed member by member, and returned as a structure."""
    result, parameters = signature_of(function)
    returned = b.call(callee, [leaf for pair in zip(parameters, arguments, strict=True) for leaf in leaves(*pair)])
    if members_of(result) is None:
        return returned
    members = (b.extract_value(returned, index) for index in range(len(returned.type.members)))
    return assembled(result, lambda _: next(members))
