"""Packing float32 into a product's words: down a panel's rows, for the tiles; or along one token's, for `matvec`.

For int8, features are first *mixed*. In each two runs, the 64 even features go through a Hadamard transform, and so do
the odd ones. Neighbours stay apart, since some processors add their products in 16 bits. A last run that is alone has
transforms of 32, and is multiplied by the root of 2. So mixing twice multiplies any feature by 64.
"""

from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import I8, I16, I32, Builder, current_product, helper, inline, intrinsic, primitive
from heedful._cpu.products.choice import GROUP, LEVELS, RUN, instruction_for, sums_pairs, weight_offset
from heedful._cpu.products.instructions import PAIRS
from heedful._cpu.products.product import INT8_HEADER, multiply_add
from heedful._cpu.products.views import Rows
from heedful._cpu.runtime.jobs import BFLOAT16
from heedful._cpu.simd.dtypes import emit_narrow
from heedful._cpu.simd.memory import Floats, address_of
from heedful._cpu.simd.vectors import (
    FLOATS,
    WORDS,
    Vec,
    absolute,
    bits_of,
    emit_fma,
    first_lane,
    fma,
    from_bits,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    smaller,
    splat,
    splat_word,
    store,
)
from heedful._cpu.target import LANES, PANEL

_WEIGHT_OFFSET = weight_offset()
_MIXED = 2 * RUN
_ROOT_OF_2 = 2**0.5
_SUMS_PAIRS = sums_pairs()
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LEAST_NORMAL = 1e-35


def _emit_side_by_side(b: Builder, first: Any, second: Any) -> Any:
    """Both in bfloat16, as one vector of 16-bit integers."""
    shorts = ir.VectorType(I16, 2 * LANES)
    if instruction_for(current_product()) == "vdpbf16ps":
        return b.bitcast(intrinsic(b, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, second, first), shorts)
    halves = emit_narrow(b, BFLOAT16, first), emit_narrow(b, BFLOAT16, second)
    return b.shuffle_vector(*halves, ir.VectorType(I32, 2 * LANES)(list(range(2 * LANES))))


@primitive
def pair_along(b: Builder, first: Vec, second: Vec) -> Vec:
    """Words of neighbouring lanes: those of `first`, then those of `second`."""
    return b.bitcast(_emit_side_by_side(b, first, second), FLOATS)


@primitive
def pair_down(b: Builder, low: Vec, high: Vec) -> Vec:
    """Each lane's word holds that lane of both."""
    both, order = _emit_side_by_side(b, low, high), [lane + half for lane in range(LANES) for half in (0, LANES)]
    return b.bitcast(b.shuffle_vector(both, both, ir.VectorType(I32, 2 * LANES)(order)), FLOATS)


@helper
def pack_pairs(target: Rows, source: Rows, rows: int, columns: int) -> None:
    """Two rows go into one, and an odd last one is paired with zeros. The target may be the source."""
    for row in range(0, rows - 1, 2):
        words, low = target.start + row // 2 * target.stride, source.start + row * source.stride
        for column in range(0, columns, LANES):
            store(words, column, pair_down(load(low, column), load(low, source.stride + column)))
    if rows % 2:
        words, low = target.start + rows // 2 * target.stride, source.start + (rows - 1) * source.stride
        for column in range(0, columns, LANES):
            store(words, column, pair_down(load(low, column), splat(0.0)))


@inline
def _butterflies(target: Rows, source: Rows, has_first_level: bool) -> tuple[Vec, Vec]:
    """A Hadamard transform of eight vectors, or two of four. Return its first, and its largest magnitudes."""
    (start, step), (out, out_step) = source, target
    a, b, c, d = load(start, 0), load(start, step), load(start, 2 * step), load(start, 3 * step)
    e, f, g, h = load(start, 4 * step), load(start, 5 * step), load(start, 6 * step), load(start, 7 * step)
    if has_first_level:
        a, b, c, d, e, f, g, h = a + b, a - b, c + d, c - d, e + f, e - f, g + h, g - h
    a, b, c, d, e, f, g, h = a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h
    # The larger of |x + y| and |x - y| is |x| + |y|.
    largest = maximum(
        maximum(absolute(a) + absolute(e), absolute(b) + absolute(f)),
        maximum(absolute(c) + absolute(g), absolute(d) + absolute(h)),
    )
    store(out, 0, a + e)
    store(out, out_step, b + f)
    store(out, 2 * out_step, c + g)
    store(out, 3 * out_step, d + h)
    store(out, 4 * out_step, a - e)
    store(out, 5 * out_step, b - f)
    store(out, 6 * out_step, c - g)
    store(out, 7 * out_step, d - h)
    return a + e, largest


@inline
def _largest_of_pairs(vectors: Floats, count: int) -> Vec:
    """Among them, and the sums of the first two, the next two, and so on."""
    largest = splat(0.0)
    for row in range(0, count, 2):
        a, b = load(vectors, row * LANES), load(vectors, (row + 1) * LANES)
        largest = maximum(maximum(maximum(absolute(a), absolute(b)), absolute(a + b)), largest)
    return largest


