"""Products of a few tokens with weights that stream from memory once. Features lie along the lanes.

A register tile is four rows of the weights by up to four tokens. Further tokens find those rows in the cache.
"""

from typing import NamedTuple

from heedful._cpu.compiler.language import I64, Builder, current_product, helper, inline, primitive
from heedful._cpu.products.choice import GROUP, instruction_for
from heedful._cpu.products.formats import INT4_RUN, INT8_RUN
from heedful._cpu.products.product import elements_per_word, multiply_add
from heedful._cpu.products.unpacking import RUN_WORDS, unpacked
from heedful._cpu.products.views import Rows, Stored
from heedful._cpu.runtime.jobs import BFLOAT16, FLOAT16, FLOAT32
from heedful._cpu.simd.dtypes import element_bytes, read_vector
from heedful._cpu.simd.memory import CACHE_LINE, Floats, prefetch
from heedful._cpu.simd.vectors import Vec, bits_of, fma, load, signed_to_floats, smaller, splat, store, store_sums
from heedful._cpu.target import LANES

PIECE_ROWS = 32  # whose sums are finished together
_BYTES_AHEAD = 4096
_STEPS_AHEAD = 8  # for transposed weights


class Extent(NamedTuple):
    rows: int  # the outputs
    tokens: int
    words: int  # along the shared axis, in whole vectors


class _Four(NamedTuple):
    a: Vec
    b: Vec
    c: Vec
    d: Vec


class _Tile(NamedTuple):
    """Each row's sums, for each token."""

    a: _Four
    b: _Four
    c: _Four
    d: _Four


@primitive
def _tile_tokens(b: Builder) -> int:
    """AVX2 has 16 registers, and its int8 product needs two of them."""
    return I64(4 if LANES != 8 else 2 if instruction_for(current_product()) == "vpmaddubsw" else 3)


@inline
def _step(sums: _Four, weights: Vec, x: _Four) -> _Four:
    return _Four(
        multiply_add(weights, x.a, sums.a),
        multiply_add(weights, x.b, sums.b),
        multiply_add(weights, x.c, sums.c),
        multiply_add(weights, x.d, sums.d),
    )


@inline
def _as_floats(sums: Vec) -> Vec:
    """A group's integer sums stay under 2**24, so float32 adds them exactly."""
    return signed_to_floats(bits_of(sums)) if elements_per_word() == 4 else sums


@inline
def _store_four(target: Floats, a: Vec, b: Vec, c: Vec, d: Vec) -> None:
    store_sums(target, _as_floats(a), _as_floats(b), _as_floats(c), _as_floats(d))


@inline
def _as(weights: Stored, offset: int, kind: int) -> Stored:
    """From this many bytes on. With a constant for its dtype or format, the loops have no branch in them."""
    return Stored(weights.address + offset, weights.row_stride, kind, weights.tables)


@inline
def _stride_words() -> int:
    """That a tile takes of each row at a time."""
    return RUN_WORDS if elements_per_word() == 4 else LANES


@inline
def _stride_bytes(weights: Stored) -> int:
    return weights.kind if elements_per_word() == 4 else LANES * element_bytes(weights.kind)


@inline
def _vector(weights: Stored, address: int, word: int) -> Vec:
    return unpacked(weights, address, word) if elements_per_word() == 4 else read_vector(address, weights.kind)


@inline
def _advanced(tile: _Tile, weights: Stored, rows: tuple[int, int, int, int], x: Rows, word: int) -> _Tile:
    at = x.start + word
    four = _Four(load(at, 0), load(at, x.stride), load(at, 2 * x.stride), load(at, 3 * x.stride))
    return _Tile(
        _step(tile.a, _vector(weights, rows[0], word), four),
        _step(tile.b, _vector(weights, rows[1], word), four),
        _step(tile.c, _vector(weights, rows[2], word), four),
        _step(tile.d, _vector(weights, rows[3], word), four),
    )


@inline
def _tile(sums: Floats, weights: Stored, x: Rows, extent: Extent, cursor: int, pace: int) -> None:
    """The number of tokens is a constant, so the compiler drops the work for the others.

    Each step prefetches the next `pace` bytes from `cursor` on.
    """
    first, stride, (rows, tokens, words) = weights.address, weights.row_stride, extent
    second, third = first + smaller(1, rows - 1) * stride, first + smaller(2, rows - 1) * stride
    fourth, offset = first + smaller(3, rows - 1) * stride, 0
    lines = (4 * _stride_bytes(weights) + CACHE_LINE - 1) // CACHE_LINE
    zeros = _Four(splat(0.0), splat(0.0), splat(0.0), splat(0.0))
    tile = _Tile(zeros, zeros, zeros, zeros)
    for start in range(0, words, _stride_words()):
        prefetch(cursor)
        if lines > 1:
            prefetch(cursor + CACHE_LINE)
        if lines > 2:
            prefetch(cursor + 2 * CACHE_LINE)
        if lines > 3:
            prefetch(cursor + 3 * CACHE_LINE)
        at, given = (first + offset, second + offset, third + offset, fourth + offset), Rows(x.start + start, x.stride)
        tile = _advanced(tile, weights, at, given, 0)
        if _stride_words() > LANES:
            tile = _advanced(tile, weights, at, given, LANES)
        if _stride_words() > 2 * LANES:
            tile = _advanced(_advanced(tile, weights, at, given, 2 * LANES), weights, at, given, 3 * LANES)
        cursor, offset = cursor + pace, offset + _stride_bytes(weights)
    a, b, c, d = tile
    _store_four(sums, a.a, b.a, c.a, d.a)
    if tokens > 1:
        _store_four(sums + PIECE_ROWS, a.b, b.b, c.b, d.b)
    if tokens > 2:
        _store_four(sums + 2 * PIECE_ROWS, a.c, b.c, c.c, d.c)
    if tokens > 3:
        _store_four(sums + 3 * PIECE_ROWS, a.d, b.d, c.d, d.d)


