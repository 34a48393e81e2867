"""An orthogonal transform of a row, in place: fixed random signs, and then Hadamard's.

Without the signs, equal features would all end up in one. A row whose length is no power of two has its start
transformed, and then its end.
"""

from heedful._cpu.compiler.language import Builder, inline, primitive, shared
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import (
    FLOATS,
    WORDS,
    Vec,
    bits_of,
    emit_fma,
    from_bits,
    lane_numbers,
    load,
    splat,
    splat_word,
    square_root,
    store,
)
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.int8.layout import ALIGNMENT


@primitive
def _butterflies_in_lanes(b: Builder, x: Vec) -> Vec:
    for size in (1 << level for level in range(LANES.bit_length() - 1)):
        partners = b.shuffle_vector(x, x, WORDS([lane ^ size for lane in range(LANES)]))
        x = emit_fma(b, x, FLOATS([-1.0 if lane & size else 1.0 for lane in range(LANES)]), partners)
    return x


@inline
def _transformed_size(count: int) -> int:
    size = ALIGNMENT
    while 2 * size <= count:
        size *= 2
    return size


@shared
def find_signs(signs: Floats, count: int) -> None:
    """For rows of this length. They also hold the factor that keeps a row's norm."""
    size = _transformed_size(count)
    factor = bits_of(splat(1.0) / square_root(splat(size)))
    for index in range(0, size, LANES):
        x = (lane_numbers() + splat_word(index + 1)) * splat_word(0x9E3779B1)
        x = (x ^ (x >> 15)) * splat_word(0x85EBCA6B)
        store(signs, index, from_bits(factor ^ (x & splat_word(1 << 31))))


@inline
def _transform(row: Floats, size: int, signs: Floats, is_back: bool) -> None:
    for index in range(0, size, LANES):
        x = load(row, index)
        store(row, index, _butterflies_in_lanes(x if is_back else x * load(signs, index)))
    distance = LANES
    while distance < size:
        for pair in range(0, size // 2, LANES):
            index = pair + (pair & -distance)
            a, b = load(row, index), load(row, index + distance)
            store(row, index, a + b)
            store(row, index + distance, a - b)
        distance *= 2
    for index in range(0, size if is_back else 0, LANES):
        store(row, index, load(row, index) * load(signs, index))


@inline
def _rotate(rows: Floats, stride: int, number: int, count: int, signs: Floats, is_back: bool) -> None:
    size = _transformed_size(count)
    for turn in range(0 if count < size else 1 if count == size else 2):
        start = rows + (count - size if (turn == 0) == is_back else 0)
        for row in range(number):
            if size == 64:  # as a constant, so that the commonest rows stay in registers
                _transform(start + row * stride, 64, signs, is_back)
            else:
                _transform(start + row * stride, size, signs, is_back)


@shared
def rotate(rows: Floats, stride: int, number: int, count: int, signs: Floats) -> None:
    _rotate(rows, stride, number, count, signs, False)


@shared
def rotate_back(rows: Floats, stride: int, number: int, count: int, signs: Floats) -> None:
    _rotate(rows, stride, number, count, signs, True)
