"""Writing a function's instructions, as lines of LLVM IR. A new kind of instruction takes one method here."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from heedful._cpu.compiler.ir import I1, VOID, Type, Value, VectorType

_PREDICATES = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">=": "ge", ">": "gt"}


class Block:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[Any] = [f"{name}:"]


class _Choices(list[str]):
    """A phi's line, which grows after it is written: its start, then each value with the block that it comes from."""

    def __str__(self) -> str:
        return self[0] + ", ".join(self[1:])


class Phi(Value):
    __slots__ = ("line",)

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name, self.line = kind, name, _Choices([f"{name} = phi {kind.text} "])

    def add_incoming(self, value: Value, block: Block) -> None:
        self.line.append(f"[{value.name}, %{block.name}]")


class Function:
    def __init__(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.name, self.result = name, result
        self.args = [Value(kind, f"%a{index}") for index, kind in enumerate(parameters)]
        self.signature = f'{result} @"{name}"({", ".join(map(str, self.args))}) nounwind'


def _binary(name: str) -> Callable[..., Any]:
    return lambda b, x, y: b.emit(x.type, f"{name} {x}, {y.name}")


def _cast(name: str) -> Callable[..., Any]:
    return lambda b, x, kind: x if x.type is kind else b.emit(kind, f"{name} {x} to {kind.text}")


class Builder:
    """It writes one function. `module` is the `Library` that holds the others."""

    def __init__(self, module: Any, function: Function) -> None:
        self.module, self.function, self._numbers = module, function, itertools.count()
        self.blocks: list[Block] = []
        self.callees: dict[Function, None] = {}
        self.block = self.append_basic_block()

    def text(self) -> str:
        return "\n".join([str(line) for block in self.blocks for line in block.lines])

    def emit(self, kind: Type, instruction: str) -> Any:
        if kind is VOID:
            self.block.lines.append(instruction)
            return None
        name = f"%v{next(self._numbers)}"
        self.block.lines.append(f"{name} = {instruction}")
        return Value(kind, name)

    # Arithmetic

    add, sub, mul, sdiv, udiv, srem, urem = map(_binary, ("add", "sub", "mul", "sdiv", "udiv", "srem", "urem"))
    add_in_range, sub_in_range = map(_binary, ("add nsw", "sub nsw"))  # which lets LLVM count a loop's rounds
    and_, or_, xor, shl, lshr, ashr = map(_binary, ("and", "or", "xor", "shl", "lshr", "ashr"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    trunc, zext, sext, fptrunc, fpext = map(_cast, ("trunc", "zext", "sext", "fptrunc", "fpext"))
    fptosi, sitofp, uitofp, ptrtoint, inttoptr = map(_cast, ("fptosi", "sitofp", "uitofp", "ptrtoint", "inttoptr"))

    def bitcast(self, x: Any, kind: Type) -> Any:
        return Value(kind, x.name) if x.type.text == kind.text else self.emit(kind, f"bitcast {x} to {kind.text}")

    def neg(self, x: Any) -> Any:
        return self.sub(x.type(None), x)

    def not_(self, x: Any) -> Any:
        return self.xor(x, x.type([-1] * x.type.count or -1))

    def fneg(self, x: Any) -> Any:
        return self.emit(x.type, f"fneg {x}")

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def _compare(self, instruction: str, x: Any, y: Any) -> Any:
        return self.emit(VectorType(I1, x.type.count) if x.type.count else I1, f"{instruction} {x}, {y.name}")

    def icmp_signed(self, sign: str, x: Any, y: Any) -> Any:
        return self._compare(f"icmp {'' if sign in ('==', '!=') else 's'}{_PREDICATES[sign]}", x, y)

    def icmp_unsigned(self, sign: str, x: Any, y: Any) -> Any:
        return self._compare(f"icmp {'' if sign in ('==', '!=') else 'u'}{_PREDICATES[sign]}", x, y)

    def fcmp_ordered(self, sign: str, x: Any, y: Any) -> Any:
        """False if either is NaN."""
        return self._compare(f"fcmp o{_PREDICATES[sign]}", x, y)

    def fcmp_unordered(self, sign: str, x: Any, y: Any) -> Any:
        """True if either is NaN. With "uno" for a sign, only then."""
        return self._compare("fcmp uno" if sign == "uno" else f"fcmp u{_PREDICATES[sign]}", x, y)

    def opaque(self, x: Any, register: str) -> Any:
        """The same value, in a register of this class, with its origin hidden from LLVM."""
        return self.emit(x.type, f'call {x.type.text} asm "", "={register},0"({x})')

    # Vectors and structures

    def extract_element(self, vector: Any, lane: Any) -> Any:
        return self.emit(vector.type.element, f"extractelement {vector}, {lane}")

    def insert_element(self, vector: Any, x: Any, lane: Any) -> Any:
        return self.emit(vector.type, f"insertelement {vector}, {x}, {lane}")

    def shuffle_vector(self, x: Any, y: Any, lanes: Any) -> Any:
        return self.emit(VectorType(x.type.element, lanes.type.count), f"shufflevector {x}, {y}, {lanes}")

    def extract_value(self, structure: Any, index: int) -> Any:
        return self.emit(structure.type.members[index], f"extractvalue {structure}, {index}")

    def insert_value(self, structure: Any, x: Any, index: int) -> Any:
        return self.emit(structure.type, f"insertvalue {structure}, {x}, {index}")

    # Memory

    def alloca(self, kind: Type, count: int = 1) -> Any:
        """On the stack, once for the whole function."""
        name = f"%v{next(self._numbers)}"
        self.blocks[0].lines.insert(1, f"{name} = alloca {kind}, i32 {count}")
        return Value(kind.as_pointer(), name)

    def gep(self, pointer: Any, indices: Sequence[Any]) -> Any:
        (index,) = indices
        return self.emit(pointer.type, f"getelementptr {pointer.type.element.text}, {pointer}, {index}")

    def load(self, pointer: Any, align: int = 0, is_invariant: bool = False) -> Any:
        facts = (f", align {align}" if align else "") + (", !invariant.load !{}" if is_invariant else "")
        return self.emit(pointer.type.element, f"load {pointer.type.element.text}, {pointer}{facts}")

    def store(self, x: Any, pointer: Any, align: int = 0) -> None:
        self.emit(VOID, f"store {x}, {pointer}" + (f", align {align}" if align else ""))

    def load_atomic(self, pointer: Any, ordering: str, align: int) -> Any:
        return self.emit(
            pointer.type.element, f"load atomic {pointer.type.element}, {pointer} {ordering}, align {align}"
        )

    def atomic_rmw(self, operation: str, pointer: Any, x: Any, ordering: str) -> Any:
        return self.emit(x.type, f"atomicrmw {operation} {pointer}, {x} {ordering}")

    # Control

    def append_basic_block(self) -> Block:
        self.blocks.append(Block(f"b{len(self.blocks)}"))
        return self.blocks[-1]

    def position_at_end(self, block: Block) -> None:
        self.block = block

    def branch(self, block: Block) -> None:
        self.emit(VOID, f"br label %{block.name}")

    def cbranch(self, condition: Any, if_true: Block, if_false: Block) -> None:
        self.emit(VOID, f"br {condition}, label %{if_true.name}, label %{if_false.name}")

    def switch(self, x: Any, default: Block, cases: dict[int, Block]) -> None:
        listed = " ".join(f"{x.type(case)}, label %{block.name}" for case, block in cases.items())
        self.emit(VOID, f"switch {x}, label %{default.name} [{listed}]")

    def phi(self, kind: Type) -> Phi:
        phi = Phi(kind, f"%v{next(self._numbers)}")
        self.block.lines.append(phi.line)
        return phi

    def call(self, function: Function, arguments: Sequence[Any]) -> Any:
        self.callees[function] = None
        return self.call_pointer(f'@"{function.name}"', function.result, arguments)

    def call_pointer(self, name: str, result: Type, arguments: Sequence[Any]) -> Any:
        return self.emit(result, f"call {result.text} {name}({', '.join(map(str, arguments))})")

    def ret(self, x: Any = None) -> None:
        self.emit(VOID, f"ret {x or VOID}")
