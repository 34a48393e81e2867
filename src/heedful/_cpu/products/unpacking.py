"""Reading weights of any format as the int8 product takes them."""

from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import I8, I32, I64, Builder, helper, inline, intrinsic, primitive
from heedful._cpu.products.choice import RUN, weight_offset
from heedful._cpu.products.formats import INT4_RUN, TABLE_ENTRIES, VALUE_OFFSET
from heedful._cpu.products.instructions import BYTES
from heedful._cpu.products.views import Rows, Stored
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import FLOATS, WORDS, Vec, bits_of, from_bits, load, splat_word, store
from heedful._cpu.target import LANES, TARGET

RUN_WORDS = RUN // 4
FLIPPED_BITS = (
    VALUE_OFFSET ^ weight_offset()
) * 0x01010101  # of an int8 word, for an instruction that takes signed ones
_BYTES, _CODE_BYTES = 4 * LANES, RUN // 2
_X86_SHUFFLES = {
    64: ("avx512bw", "avx512.pshuf.b.512"),
    32: ("avx2", "avx2.pshuf.b"),
    16: ("ssse3", "ssse3.pshuf.b.128"),
}


def _emit_bytes(b: Builder, address: Any, count: int) -> Any:
    return b.load(b.inttoptr(address, ir.VectorType(I8, count).as_pointer()), align=1)


def _emit_joined(b: Builder, x: Any, y: Any) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(I32, 2 * x.type.count)(list(range(2 * x.type.count))))


def _emit_repeated(b: Builder, x: Any) -> Any:
    """These bytes, until they fill a vector."""
    words = b.bitcast(x, ir.VectorType(I32, x.type.count // 4))
    return b.shuffle_vector(words, words, WORDS([lane % words.type.count for lane in range(LANES)]))


def _emit_look_up(b: Builder, tables: Any, codes: Any) -> Any:
    """Each 16 codes in their own 16 bytes of the tables."""
    feature, shuffle = _X86_SHUFFLES[_BYTES]
    if TARGET.is_x86 and feature in TARGET.features:
        return intrinsic(b, f"llvm.x86.{shuffle}", codes.type, tables, codes)
    if TARGET.triple.startswith(("aarch64", "arm64")) and _BYTES == TABLE_ENTRIES:
        return intrinsic(b, "llvm.aarch64.neon.tbl1.v16i8", codes.type, tables, codes)
    found = codes
    for lane in range(_BYTES):
        entry = b.add(b.extract_element(codes, I32(lane)), I8(lane - lane % TABLE_ENTRIES))
        found = b.insert_element(found, b.extract_element(tables, entry), I32(lane))
    return found


@primitive
def _decoded(b: Builder, run: int, word: int, tables: int) -> Vec:
    """One vector of an int4 run, from this word on."""

    def table(number: Any) -> Any:
        name = b.zext(b.load(b.inttoptr(b.add(run, b.add(number, I64(_CODE_BYTES))), I8.as_pointer())), I64)
        return _emit_bytes(b, b.add(tables, b.mul(name, I64(TABLE_ENTRIES))), TABLE_ENTRIES)

    first = b.and_(b.mul(word, I64(4)), I64(_CODE_BYTES - 1))
    pairs = _emit_bytes(b, b.add(run, first), min(_BYTES, _CODE_BYTES))
    words = b.bitcast(_emit_repeated(b, pairs), WORDS)
    own = table(b.lshr(first, I64(4))) if _BYTES == TABLE_ENTRIES else _emit_joined(b, table(I64(0)), table(I64(1)))
    if _BYTES == RUN:
        own, halves = _emit_repeated(b, own), b.lshr(words, WORDS([0] * (LANES // 2) + [4] * (LANES // 2)))
    else:
        halves = b.select(b.icmp_signed("<", word, I64(RUN_WORDS // 2)), words, b.lshr(words, WORDS([4] * LANES)))
    codes = b.and_(halves, WORDS([0x0F0F0F0F] * LANES))
    return b.bitcast(_emit_look_up(b, b.bitcast(own, BYTES), b.bitcast(codes, BYTES)), FLOATS)


@inline
def unpacked(weights: Stored, run: int, word: int) -> Vec:
    """One vector of the run at this address, from this word on."""
    if weights.kind == INT4_RUN:
        return _decoded(run, word, weights.tables)
    return from_bits(bits_of(load(Floats(run), word)) ^ splat_word(FLIPPED_BITS))


@helper
def unpack_rows(target: Rows, weights: Stored, rows: int, runs: int) -> None:
    for row in range(rows):
        words, start = target.start + row * target.stride, weights.address + row * weights.row_stride
        for run in range(runs):
            own, address = words + run * RUN_WORDS, start + run * weights.kind
            for word in range(0, RUN_WORDS, 2 * LANES):
                store(own, word, unpacked(weights, address, word))
                if LANES < RUN_WORDS:
                    store(own, word + LANES, unpacked(weights, address, word + LANES))
