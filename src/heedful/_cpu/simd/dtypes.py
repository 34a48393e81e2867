"""Reading and writing each storage type as float32: a vector at a time, or one element in a vector's first lane."""

from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import F32, I8, I16, I32, Builder, inline, intrinsic, primitive
from heedful._cpu.runtime.jobs import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32
from heedful._cpu.simd.memory import Ints, Longs
from heedful._cpu.simd.vectors import FLOATS, WORDS, Vec, emit_splat
from heedful._cpu.target import LANES, TARGET

HAS_MASKS = LANES == 16 and "avx512bw" in TARGET.features  # loads and stores of part of a vector, at no cost
_STORED_AS = {FLOAT32: F32, BFLOAT16: I16, FLOAT16: I16, BOOL: I8}
_SHORTS, _HALVES = ir.VectorType(I16, LANES), ir.VectorType(ir.F16, LANES)


def _words(value: int) -> Any:
    return WORDS([value] * LANES)


def _floats(value: float) -> Any:
    return FLOATS([value] * LANES)


def _from_float16_bits(b: Builder, bits: Any) -> Any:
    """For processors without the instruction: LLVM would call a library that the process may not have."""
    size = b.and_(bits, _words(0x7FFF))
    shifted = b.shl(size, _words(13))
    normal = b.add(shifted, _words((127 - 15) << 23))
    denormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), _floats(2.0**-24)), WORDS)
    result = b.select(b.icmp_signed("<", size, _words(0x400)), denormal, normal)
    result = b.select(b.icmp_signed("<", size, _words(0x7C00)), result, b.or_(shifted, _words(0x7F800000)))
    return b.bitcast(b.or_(result, b.shl(b.xor(bits, size), _words(16))), FLOATS)


def _drop_bits(b: Builder, bits: Any, count: int) -> Any:
    """Shift right, rounding to nearest even."""
    odd = b.and_(b.lshr(bits, _words(count)), _words(1))
    return b.lshr(b.add(b.add(bits, _words((1 << count - 1) - 1)), odd), _words(count))


def _to_float16_bits(b: Builder, x: Any) -> Any:
    bits = b.bitcast(x, WORDS)
    size = b.and_(bits, _words(0x7FFFFFFF))
    normal = b.sub(_drop_bits(b, size, 13), _words((127 - 15) << 10))
    # The last place of 0.5 is float16's smallest denormal, so adding 0.5 rounds to a whole number of those.
    denormal = b.sub(b.bitcast(b.fadd(b.bitcast(size, FLOATS), _floats(0.5)), WORDS), _words(0x3F000000))
    result = b.select(b.icmp_signed("<", size, _words((127 - 14) << 23)), denormal, normal)
    result = b.select(b.icmp_signed("<", result, _words(0x7C00)), result, _words(0x7C00))
    result = b.select(b.fcmp_unordered("uno", x, x), _words(0x7E00), result)
    return b.or_(result, b.lshr(b.xor(bits, size), _words(16)))


def _widen(b: Builder, dtype: int, stored: Any) -> Any:
    if dtype == BOOL:
        return b.select(b.icmp_unsigned("!=", stored, stored.type(None)), _floats(1.0), _floats(0.0))
    if dtype == BFLOAT16:
        return b.bitcast(b.shl(b.zext(stored, WORDS), _words(16)), FLOATS)
    if dtype == FLOAT16 and TARGET.converts_float16:
        return b.fpext(b.bitcast(stored, _HALVES), FLOATS)
    return _from_float16_bits(b, b.zext(stored, WORDS)) if dtype == FLOAT16 else stored


def emit_narrow(b: Builder, dtype: int, x: Any) -> Any:
    if dtype == BFLOAT16:
        rounded = _drop_bits(b, b.bitcast(x, WORDS), 16)
        return b.trunc(b.select(b.fcmp_unordered("uno", x, x), _words(0x7FC0), rounded), _SHORTS)
    if dtype == FLOAT16 and TARGET.converts_float16:
        return b.bitcast(b.fptrunc(x, _HALVES), _SHORTS)
    return b.trunc(_to_float16_bits(b, x), _SHORTS) if dtype == FLOAT16 else x


