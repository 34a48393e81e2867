"""Translating a kernel's expressions.

An expression gives a `Value`, or else a *constant*: the Python object itself, if that is known when compiling.
"""

import ast
import builtins
import operator
import types
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from heedful._cpu.compiler.builder import Builder
from heedful._cpu.compiler.numbers import constant, operate
from heedful._cpu.compiler.paths import Path, Variables, join
from heedful._cpu.compiler.syntax import Syntax
from heedful._cpu.compiler.types import (
    RECORDS,
    CompileError,
    Value,
    apply,
    converted,
    name_of,
    parts_of,
    tuple_of,
    value_of,
)

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.GtE: operator.ge,
    ast.Gt: operator.gt,
}
_RESULT = ".result"  # a variable that no kernel can name


def as_value(found: Any) -> Value:
    if isinstance(found, Value):
        return found
    if isinstance(found, tuple):
        plain = tuple_of(list(map(as_value, found)))
        return plain._replace(kind=type(found)) if hasattr(found, "_fields") else plain
    if isinstance(found, float) or (isinstance(found, int) and -(2**63) <= found < 2**63):
        return constant(found)
    raise CompileError(f"{found!r} is not a value that a kernel can hold")


class Expressions:
    """For a node of class X, the method `_X` emits the code. Any node without a method is outside the language."""

    def __init__(self, b: Builder, syntax: Syntax, variables: Variables) -> None:
        self.b, self.syntax, self.variables = b, syntax, variables
        self.culprit: Any = None  # the innermost node at which an error arose

    def visit(self, node: ast.AST) -> Any:
        try:
            if (method := getattr(self, f"_{type(node).__name__}", None)) is None:
                raise CompileError(f"{type(node).__name__} is not in the kernels' language")
            return method(node)
        except CompileError:
            self.culprit = self.culprit or node
            raise

    def value(self, node: ast.expr) -> Value:
        return as_value(self.visit(node))

    def here(self) -> Path:
        return Path(self.b.block, self.variables)

    def enter(self, paths: Sequence[Path]) -> bool:
        """Go on where these meet, if there are any."""
        if paths:
            self.variables = join(self.b, paths)
        return bool(paths)

    def fork(self, condition: Any) -> tuple[list[Path], list[Path]]:
        """The paths on which it is true, and those on which it is false. A constant leaves one list empty."""
        if not isinstance(condition, Value):
            return ([self.here()], []) if condition else ([], [self.here()])
        truth, yes, no = self._truth(condition), self.b.append_basic_block(), self.b.append_basic_block()
        self.b.cbranch(truth, yes, no)
        return [Path(yes, self.variables)], [Path(no, self.variables)]

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in _OPERATORS:
            raise CompileError(f"{type(op).__name__} is not in the kernels' language")
        if all(isinstance(operand, (int, float)) for operand in operands):
            try:
                return _OPERATORS[type(op)](*operands)
            except (ArithmeticError, TypeError, ValueError) as error:
                raise CompileError(str(error)) from None
        return operate(self.b, _OPERATORS[type(op)], list(map(as_value, operands)))

    def attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Value):
            if hasattr(owner, name) and isinstance(owner, (ModuleType, tuple, type)):
                return getattr(owner, name)
            raise CompileError(f"{name_of(owner)} has no constant `{name}`")
        if owner.kind in RECORDS and name in (fields := RECORDS[owner.kind]).kinds:
            return value_of(fields.kinds[name], fields.read(self.b, owner.llvm, name))
        if name in getattr(owner.kind, "_fields", ()) and owner.kind not in RECORDS:
            return parts_of(owner)[owner.kind._fields.index(name)]
        raise CompileError(f"{name_of(owner.kind)} has no field `{name}`")

    def item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Value) and not isinstance(owner.llvm, tuple):
            return apply(self.b, operator.getitem, [owner, as_value(index)])
        parts = parts_of(owner) if isinstance(owner, Value) else owner
        if not (isinstance(parts, (list, tuple)) and isinstance(index, int) and -len(parts) <= index < len(parts)):
            raise CompileError("only a pointer can be indexed, or a tuple by a constant within its length")
        return parts[index]

    def _truth(self, value: Value) -> Any:
        return apply(self.b, operator.truth, [value]).llvm

    def _with_result(self, paths: Sequence[Path], result: Any) -> list[Path]:
        return [Path(block, variables | {_RESULT: as_value(result)}) for block, variables in paths]

    def _result_of(self, paths: Sequence[Path]) -> Value:
        self.enter(paths)
        if isinstance(result := self.variables.pop(_RESULT), str):
            raise CompileError(result)
        return result

    def _short_circuit(self, operands: Sequence[Callable[[], Any]], stops_at: bool) -> Any:
        """The first operand whose truth is `stops_at`, or else the last. Those after it are not evaluated."""
        stopped: list[Path] = []
        for index, evaluate in enumerate(operands, 1):
            result = evaluate()
            if index == len(operands) or (not isinstance(result, Value) and bool(result) == stops_at):
                break
            true, false = self.fork(result)
            is_bool = isinstance(result, Value) and result.kind is bool
            stopped += self._with_result(true if stops_at else false, stops_at if is_bool else result)
            self.enter(false if stops_at else true)
        return self._result_of(stopped + self._with_result([self.here()], result)) if stopped else result

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        if node.id not in self.syntax.locals:
            for scope in *self.syntax.scopes, vars(builtins):
                if node.id in scope:
                    return scope[node.id]
            raise CompileError("it is not defined")
        if isinstance(found := self.variables.get(node.id, "it is not assigned on every path to here"), str):
            raise CompileError(found)
        return found

    def _Tuple(self, node: ast.Tuple) -> Value:
        return tuple_of(list(map(self.value, node.elts)))

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.visit(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.visit(node.value), self.visit(node.slice))

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node.op, self.visit(node.left), self.visit(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        if not isinstance(node.op, ast.Not):
            return self.operate(node.op, operand)
        return Value(bool, self.b.not_(self._truth(operand))) if isinstance(operand, Value) else not operand

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        operands = [lambda operand=operand: self.visit(operand) for operand in node.values]
        return self._short_circuit(operands, stops_at=isinstance(node.op, ast.Or))

    def _Compare(self, node: ast.Compare) -> Any:
        sides = [self.visit(node.left)]

        def compare_next() -> Any:
            sides.append(self.visit(node.comparators[len(sides) - 1]))
            return self.operate(node.ops[len(sides) - 2], *sides[-2:])

        return self._short_circuit([compare_next] * len(node.ops), stops_at=False)

    def _IfExp(self, node: ast.IfExp) -> Any:
        if not isinstance(condition := self.visit(node.test), Value):
            return self.visit(node.body if condition else node.orelse)
        ends = []
        for paths, choice in zip(self.fork(condition), (node.body, node.orelse), strict=True):
            self.enter(paths)
            result = self.visit(choice)
            ends += self._with_result([self.here()], result)
        return self._result_of(ends)

    def _Call(self, node: ast.Call) -> Value:
        callee = self.visit(node.func)
        if node.keywords or isinstance(callee, Value):
            raise CompileError("a call must name its function, and pass its arguments by position")
        arguments = list(map(self.value, node.args))
        if not hasattr(callee, "_fields") or callee in RECORDS:
            return apply(self.b, callee, arguments)
        fields = types.GenericAlias(tuple, tuple(callee.__annotations__.values()))
        return Value(callee, converted(self.b, tuple_of(arguments), fields))
