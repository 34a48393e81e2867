"""Multiplying a block of tokens by weights, in the kernel's product."""

from heedful._cpu.compiler.language import for_each_product, helper, inline
from heedful._cpu.products.choice import GROUP, ROTATED
from heedful._cpu.products.matmul import multiply
from heedful._cpu.products.packing import pack_pairs, pack_quads, pair_along
from heedful._cpu.products.product import INT8_HEADER, elements_per_word
from heedful._cpu.products.views import Factors, Matrix, Rows, Sizes, panel_rows, row_major, transposed
from heedful._cpu.runtime.jobs import BFLOAT16, FLOAT32
from heedful._cpu.simd.lookahead import prefetch_operand
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import read_row
from heedful._cpu.simd.vectors import load, smaller, splat, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import StepJob
from heedful._ops.transformer.cpu.panels import PIECE_ROWS, Block, Features, row_of, width_of
from heedful._ops.transformer.cpu.tokens import read_entries

_ROWS = 24  # times the elements in a word: a piece of the weights, which serves all the panels while the next arrives


@inline
def _words(count: int) -> int:
    """That this many features fill."""
    per_word = elements_per_word()
    return (count + -count % ROTATED) // 4 if per_word == 4 else (count + per_word - 1) // per_word


@inline
def _packed_rows(count: int) -> int:
    return _words(count) + (INT8_HEADER * ((count + GROUP - 1) // GROUP) if elements_per_word() == 4 else 0)


@inline
def _group_of(block: Block, packed: int, panel: int, first: int) -> Floats:
    return row_of(block, panel, packed + _packed_rows(first))


def _as_it_is(block: Block, packed: int, source: Features) -> None:
    """Put the source in the product's words, at this offset."""


def _in_pairs(block: Block, packed: int, source: Features) -> None:
    for panel in range(block.panels):
        target, rows = panel_rows(row_of(block, panel, packed)), panel_rows(row_of(block, panel, source.offset))
        pack_pairs(target, rows, source.size, width_of(block, panel))


def _in_quads(block: Block, packed: int, source: Features) -> None:
    for panel in range(block.panels):
        for first in range(0, source.size, GROUP):
            count, rows = smaller(source.size - first, GROUP), row_of(block, panel, source.offset + first)
            pack_quads(_group_of(block, packed, panel, first), rows, count, width_of(block, panel), block.rotated)


pack = for_each_product(float32=_as_it_is, bfloat16=_in_pairs, int8=_in_quads)


@inline
def _corner(weights: StepJob, row: int, step: int) -> int:
    weight, row = weights.weight, weights.first_row + row
    down, along = (step, row) if weights.is_transposed else (row, step)
    return weight.address + down * weight.row_stride + along * weight.column_stride


def _in_place(block: Block, weights: StepJob, corner: int, height: int, depth: int) -> Matrix:
    """A piece of the weights as the product reads it."""
    return row_major(Floats(corner), weights.weight.row_stride // 4)


def _in_place_or_staged(block: Block, weights: StepJob, corner: int, height: int, depth: int) -> Matrix:
    weight, piece, per_word = weights.weight, block.piece, elements_per_word()
    if weights.is_transposed:
        stride = whole_vectors(height)
        for step in range(depth):
            read_row(piece + step * stride, weight, corner + step * weight.row_stride, height, 1.0)
        if per_word == 2:
            pack_pairs(Rows(piece, stride), Rows(piece, stride), depth, stride)
        return transposed(row_major(piece, stride))
    is_whole_words = weight.column_stride * per_word == 4 and depth % per_word == 0 and weight.row_stride % 4 == 0
    if weight.dtype == (FLOAT32 if per_word == 1 else BFLOAT16) and is_whole_words:
        return row_major(Floats(corner), weight.row_stride // 4)
    for row in range(height):
        target = piece + row * (GROUP // per_word)
        read_row(target, weight, corner + row * weight.row_stride, depth, 1.0)
        for column in range(0, depth if per_word == 2 else 0, 2 * LANES):
            store(target, column // 2, pair_along(load(target, column), load(target, column + LANES)))
    return row_major(piece, GROUP // per_word)


_piece = for_each_product(float32=_in_place_or_staged, bfloat16=_in_place_or_staged, int8=_in_place)


@inline
def _prefetch_piece(block: Block, weights: StepJob, row: int, step: int, height: int, depth: int) -> None:
    block.ahead.count = 0
    rows, columns = (depth, height) if weights.is_transposed else (height, depth)
    prefetch_operand(block.ahead, weights.weight, _corner(weights, row, step), rows, columns)


@helper
def start_with_bias(block: Block, target: Features, weights: StepJob, first_row: int) -> None:
    read_entries(block.terms, weights.bias, weights.first_row + first_row, target.size, 0.0)
    for panel in range(block.panels):
        rows, width, terms = row_of(block, panel, target.offset), width_of(block, panel), block.terms
        for feature in range(target.size):
            for lane in range(0, width, LANES):
                store(rows, feature * PANEL + lane, splat(terms[feature]))


@helper
def add_product(
    block: Block, target: Features, weights: StepJob, first_row: int, first_step: int, packed: Features
) -> None:
    """target[i] += the sum over t of weights[first_row + i, first_step + t] * packed[t]."""
    piece_rows = PIECE_ROWS if weights.is_transposed else _ROWS * elements_per_word()
    for step in range(0, packed.size, GROUP):
        depth = smaller(packed.size - step, GROUP)
        for row in range(0, target.size, piece_rows):
            height, next_row, next_step = smaller(target.size - row, piece_rows), row + piece_rows, step
            if next_row >= target.size:  # on to the next group, or else to where the next call will probably start
                next_row, next_step = (0, step + GROUP) if step + GROUP < packed.size else (target.size, 0)
            _prefetch_piece(
                block,
                weights,
                first_row + next_row,
                first_step + next_step,
                piece_rows,
                smaller(packed.size - next_step, GROUP),
            )
            a = _piece(block, weights, _corner(weights, first_row + row, first_step + step), height, depth)
            factors = Factors(block.ones, Floats(weights.scales.address) + (weights.first_row + first_row + row))
            for panel in range(block.panels):
                c = panel_rows(row_of(block, panel, target.offset + row))
                b = panel_rows(_group_of(block, packed.offset, panel, step))
                multiply(c, factors, a, b, Sizes(height, width_of(block, panel), _words(depth)), block.ahead)