@inline
def _piece(sums: Floats, weights: Stored, x: Rows, extent: Extent) -> None:
    """sums[group, token, row]. Prefetches keep an even pace through all the passes, so memory is never idle."""
    address, stride, (rows, tokens, words) = weights.address, weights.row_stride, extent
    most, size = _tile_tokens(), _stride_bytes(weights)
    group_words, passes = GROUP // 4 if elements_per_word() == 4 else words, (tokens + most - 1) // most
    pace = (4 * size + passes - 1) // passes
    for row in range(0, rows, 4):
        cursor, target, word = address + row * stride + _BYTES_AHEAD + 4 * stride, sums + row, 0
        while word < words:
            own = _as(weights, row * stride + word // _stride_words() * size, weights.kind)
            depth = smaller(words - word, group_words)
            token = 0
            while token < tokens:
                count, given = smaller(tokens - token, most), Rows(x.start + (token * x.stride + word), x.stride)
                if count == 1:
                    _tile(target, own, given, Extent(rows - row, 1, depth), cursor, pace)
                elif count == 2:
                    _tile(target, own, given, Extent(rows - row, 2, depth), cursor, pace)
                elif count == 3:
                    _tile(target, own, given, Extent(rows - row, 3, depth), cursor, pace)
                else:
                    _tile(target, own, given, Extent(rows - row, 4, depth), cursor, pace)
                cursor, target, token = (
                    cursor + depth // _stride_words() * pace,
                    target + count * PIECE_ROWS,
                    token + count,
                )
            word += depth


@helper
def _add_sums(out: Rows, sums: Floats, x: Rows, scales: Floats, extent: Extent) -> None:
    rows, tokens, words = extent
    for token in range(tokens):
        target, header = out.start + token * out.stride, x.start + (token * x.stride + words)
        for row in range(0, rows, LANES):
            total, own = load(target, row), sums + (token * PIECE_ROWS + row)
            if elements_per_word() == 4:
                for group in range((4 * words + GROUP - 1) // GROUP):
                    exact = load(own, group * tokens * PIECE_ROWS) + splat(header[2 * group + 1])
                    total = fma(exact * splat(header[2 * group]), load(scales, row), total)
            else:
                total = total + load(own, 0)
            store(target, row, total)


@helper
def add_dots(out: Rows, weights: Stored, scales: Floats, x: Rows, extent: Extent, spare: Floats) -> None:
    """out[token, row] += weights[row] . x[token]. x is in the product's words, and int8 weights have `scales`.

    `spare` has PIECE_ROWS floats for each token and group. In int8 the result has the tiled product's bits.
    """
    for row in range(0, extent.rows, PIECE_ROWS):
        offset, piece = (
            row * weights.row_stride,
            Extent(smaller(extent.rows - row, PIECE_ROWS), extent.tokens, extent.words),
        )
        if elements_per_word() == 4:
            if weights.kind == INT4_RUN:
                _piece(spare, _as(weights, offset, INT4_RUN), x, piece)
            else:
                _piece(spare, _as(weights, offset, INT8_RUN), x, piece)
        elif elements_per_word() == 2 or weights.kind == FLOAT32:
            _piece(spare, _as(weights, offset, FLOAT32), x, piece)
        elif weights.kind == BFLOAT16:
            _piece(spare, _as(weights, offset, BFLOAT16), x, piece)
        else:
            _piece(spare, _as(weights, offset, FLOAT16), x, piece)
        _add_sums(Rows(out.start + row, out.stride), spare, x, scales + row, piece)


@inline
def _add_four_rows(out: Floats, weights: Stored, x: Floats, count: int, prefetches: bool) -> None:
    (start, stride, dtype, _), factors = weights, _Four(splat(x[0]), splat(x[1]), splat(x[2]), splat(x[3]))
    for column in range(0, count, LANES):
        at = start + column * element_bytes(dtype)
        if prefetches:
            prefetch(at + _STEPS_AHEAD * stride)
            prefetch(at + (_STEPS_AHEAD + 1) * stride)
            prefetch(at + (_STEPS_AHEAD + 2) * stride)
            prefetch(at + (_STEPS_AHEAD + 3) * stride)
        total = fma(read_vector(at + stride, dtype), factors.b, read_vector(at, dtype) * factors.a)
        total = fma(
            read_vector(at + 3 * stride, dtype), factors.d, fma(read_vector(at + 2 * stride, dtype), factors.c, total)
        )
        store(out, column, load(out, column) + total)


@inline
def _add_rows(out: Rows, weights: Stored, x: Rows, extent: Extent) -> None:
    for step in range(0, extent.words, 4):
        four = _as(weights, step * weights.row_stride, weights.kind)
        _add_four_rows(out.start, four, x.start + step, extent.rows, True)
        for token in range(1, extent.tokens):
            _add_four_rows(
                out.start + token * out.stride, four, x.start + (token * x.stride + step), extent.rows, False
            )


@helper
def add_weighted_rows(out: Rows, weights: Stored, x: Rows, extent: Extent) -> None:
    """The same for weights that are stored as (inputs, outputs). x is float32, and the outputs fill whole vectors."""
    if weights.kind == FLOAT32:
        _add_rows(out, _as(weights, 0, FLOAT32), x, extent)
    elif weights.kind == BFLOAT16:
        _add_rows(out, _as(weights, 0, BFLOAT16), x, extent)
    else:
        _add_rows(out, _as(weights, 0, FLOAT16), x, extent)