def emit_rounded(b: Builder, dtype: int, x: Any) -> Any:
    return _widen(b, dtype, emit_narrow(b, dtype, x))


def _each_dtype(b: Builder, dtype: Any, codes: tuple[int, ...]) -> Any:
    """Yield each code with the builder inside that code's branch."""
    done, branches = b.append_basic_block(), [b.append_basic_block() for _ in codes]
    b.switch(dtype, branches[0], dict(zip(codes, branches, strict=True)))
    for code, branch in zip(codes, branches, strict=True):
        b.position_at_end(branch)
        yield code
        b.branch(done)
    b.position_at_end(done)


def _first_lanes(b: Builder, count: Any) -> Any:
    return b.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(b, b.trunc(count, I32)))


def _masked(operation: str, kind: ir.Type) -> str:
    return f"llvm.masked.{operation}.v{LANES}{'f32' if kind.element == F32 else kind.element}.p0"


def _emit_read(b: Builder, address: Any, dtype: Any, whole: bool, count: Any = None) -> Any:
    arrivals = []
    for code in _each_dtype(b, dtype, (FLOAT32, BFLOAT16, FLOAT16, BOOL)):
        kind = ir.VectorType(_STORED_AS[code], LANES) if whole else _STORED_AS[code]
        pointer = b.inttoptr(address, kind.as_pointer())
        if count is None:
            stored = b.load(pointer, align=1)
        else:
            stored = intrinsic(b, _masked("load", kind), kind, pointer, I32(1), _first_lanes(b, count), kind(None))
        arrivals.append((_widen(b, code, stored if whole else emit_splat(b, stored)), b.block))
    result = b.phi(FLOATS)
    for arrival in arrivals:
        result.add_incoming(*arrival)
    return result


def _emit_write(b: Builder, address: Any, dtype: Any, value: Any, whole: bool, count: Any = None) -> None:
    for code in _each_dtype(b, dtype, (FLOAT32, BFLOAT16, FLOAT16)):
        narrow = emit_narrow(b, code, value)
        stored = narrow if whole else b.extract_element(narrow, I32(0))
        pointer = b.inttoptr(address, stored.type.as_pointer())
        if count is None:
            b.store(stored, pointer, align=1)
        else:
            intrinsic(b, _masked("store", stored.type), ir.VOID, stored, pointer, I32(1), _first_lanes(b, count))


@primitive
def read_vector(b: Builder, address: int, dtype: int) -> Vec:
    return _emit_read(b, address, dtype, whole=True)


@primitive
def read_pairs(b: Builder, low: int, high: int) -> Vec:
    """Words whose halves are the 16-bit elements at these two addresses."""
    first, second = (b.zext(b.load(b.inttoptr(each, _SHORTS.as_pointer()), align=1), WORDS) for each in (low, high))
    return b.bitcast(b.or_(first, b.shl(second, _words(16))), FLOATS)


@primitive
def read_at_most(b: Builder, address: int, dtype: int, count: int) -> Vec:
    """With zeros from lane `count` on. Only with HAS_MASKS may that be less than LANES."""
    return _emit_read(b, address, dtype, True, count if HAS_MASKS else None)


@primitive
def write_at_most(b: Builder, address: int, dtype: int, value: Vec, count: int) -> None:
    _emit_write(b, address, dtype, value, True, count if HAS_MASKS else None)


@primitive
def read_element(b: Builder, address: int, dtype: int) -> Vec:
    return _emit_read(b, address, dtype, whole=False)


@primitive
def write_vector(b: Builder, address: int, dtype: int, value: Vec) -> None:
    _emit_write(b, address, dtype, value, whole=True)


@primitive
def write_element(b: Builder, address: int, dtype: int, value: Vec) -> None:
    _emit_write(b, address, dtype, value, whole=False)


@inline
def read_integer(address: int, dtype: int) -> int:
    return Ints(address)[0] if dtype == INT32 else Longs(address)[0]


@inline
def element_bytes(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2 if dtype <= FLOAT16 else 1
