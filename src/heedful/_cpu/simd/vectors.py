"""Vectors of one register's width, and the operations on them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import F32, I1, I32, I64, Builder, intrinsic, machine_type, primitive
from heedful._cpu.compiler.types import define
from heedful._cpu.simd.memory import Floats, Ints
from heedful._cpu.target import LANES, TARGET

FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_SLOW_MASKED_STORES = LANES == 8 and "avx" in TARGET.features  # on AMD's processors, six times a blend and a store


@machine_type(ir.VectorType(I1, LANES))
class Mask:
    """One truth value per lane."""

    if TYPE_CHECKING:

        def __and__(self, other: "Mask") -> "Mask": ...


@machine_type(FLOATS)
class Vec:
    """LANES float32 values. A comparison with NaN is false."""

    if TYPE_CHECKING:

        def __add__(self, other: "Vec") -> "Vec": ...
        def __sub__(self, other: "Vec") -> "Vec": ...
        def __mul__(self, other: "Vec") -> "Vec": ...
        def __truediv__(self, other: "Vec") -> "Vec": ...
        def __lt__(self, other: "Vec") -> Mask: ...
        def __eq__(self, other: "Vec") -> Mask: ...  # type: ignore[override]


@machine_type(WORDS)
class Words:
    """LANES unsigned 32-bit integers that wrap around."""

    if TYPE_CHECKING:

        def __add__(self, other: "Words") -> "Words": ...
        def __sub__(self, other: "Words") -> "Words": ...
        def __mul__(self, other: "Words") -> "Words": ...
        def __xor__(self, other: "Words") -> "Words": ...
        def __and__(self, other: "Words") -> "Words": ...
        def __lshift__(self, bits: int) -> "Words": ...
        def __rshift__(self, bits: int) -> "Words": ...
        def __lt__(self, other: "Words") -> Mask: ...


def emit_splat(b: Builder, scalar: Any) -> Any:
    nothing = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return b.shuffle_vector(b.insert_element(nothing, scalar, I32(0)), nothing, WORDS(None))


def emit_fma(b: Builder, x: Any, y: Any, z: Any) -> Any:
    return intrinsic(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def emit_load(b: Builder, pointer: Any, index: Any, vector: ir.Type = FLOATS) -> Any:
    return b.load(b.bitcast(b.gep(pointer, [index]), vector.as_pointer()), align=1)


def emit_store(b: Builder, pointer: Any, index: Any, value: Any) -> None:
    b.store(value, b.bitcast(b.gep(pointer, [index]), value.type.as_pointer()), align=1)


def _operator(key: Any, result: type, left: type, right: type, emit: Callable[[Builder, Any, Any], Any]) -> None:
    define(key, result, [left, right], emit)


for _key, _emit in (operator.add, Builder.fadd), (operator.sub, Builder.fsub), (operator.mul, Builder.fmul):
    _operator(_key, Vec, Vec, Vec, _emit)
for _key, _emit in (operator.add, Builder.add), (operator.sub, Builder.sub), (operator.mul, Builder.mul):
    _operator(_key, Words, Words, Words, _emit)
_operator(operator.truediv, Vec, Vec, Vec, Builder.fdiv)
_operator(operator.lt, Mask, Vec, Vec, lambda b, x, y: b.fcmp_ordered("<", x, y))
_operator(operator.eq, Mask, Vec, Vec, lambda b, x, y: b.fcmp_ordered("==", x, y))
_operator(operator.and_, Mask, Mask, Mask, Builder.and_)
_operator(operator.xor, Words, Words, Words, Builder.xor)
_operator(operator.and_, Words, Words, Words, Builder.and_)
_operator(operator.lshift, Words, Words, int, lambda b, x, n: b.shl(x, emit_splat(b, b.trunc(n, I32))))
_operator(operator.rshift, Words, Words, int, lambda b, x, n: b.lshr(x, emit_splat(b, b.trunc(n, I32))))
_operator(operator.lt, Mask, Words, Words, lambda b, x, y: b.icmp_unsigned("<", x, y))


@primitive
def splat(b: Builder, scalar: float) -> Vec:
    return emit_splat(b, scalar)


@primitive
def splat_word(b: Builder, scalar: int) -> Words:
    return emit_splat(b, b.trunc(scalar, I32))


@primitive
def load(b: Builder, pointer: Floats, index: int) -> Vec:
    return emit_load(b, pointer, index)


@primitive
def store(b: Builder, pointer: Floats, index: int, value: Vec) -> None:
    if _SLOW_MASKED_STORES:  # hide the value's origin, or LLVM turns a stored `select` into one
        value = b.opaque(value, "x")
    emit_store(b, pointer, index, value)


@primitive
def load_words(b: Builder, pointer: Ints, index: int) -> Words:
    return emit_load(b, pointer, index, WORDS)


@primitive
def store_words(b: Builder, pointer: Ints, index: int, value: Words) -> None:
    emit_store(b, pointer, index, value)


@primitive
def lane_numbers(b: Builder) -> Words:
    return WORDS(list(range(LANES)))


def _emit_entry(b: Builder, table: Any, indices: Any, lane: int) -> Any:
    return b.gep(table, [b.sext(b.load(b.gep(indices, [I64(lane)])), I64)])


@primitive
def gather(b: Builder, table: Floats, indices: Ints) -> Vec:
    """table[indices[lane]]. Plain loads: many processors' own gather instruction is slower."""
    result = FLOATS(ir.Undefined)
    for lane in range(LANES):
        result = b.insert_element(result, b.load(_emit_entry(b, table, indices, lane)), I32(lane))
    return result


