"""Each product's multiply-add. Its operands are vectors of 32-bit words: one float32, two bfloat16 or four int8.

In each lane it adds the dot product of two words to a sum, which is float32, or int32 for int8. The first operand is
the weights' side.
"""

from collections.abc import Callable
from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import I8, I16, Builder, intrinsic
from heedful._cpu.products.choice import PORTABLE, UNSIGNED, instruction_for
from heedful._cpu.simd.vectors import FLOATS, WORDS, emit_fma
from heedful._cpu.target import LANES

MultiplyAdd = Callable[[Builder, Any, Any, Any], Any]
PAIRS, BYTES, _SHORTS = (ir.VectorType(kind, count * LANES) for kind, count in ((ir.BF16, 2), (I8, 4), (I16, 2)))


def _all(value: int) -> Any:
    return WORDS([value] * LANES)


def _call(b: Builder, name: str, sums: Any, x: Any, y: Any, kind: ir.Type) -> Any:
    return intrinsic(b, name, sums.type, sums, b.bitcast(x, kind), b.bitcast(y, kind))


def _portable_pairs(b: Builder, x: Any, y: Any, sums: Any) -> Any:
    x, y = b.bitcast(x, WORDS), b.bitcast(y, WORDS)
    for half in lambda z: b.and_(z, _all(-1 << 16)), lambda z: b.shl(z, _all(16)):
        sums = emit_fma(b, b.bitcast(half(x), FLOATS), b.bitcast(half(y), FLOATS), sums)
    return sums


def _portable_quads(b: Builder, x: Any, y: Any, sums: Any) -> Any:
    for shift in 0, 8, 16, 24:
        left, right = (b.ashr(b.shl(b.bitcast(z, WORDS), _all(shift)), _all(24)) for z in (x, y))
        sums = b.add(sums, b.mul(left, right))
    return sums


def _vpmaddubsw(b: Builder, x: Any, y: Any, sums: Any) -> Any:
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if LANES == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    pairs = intrinsic(b, f"llvm.x86.{names[0]}", _SHORTS, b.bitcast(x, BYTES), b.bitcast(y, BYTES))
    return b.add(sums, intrinsic(b, f"llvm.x86.{names[1]}", WORDS, pairs, _SHORTS([1] * (2 * LANES))))


def _sdot(b: Builder, x: Any, y: Any, sums: Any) -> Any:
    return _call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, y, x, BYTES)


def emit_smmla(b: Builder, rows: Any, lanes: Any, sums: Any) -> Any:
    """The four dot products of two rows with two lanes, each of two words."""
    return _call(b, "llvm.aarch64.neon.smmla.v4i32.v16i8", sums, rows, lanes, BYTES)


_INSTRUCTIONS: dict[str, MultiplyAdd] = {
    "fma": emit_fma,
    "vdpbf16ps": lambda b, x, y, sums: _call(b, "llvm.x86.avx512bf16.dpbf16ps.512", sums, y, x, PAIRS),
    "bfdot": lambda b, x, y, sums: _call(b, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", sums, y, x, PAIRS),
    "vpdpbusd": lambda b, x, y, sums: _call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", sums, x, y, WORDS),
    "vpmaddubsw": _vpmaddubsw,
    "sdot": _sdot,
    "smmla": _sdot,  # for single words; the register tile takes them two at a time
}


def multiply_add_of(product: str) -> MultiplyAdd:
    instruction = instruction_for(product)
    if instruction == PORTABLE:
        return _portable_pairs if product == "bfloat16" else _portable_quads
    emit = _INSTRUCTIONS[instruction]
    return (lambda b, x, y, sums: emit(b, y, x, sums)) if product == UNSIGNED else emit
