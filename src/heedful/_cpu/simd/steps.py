"""The operations of score and mask functions, on vectors. Each is made for the types that it meets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from heedful._core.functions.language import SMALL_NUMBER, Node
from heedful._cpu.compiler.language import F32, I32, I64, Builder, inline, intrinsic
from heedful._cpu.compiler.private import define, llvm_type_of
from heedful._cpu.simd import precise
from heedful._cpu.simd.functions import exp, tanh
from heedful._cpu.simd.integers import Wide, emit_quotient, emit_remainder, emit_shift, emit_truncation
from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.vectors import FLOATS, WORDS, Mask, Vec, Words, emit_splat, minimum, splat
from heedful._cpu.target import LANES

_MASK = llvm_type_of(Mask)
_ALL_32_BITS, _ALL_64_BITS = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
Range = tuple[int, int]


def _range_of(node: Node, given: Sequence[Range]) -> Range:
    op, sizes = node.op, [max(-low, high) for low, high in given]
    if op in ("query", "key"):
        return 0, 2**30
    if op == "literal":
        return int(node.detail), int(node.detail)
    if op in ("number", "sample", "head") and node.kind == "int32":
        return -SMALL_NUMBER, SMALL_NUMBER
    if op in ("add", "sub", "mul"):
        ends = [x + y if op == "add" else x - y if op == "sub" else x * y for x in given[0] for y in given[1]]
        return min(ends), max(ends)
    if op in ("convert", "min", "max", "where"):
        choices = given[-2:]
        return min(low for low, _ in choices), max(high for _, high in choices)
    if op in ("neg", "abs", "div", "rem", "shift_right"):
        size = min(sizes) if op == "rem" else sizes[0]
        return -size, size
    return _ALL_32_BITS if op in ("and", "or", "xor") and max(sizes) < 2**31 else _ALL_64_BITS


def vector_types(nodes: Sequence[Node]) -> list[type]:
    """64-bit integers take twice the registers and divide slowly, so those that must fit in 32 bits get 32."""
    ranges: list[Range] = []
    types: list[type] = []
    for node in nodes:
        if node.kind in ("bool", "float"):
            ranges.append((0, 1) if node.kind == "bool" else _ALL_64_BITS)
            types.append(Mask if node.kind == "bool" else Vec)
            continue
        low, high = _range_of(node, [ranges[operand] for operand in node.operands])
        fits = _ALL_32_BITS[0] <= low and high <= _ALL_32_BITS[1]
        ranges.append((low, high) if fits else _ALL_32_BITS if node.kind == "int32" else _ALL_64_BITS)
        types.append(Words if fits or node.kind == "int32" else Wide)
    return types


def _converted(b: Builder, x: Any, target: ir.VectorType) -> Any:
    if x.type == target:
        return x
    if target == _MASK:
        return (b.fcmp_unordered if x.type == FLOATS else b.icmp_signed)("!=", x, x.type(None))
    if target == FLOATS:
        return (b.uitofp if x.type == _MASK else b.sitofp)(x, FLOATS)
    if x.type == FLOATS:
        return emit_truncation(b, x, target)
    return (b.zext if x.type == _MASK else b.sext if x.type == WORDS else b.trunc)(x, target)


def _from_c_library(name: str) -> Callable[..., Any]:
    def emit(b: Builder, *operands: Any) -> Any:
        result = FLOATS(ir.Undefined)
        for lane in map(I32, range(LANES)):
            entry = intrinsic(b, f"{name}f", F32, *[b.extract_element(x, lane) for x in operands])
            result = b.insert_element(result, entry, lane)
        return result

    return emit


def _from_llvm(name: str) -> Callable[..., Any]:
    return lambda b, x: intrinsic(b, f"llvm.{name}.v{LANES}f32", FLOATS, x)


def _extreme(comparison: str) -> Callable[..., Any]:
    """NaN wins, as in the frameworks."""
    return lambda b, x, y: b.select(b.or_(b.fcmp_ordered(comparison, x, y), b.fcmp_unordered("uno", x, x)), x, y)


_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "neg": Builder.fneg,
    "add": Builder.fadd,
    "sub": Builder.fsub,
    "mul": Builder.fmul,
    "div": Builder.fdiv,
    "min": _extreme("<"),
    "max": _extreme(">"),
    "abs": _from_llvm("fabs"),
    "sqrt": _from_llvm("sqrt"),
    "floor": _from_llvm("floor"),
    "round": _from_llvm("rint"),
    "rem": _from_c_library("fmod"),
    **{name: _from_c_library(name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf")},
    **precise.EMITTERS,
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "neg": Builder.neg,
    "add": Builder.add,
    "sub": Builder.sub,
    "mul": Builder.mul,
    "div": emit_quotient,
    "rem": emit_remainder,
    "min": lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y),
    "max": lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y),
    "abs": lambda b, x: b.select(b.icmp_signed("<", x, x.type(None)), b.neg(x), x),
    "not": lambda b, x: b.xor(x, _MASK([1] * LANES)),
    "and": Builder.and_,
    "or": Builder.or_,
    "xor": Builder.xor,
    "shift_left": functools.partial(emit_shift, left=True),
    "shift_right": functools.partial(emit_shift, left=False),
}


def _emit(op: str, result: ir.VectorType, b: Builder, *operands: Any) -> Any:
    if op in ("convert", "detach"):
        return _converted(b, operands[0], result)
    if op == "where":
        return b.select(operands[0], *[_converted(b, x, result) for x in operands[1:]])
    if operands[0].type == FLOATS:
        return b.fcmp_ordered(_COMPARISONS[op], *operands) if op in _COMPARISONS else _OF_FLOATS[op](b, *operands)
    widest = max([result, *(x.type for x in operands)], key=lambda vector: vector.element.width)
    given = [_converted(b, x, widest) for x in operands]
    found = b.icmp_signed(_COMPARISONS[op], *given) if op in _COMPARISONS else _OF_INTEGERS[op](b, *given)
    return _converted(b, found, result)


@inline
def _exp_of_any_size(x: Vec) -> Vec:
    half = exp(minimum(splat(88.0), x * splat(0.5)))
    return half * half


@inline
def _sigmoid(x: Vec) -> Vec:
    return splat(1.0) / (splat(1.0) + _exp_of_any_size(splat(0.0) - x))


_HELPERS = {"exp": _exp_of_any_size, "sigmoid": _sigmoid, "tanh": tanh}


def _primitive(result: Any, parameters: Sequence[type], emit: Callable[..., Any]) -> Callable[..., Any]:
    def key(*arguments: Any) -> Any:
        raise TypeError("it runs only in a kernel")

    define(key, result, parameters, emit)
    return key


@functools.cache
def step(op: str, result: type, operands: tuple[type, ...]) -> Callable[..., Any]:
    return _HELPERS.get(op) or _primitive(result, operands, functools.partial(_emit, op, llvm_type_of(result)))


@functools.cache
def splat_integer(kind: type) -> Callable[..., Any]:
    return _primitive(kind, [int], lambda b, x: _converted(b, emit_splat(b, x), llvm_type_of(kind)))


@functools.cache
def row_steps(kind: type, length: int) -> tuple[Callable[..., Any], ...]:
    """For a row of values on the stack: making it, storing a vector at a place, and one place's value in every lane."""
    vector = llvm_type_of(kind)
    stored = WORDS if kind is Mask else vector

    def make(b: Builder) -> Any:
        with b.goto_entry_block():
            return b.alloca(I64, length + LANES)

    def entry(b: Builder, row: Any, place: Any) -> Any:
        return b.gep(b.bitcast(row, stored.element.as_pointer()), [place])

    def keep(b: Builder, row: Any, place: Any, value: Any) -> None:
        b.store(_converted(b, value, stored), b.bitcast(entry(b, row, place), stored.as_pointer()), align=1)

    def spread(b: Builder, row: Any, place: Any) -> Any:
        return _converted(b, emit_splat(b, b.load(entry(b, row, place))), vector)

    return (
        _primitive(Longs, [], make),
        _primitive(type(None), [Longs, int, kind], keep),
        _primitive(kind, [Longs, int], spread),
    )