@primitive
def scatter_add(b: Builder, table: Floats, indices: Ints, values: Floats) -> None:
    """table[indices[lane]] += values[lane], in the order of the lanes."""
    for lane in range(LANES):
        entry = _emit_entry(b, table, indices, lane)
        b.store(b.fadd(b.load(entry), b.load(b.gep(values, [I64(lane)]))), entry)


@primitive
def fma(b: Builder, x: Vec, y: Vec, z: Vec) -> Vec:
    """x * y + z."""
    return emit_fma(b, x, y, z)


@primitive
def select(b: Builder, condition: Mask, if_true: Vec, if_false: Vec) -> Vec:
    return b.select(condition, if_true, if_false)


def _emit_maximum(b: Builder, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive
def maximum(b: Builder, x: Vec, y: Vec) -> Vec:
    """The larger value; `y` where either is NaN."""
    return _emit_maximum(b, x, y)


@primitive
def minimum(b: Builder, x: Vec, y: Vec) -> Vec:
    """The smaller value; `y` where either is NaN."""
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@primitive
def absolute(b: Builder, x: Vec) -> Vec:
    return intrinsic(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@primitive
def square_root(b: Builder, x: Vec) -> Vec:
    return intrinsic(b, f"llvm.sqrt.v{LANES}f32", FLOATS, x)


@primitive
def copy_sign(b: Builder, magnitude: Vec, sign: Vec) -> Vec:
    return intrinsic(b, f"llvm.copysign.v{LANES}f32", FLOATS, magnitude, sign)


@primitive
def bits_of(b: Builder, x: Vec) -> Words:
    return b.bitcast(x, WORDS)


@primitive
def from_bits(b: Builder, bits: Words) -> Vec:
    return b.bitcast(bits, FLOATS)


@primitive
def signed_to_floats(b: Builder, words: Words) -> Vec:
    return b.sitofp(words, FLOATS)


@primitive
def first_lane(b: Builder, x: Vec) -> float:
    return b.extract_element(x, I32(0))


def _swap_blocks(b: Builder, x: Any, y: Any, size: int) -> tuple[Any, Any]:
    """Exchange the odd blocks of `size` lanes in x with the even ones in y."""
    low = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
    return b.shuffle_vector(x, y, WORDS(low)), b.shuffle_vector(x, y, WORDS([lane + size for lane in low]))


_BLOCK_SIZES = [1 << level for level in range(LANES.bit_length() - 1)]


def _emit_fold(b: Builder, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for size in reversed(_BLOCK_SIZES):
        x = combine(x, b.shuffle_vector(x, x, WORDS([lane ^ size for lane in range(LANES)])))
    return b.extract_element(x, I32(0))


@primitive
def lane_sum(b: Builder, x: Vec) -> float:
    return _emit_fold(b, x, b.fadd)


@primitive
def lane_maximum(b: Builder, x: Vec) -> float:
    """Of lanes that hold no NaN."""
    return _emit_fold(b, x, functools.partial(_emit_maximum, b))


@primitive
def all_lanes(b: Builder, condition: Mask) -> bool:
    return intrinsic(b, f"llvm.vector.reduce.and.v{LANES}i1", I1, condition)


@primitive
def transpose_square(b: Builder, target: Floats, target_stride: int, source: Floats, source_stride: int) -> None:
    """Transpose LANES x LANES floats in registers."""
    rows = [emit_load(b, source, b.mul(source_stride, I64(row))) for row in range(LANES)]
    for size in _BLOCK_SIZES:
        for row in range(LANES):
            if not row & size:
                rows[row], rows[row + size] = _swap_blocks(b, rows[row], rows[row + size], size)
    for row, value in enumerate(rows):
        emit_store(b, target, b.mul(target_stride, I64(row)), value)


def _emit_four_folds(b: Builder, target: Any, vectors: Sequence[Any], combine: Callable[[Any, Any], Any]) -> None:
    pairs = [combine(*_swap_blocks(b, vectors[first], vectors[first + 1], 1)) for first in (0, 2)]
    folds = combine(*_swap_blocks(b, pairs[0], pairs[1], 2))
    for size in _BLOCK_SIZES[2:]:
        folds = combine(folds, b.shuffle_vector(folds, folds, WORDS([lane ^ size for lane in range(LANES)])))
    emit_store(b, target, I64(0), b.shuffle_vector(folds, folds, ir.VectorType(I32, 4)([0, 1, 2, 3])))


@primitive
def store_sums(b: Builder, target: Floats, w: Vec, x: Vec, y: Vec, z: Vec) -> None:
    """Write four floats, the sum over the lanes of each vector. The four share their shuffles."""
    _emit_four_folds(b, target, (w, x, y, z), b.fadd)


@primitive
def store_maxima(b: Builder, target: Floats, w: Vec, x: Vec, y: Vec, z: Vec) -> None:
    """Likewise, of lanes that hold no NaN."""
    _emit_four_folds(b, target, (w, x, y, z), functools.partial(_emit_maximum, b))


@primitive
def smaller(b: Builder, x: int, y: int) -> int:
    return b.select(b.icmp_signed("<", x, y), x, y)


@primitive
def larger(b: Builder, x: int, y: int) -> int:
    return b.select(b.icmp_signed(">", x, y), x, y)


@primitive
def whole_vectors(b: Builder, count: int) -> int:
    """`count` rounded up to a multiple of LANES."""
    return b.and_(b.add(count, I64(LANES - 1)), I64(-LANES))
