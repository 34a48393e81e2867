"""Multiplying a block of tokens by weights, in the kernel's product."""

from heedful._cpu.compiler.language import for_each_product, helper, inline
from heedful._cpu.products.choice import GROUP, RUN
from heedful._cpu.products.formats import INT8_RUN
from heedful._cpu.products.matmul import multiply
from heedful._cpu.products.packing import pack_pairs, pack_quads, pair_along
from heedful._cpu.products.product import INT8_HEADER, elements_per_word
from heedful._cpu.products.unpacking import FLIPPED_BITS, unpack_rows
from heedful._cpu.products.views import Factors, Matrix, Rows, Sizes, Stored, panel_rows, row_major, transposed
from heedful._cpu.runtime.jobs import BFLOAT16, FLOAT32
from heedful._cpu.simd.lookahead import prefetch_operand
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import read_row
from heedful._cpu.simd.vectors import fma, load, smaller, splat, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import StepJob
from heedful._ops.transformer.cpu.panels import PIECE_ROWS, Block, Features, row_of, width_of
from heedful._ops.transformer.cpu.tokens import read_entries, tables_of

_ROWS = 24  # times the elements in a word: a piece of the weights, which serves all the panels while the next arrives


@inline
def _words(count: int) -> int:
    """That this many features fill."""
    per_word = elements_per_word()
    return (count + -count % RUN) // 4 if per_word == 4 else (count + per_word - 1) // per_word


@inline
def _packed_rows(count: int) -> int:
    return _words(count) + (INT8_HEADER * ((count + GROUP - 1) // GROUP) if elements_per_word() == 4 else 0)


@inline
def _group_of(block: Block, packed: int, panel: int, first: int) -> Floats:
    return row_of(block, panel, packed + _packed_rows(first))


def _as_it_is(block: Block, step: StepJob, source: Features, first_column: int) -> None:
    """Put the source in the product's words, at the step's target."""


def _in_pairs(block: Block, step: StepJob, source: Features, first_column: int) -> None:
    for panel in range(block.panels):
        target, rows = panel_rows(row_of(block, panel, step.target)), panel_rows(row_of(block, panel, source.offset))
        pack_pairs(target, rows, source.size, width_of(block, panel))


def _in_quads(block: Block, step: StepJob, source: Features, first_column: int) -> None:
    if step.columns.given:
        read_entries(block.terms, step.columns, block.expert, first_column, source.size + -source.size % RUN, 0.0)
    for panel in range(block.panels):
        for first in range(0, source.size, GROUP):
            factors = block.terms + first if step.columns.given else Floats(0)
            count, rows = smaller(source.size - first, GROUP), row_of(block, panel, source.offset + first)
            pack_quads(
                _group_of(block, step.target, panel, first), rows, count, width_of(block, panel), factors, block.rotated
            )


pack = for_each_product(float32=_as_it_is, bfloat16=_in_pairs, int8=_in_quads)


@inline
def _columns(weights: StepJob, features: int) -> int:
    """Of the stored array, that hold so many."""
    return (features + RUN - 1) // RUN * weights.run_bytes if weights.run_bytes else features


@inline
def _corner(block: Block, weights: StepJob, row: int, step: int) -> int:
    weight, row = weights.weight, weights.first_row + row
    down, along = (step, row) if weights.is_transposed else (row, _columns(weights, step))
    return weight.address + block.expert * weight.head_stride + down * weight.row_stride + along * weight.column_stride


@inline
def _quads(block: Block, weights: StepJob, corner: int, height: int, depth: int) -> Matrix:
    """A piece of the weights as the product reads it."""
    if weights.run_bytes == INT8_RUN and FLIPPED_BITS == 0:
        return row_major(Floats(corner), weights.weight.row_stride // 4)
    stored = Stored(corner, weights.weight.row_stride, weights.run_bytes, tables_of(weights.codebook))
    unpack_rows(Rows(block.piece, GROUP // 4), stored, height, (depth + RUN - 1) // RUN)
    return row_major(block.piece, GROUP // 4)


@helper
def _floats(block: Block, weights: StepJob, corner: int, height: int, depth: int) -> Matrix:
    weight, piece, per_word = weights.weight, block.piece, 2 if elements_per_word() == 2 else 1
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


@helper
def _multiply_floats(c: Rows, a: Matrix, b: Floats, sizes: Sizes) -> None:
    """For the few weights that stay floats beside packed ones, such as a router's or an adapter's."""
    for row in range(0, sizes.rows, 4):
        count, first = smaller(sizes.rows - row, 4), a.start + row * a.row_stride
        second, third = first + smaller(1, count - 1) * a.row_stride, first + smaller(2, count - 1) * a.row_stride
        fourth = first + (count - 1) * a.row_stride
        for lane in range(0, sizes.columns, LANES):
            w = x = y = z = splat(0.0)
            for step in range(sizes.steps):
                given, at = load(b, step * PANEL + lane), step * a.column_stride
                w, x = fma(splat(first[at]), given, w), fma(splat(second[at]), given, x)
                y, z = fma(splat(third[at]), given, y), fma(splat(fourth[at]), given, z)
            for index in range(count):
                place = (row + index) * c.stride + lane
                store(
                    c.start,
                    place,
                    load(c.start, place) + (w if index == 0 else x if index == 1 else y if index == 2 else z),
                )


@inline
def _prefetch_piece(block: Block, weights: StepJob, row: int, step: int, height: int, depth: int) -> None:
    block.ahead.count = 0
    rows, columns = (depth, height) if weights.is_transposed else (height, _columns(weights, depth))
    prefetch_operand(block.ahead, weights.weight, _corner(block, weights, row, step), rows, columns)


@helper
def start_with_bias(block: Block, target: Features, weights: StepJob, first_row: int) -> None:
    read_entries(block.terms, weights.bias, block.expert, weights.first_row + first_row, target.size, 0.0)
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
            corner = _corner(block, weights, first_row + row, first_step + step)
            if elements_per_word() == 4 and weights.run_bytes:
                a = _quads(block, weights, corner, height, depth)
            else:
                a = _floats(block, weights, corner, height, depth)
            scales = Floats(weights.scales.address + block.expert * weights.scales.row_stride)
            factors = Factors(block.ones, scales + (weights.first_row + first_row + row))
            for panel in range(block.panels):
                c, width = panel_rows(row_of(block, panel, target.offset + row)), width_of(block, panel)
                if elements_per_word() == 4 and not weights.run_bytes:
                    _multiply_floats(c, a, row_of(block, panel, packed.offset + step), Sizes(height, width, depth))
                else:
                    b = panel_rows(_group_of(block, packed.offset, panel, step))
                    multiply(c, factors, a, b, Sizes(height, width, _words(depth)), block.ahead)
