"""Translating a kernel's statements."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.builder import Builder
from heedful._cpu.compiler.expressions import Expressions, as_value
from heedful._cpu.compiler.ir import I64
from heedful._cpu.compiler.paths import Loop, Variables
from heedful._cpu.compiler.syntax import Syntax
from heedful._cpu.compiler.types import (
    RECORDS,
    CompileError,
    Kind,
    Value,
    apply,
    converted,
    leaves,
    name_of,
    parts_of,
)


def _assigned_in(node: ast.AST) -> list[str]:
    """The variables that it assigns. Only statements can, so no expression needs searching."""
    if isinstance(node, ast.Name):
        return [node.id]
    inside = [child for field in ("targets", "elts", "body", "orelse") for child in getattr(node, field, ())]
    inside += [node.target] if hasattr(node, "target") else []
    return [name for child in inside for name in _assigned_in(child)]


class Statements(Expressions):
    """A statement's method returns true if control cannot go on to the next one."""

    def __init__(self, b: Builder, syntax: Syntax, variables: Variables, result: Kind) -> None:
        super().__init__(b, syntax, variables)
        self.result, self.loops = result, list[Loop]()

    def translate(self) -> None:
        """The whole function."""
        try:
            if self._reaches_end_of(self.syntax.tree.body):
                if self.result is not None:
                    raise CompileError(f"it can end without returning {name_of(self.result)}")
                self.b.ret()
        except CompileError as error:
            raise self.syntax.located(error, self.culprit or self.syntax.tree) from None

    def _reaches_end_of(self, statements: Sequence[ast.stmt]) -> bool:
        return not any(map(self.visit, statements))

    def _place(self, target: ast.expr) -> tuple[Callable[[], Any], Callable[[Value], Any]]:
        """How to read it, and how to write it. What leads to it is evaluated once."""
        if isinstance(target, ast.Name):
            return lambda: self.visit(target), lambda value: self.variables.update({target.id: value})
        if isinstance(target, ast.Attribute):
            owner = self.value(target.value)
            return lambda: self.attribute(owner, target.attr), lambda value: self._set_field(owner, target.attr, value)
        if isinstance(target, ast.Subscript):
            place = self.value(target.value), self.value(target.slice)
            return lambda: self.item(*place), lambda value: apply(self.b, operator.setitem, [*place, value])
        raise CompileError(f"{type(target).__name__} cannot be assigned to")

    def _set_field(self, owner: Value, name: str, value: Value) -> None:
        if owner.kind not in RECORDS or name not in (fields := RECORDS[owner.kind]).kinds:
            raise CompileError(f"{name_of(owner.kind)} has no field `{name}` that can be written")
        fields.write(self.b, owner.llvm, name, converted(self.b, value, fields.kinds[name]))

    def _assign(self, target: ast.expr, value: Value) -> None:
        if not isinstance(target, ast.Tuple):
            self._place(target)[1](value)
            return
        if len(parts := parts_of(value)) != len(target.elts):
            raise CompileError(f"{len(parts)} values cannot be unpacked into {len(target.elts)}")
        for member, part in zip(target.elts, parts, strict=True):
            self._assign(member, part)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        read, write = self._place(node.target)
        write(self.operate(node.op, read(), self.visit(node.value)))

    def _Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Return(self, node: ast.Return) -> bool:
        found = self.visit(node.value) if node.value else None
        result = converted(self.b, Value(None, None) if found is None else as_value(found), self.result)
        if isinstance(result, tuple):
            whole = self.b.function.result(ir.Undefined)
            for index, leaf in enumerate(leaves(self.result, result)):
                whole = self.b.insert_value(whole, leaf, index)
            result = whole
        self.b.ret(result)
        return True

    def _If(self, node: ast.If) -> bool:
        ends = []
        for paths, body in zip(self.fork(self.visit(node.test)), (node.body, node.orelse), strict=True):
            if self.enter(paths) and self._reaches_end_of(body):
                ends.append(self.here())
        return not self.enter(ends)

    def _Break(self, node: ast.Break) -> bool:
        self.loops[-1].exits.append(self.here())
        return True

    def _Continue(self, node: ast.Continue) -> bool:
        self.loops[-1].repeats.append(self.here())
        return True

    def _loop(
        self, node: ast.For | ast.While, carried: list[str], test: Callable[[], Any], advance: Callable[[], None]
    ) -> bool:
        if node.orelse:
            raise CompileError("a loop's `else` is not in the kernels' language")
        loop = Loop(self.b, self.variables, dict.fromkeys(carried))
        self.loops.append(loop)
        self.variables = loop.variables
        inside, loop.exits = self.fork(test())
        if self.enter(inside):
            advance()
            if self._reaches_end_of(node.body):
                loop.repeats.append(self.here())
        if self.enter(loop.repeats):
            loop.repeat(self.b, self.variables)
        return not self.enter(self.loops.pop().exits)

    def _While(self, node: ast.While) -> bool:
        return self._loop(node, _assigned_in(node), lambda: self.visit(node.test), lambda: None)

    def _range(self, node: ast.expr) -> list[Any]:
        """Its start, stop and step."""
        is_call = isinstance(node, ast.Call) and 1 <= len(node.args) <= 3 and not node.keywords
        if not (is_call and isinstance(node, ast.Call) and self.visit(node.func) is range):
            raise CompileError("a `for` loop must be over a `range`")
        given = [converted(self.b, self.value(argument), int) for argument in node.args]
        return [I64(0), *given, I64(1)] if len(given) == 1 else [*given, I64(1)][:3]

    def _For(self, node: ast.For) -> bool:
        b, (start, stop, step) = self.b, self._range(node.iter)
        index = f".index{len(self.loops)}"
        if isinstance(step, ir.Constant) and step.constant:
            counters, sign, limit = {index: (start, step)}, "<" if step.constant > 0 else ">", stop
        else:  # Count down the distance that is left, which is the same test in both directions. A step of 0 has none.
            direction = b.sub(*(b.zext(b.icmp_signed(sign, step, I64(0)), I64) for sign in "><"))
            distance = b.mul(b.sub(stop, start), direction), b.neg(b.mul(step, direction))
            counters, sign, limit = {f"{index}.distance": distance, index: (start, step)}, ">", I64(0)
        self.variables.update({name: Value(int, first) for name, (first, _) in counters.items()})

        def test() -> Value:
            return Value(bool, b.icmp_signed(sign, self._counter(next(iter(counters))), limit))

        def advance() -> None:
            self._assign(node.target, Value(int, self._counter(index)))
            for name, (_, change) in counters.items():
                self.variables[name] = Value(int, b.add_in_range(self._counter(name), change))

        never_ends = self._loop(node, [*counters, *_assigned_in(node)], test, advance)
        self.variables = {name: value for name, value in self.variables.items() if name not in counters}
        return never_ends

    def _counter(self, name: str) -> Any:
        return as_value(self.variables[name]).llvm