@inline
def mix(target: Floats, source: Rows, rows: int, factors: Floats, sums_pairs: bool) -> Vec:
    """Rows of one vector, times their factors unless those are null. Return the lanes' largest magnitudes, or NaN."""
    largest = check = splat(0.0)
    for first in range(0, rows, _MIXED):
        own, given = target + first * LANES, Rows(source.start + first * source.stride, source.stride)
        size = _MIXED if first + RUN < rows else RUN
        if first + _MIXED > rows or address_of(factors):
            for row in range(size):
                x = load(given.start, row * given.stride) if first + row < rows else splat(0.0)
                x = x * splat(factors[first + row]) if address_of(factors) else x
                store(own, row * LANES, x * splat(_ROOT_OF_2) if size == RUN else x)
            given = Rows(own, LANES)
        for index in range(size // 8):
            start = index // 2 * 16 + index % 2
            _butterflies(
                Rows(own + start * LANES, 2 * LANES), Rows(given.start + start * given.stride, 2 * given.stride), True
            )
        for index in range(size // 8):
            apart = Rows(own + index * LANES, size // 8 * LANES)
            total, own_largest = _butterflies(apart, apart, size == _MIXED)
            largest, check = maximum(own_largest, largest), fma(total, splat(0.0), check)
        if sums_pairs:
            largest = maximum(_largest_of_pairs(own, size), largest)
    return fma(largest, splat(0.0), check) + largest


@helper
def pack_quads(target: Floats, source: Floats, rows: int, columns: int, factors: Floats, spare: Floats) -> None:
    """Mix a panel's rows, padded with zeros to whole runs, and round them with one scale for each lane.

    A lane with NaN or an infinity gets NaN for its scale. `spare` has room for a vector for each padded row.
    """
    padded, offsets = rows + -rows % RUN, from_bits(splat_word(_WEIGHT_OFFSET * 0x01010101))
    rounder, byte = splat(ROUNDER), splat_word(0xFF)
    for lane in range(0, columns, LANES):
        largest = mix(spare, Rows(source + lane, PANEL), rows, factors, _SUMS_PAIRS)
        inverse, excess = splat(LEVELS) / maximum(largest, splat(_LEAST_NORMAL)), splat(0.0)
        for row in range(0, padded, 4):
            four = spare + row * LANES
            a, b = bits_of(fma(load(four, 0), inverse, rounder)), bits_of(fma(load(four, LANES), inverse, rounder))
            c, d = (
                bits_of(fma(load(four, 2 * LANES), inverse, rounder)),
                bits_of(fma(load(four, 3 * LANES), inverse, rounder)),
            )
            words = from_bits((a & byte) ^ ((b & byte) << 8) ^ ((c & byte) << 16) ^ (d << 24))
            store(target, (INT8_HEADER + row // 4) * PANEL + lane, words)
            if _WEIGHT_OFFSET:
                excess = multiply_add(offsets, words, excess)
        store(target, lane, largest * splat(1 / LEVELS))
        store(target, PANEL + lane, from_bits(splat_word(0) - bits_of(excess)))


@primitive
def _butterflies_in_lanes(b: Builder, x: Vec) -> Vec:
    for size in (1 << level for level in range(1, LANES.bit_length() - 1)):
        partners = b.shuffle_vector(x, x, WORDS([lane ^ size for lane in range(LANES)]))
        x = emit_fma(b, x, FLOATS([-1.0 if lane & size else 1.0 for lane in range(LANES)]), partners)
    return x


@primitive
def _neighbours(b: Builder, x: Vec) -> Vec:
    return b.shuffle_vector(x, x, WORDS([lane ^ 1 for lane in range(LANES)]))


@primitive
def store_low_bytes(b: Builder, address: int, x: Vec) -> None:
    low = b.trunc(b.bitcast(x, WORDS), ir.VectorType(I8, LANES))
    b.store(low, b.inttoptr(address, low.type.as_pointer()), align=1)


@inline
def mix_along(target: Floats, source: Floats, count: int, factors: Floats) -> Vec:
    """As `mix`, for one token's features in whole runs, and with the same additions."""
    paired = count - count % _MIXED
    for index in range(0, count, LANES):
        x = load(source, index) * load(factors, index) if address_of(factors) else load(source, index)
        store(target, index, _butterflies_in_lanes(x if index < paired else x * splat(_ROOT_OF_2)))
    size = LANES
    while size < _MIXED:
        for pair in range(0, (count if size < RUN else paired) // 2, LANES):
            index = pair + (pair & -size)
            a, b = load(target, index), load(target, index + size)
            store(target, index, a + b)
            store(target, index + size, a - b)
        size *= 2
    largest = check = splat(0.0)
    for index in range(0, count, LANES):
        x = load(target, index)
        own_largest = maximum(absolute(x), absolute(x + _neighbours(x))) if _SUMS_PAIRS else absolute(x)
        largest, check = maximum(own_largest, largest), fma(x, splat(0.0), check)
    return splat(lane_maximum(largest) + lane_sum(check))


@helper
def pack_quads_along(target: Floats, source: Floats, count: int, factors: Floats, spare: Floats) -> None:
    """One token's features, in whole runs. After their words come each group's scale, and the start of its sums."""
    header = target + count // 4
    for first in range(0, count, GROUP):
        size = smaller(count - first, GROUP)
        largest = mix_along(spare, source + first, size, factors + first if address_of(factors) else factors)
        inverse, total = splat(LEVELS) / maximum(largest, splat(_LEAST_NORMAL)), splat(0.0)
        for index in range(0, size, LANES):
            rounded = fma(load(spare, index), inverse, splat(ROUNDER))
            store_low_bytes(address_of(target) + first + index, rounded)
            total = total + (rounded - splat(ROUNDER))
        header[0], header[1] = first_lane(largest * splat(1 / LEVELS)), lane_sum(total * splat(-_WEIGHT_OFFSET))
        header = header + 2
