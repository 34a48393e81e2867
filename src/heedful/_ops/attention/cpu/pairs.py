"""Attention's products in bfloat16. `products.py` says what each function does.

A word holds two neighbours along the axis that a product sums over. Along the head dimension, those are the inputs'
own words. Along the keys or the queries, rows are paired as they are staged, and weights as they are rounded. Queries
stay unscaled, since scaling them would round.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul, multiply
from heedful._cpu.products.packing import pack_pairs, pair_along, pair_down
from heedful._cpu.products.product import multiply_add
from heedful._cpu.products.views import Factors, Rows, Sizes, panel_rows, row_major, transposed
from heedful._cpu.runtime.jobs import BFLOAT16, Operand
from heedful._cpu.simd.dtypes import read_pairs
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import read_row, transpose
from heedful._cpu.simd.vectors import lane_numbers, load, select, smaller, splat, splat_word, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import is_scattered, keys_address, seen_keys, seen_values, slot_offset
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob, BackwardJob
from heedful._ops.attention.cpu.tiles import read_live_rows, row_offset, rows_address
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@inline
def _words(count: int) -> int:
    return (count + 1) // 2


@inline
def _is_whole_words(operand: Operand, count: int) -> bool:
    return operand.dtype == BFLOAT16 and operand.column_stride == 2 and count % (2 * LANES) == 0


@helper
def _read_words(work: Workspace, target: Floats, operand: Operand, address: int, count: int) -> None:
    """A row as it is, padded with zeros to whole vectors of words."""
    if _is_whole_words(operand, count):
        for word in range(0, count // 2, LANES):
            store(target, word, load(Floats(address), word))
        return
    row = work.pair_of_rows
    read_row(row, operand, address, count, 1.0)
    store(row, whole_vectors(count), splat(0.0))
    for column in range(0, count, 2 * LANES):
        store(target, column // 2, pair_along(load(row, column), load(row, column + LANES)))


@helper
def _stage_words(job: AttentionJob, work: Workspace, operand: Operand, count: int, spare: Floats) -> tuple[Floats, int]:
    address, keys, stride = keys_address(job, work, operand), work.block.slot_keys, whole_vectors(_words(count))
    is_dense = operand.column_stride == 2 and operand.row_stride == 2 * count and count % 2 == 0
    if is_dense and not is_scattered(job, work):
        return Floats(address + keys[0] * operand.row_stride), count // 2
    for slot in range(work.block.slots):
        _read_words(work, spare + slot * stride, operand, address + slot_offset(job, work, operand, slot), count)
    return spare, stride


@helper
def _pair_slots(job: AttentionJob, work: Workspace, operand: Operand, count: int) -> None:
    """Fill `block.paired`, whose words hold one column of two consecutive slots."""
    block, width = work.block, whole_vectors(count)
    address, rows = keys_address(job, work, operand), work.pair_of_rows
    for slot in range(0, block.slots, 2):
        target, low = block.paired + slot // 2 * width, address + slot_offset(job, work, operand, slot)
        if slot + 1 < block.slots and count == width and operand.column_stride == 2:
            high = address + slot_offset(job, work, operand, slot + 1)
            for column in range(0, count, LANES):
                store(target, column, read_pairs(low + 2 * column, high + 2 * column))
        else:
            read_row(rows, operand, low, count, 1.0)
            if slot + 1 < block.slots:
                read_row(rows + width, operand, address + slot_offset(job, work, operand, slot + 1), count, 1.0)
            pack_pairs(Rows(target, width), Rows(rows, width), smaller(block.slots - slot, 2), width)


def stage_rows(job: AttentionJob, work: Workspace, keys: Operand, values: Operand) -> None:
    block = work.block
    block.keys, block.key_stride = _stage_words(job, work, keys, job.dim, block.spare)
    if work.differentiates:
        block.values, block.value_stride = _stage_words(
            job, work, values, job.value_dim, block.spare + BLOCK_KEYS * work.dim
        )
        _pair_slots(job, work, keys, job.dim)
    else:
        _pair_slots(job, work, values, job.value_dim)


@helper
def _load_words(job: AttentionJob, work: Workspace, tile: Tile, panel: Floats, operand: Operand, count: int) -> None:
    address, stride = rows_address(job, work, operand), whole_vectors(_words(count))
    for lane in range(tile.count):
        _read_words(work, work.rows + lane * stride, operand, address + row_offset(operand, tile, lane), count)
    transpose(panel, PANEL, work.rows, stride, tile.count, _words(count))


def load_queries(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    _load_words(job, work, tile, tile.q, job.q, job.dim)


def multiply_scores(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    factors, sizes = Factors(Floats(0), tile.scales), Sizes(work.seen.count, tile.width, _words(job.dim))
    multiply(panel_rows(work.scores), factors, seen_keys(work), panel_rows(tile.q), sizes, work.ahead)


@helper
def _add_over_slots(work: Workspace, tile: Tile, target: Floats, rescale: Floats, panel: Floats, count: int) -> None:
    """target[column] = target[column] * rescale + the sum over the seen slots of `block.paired` times the panel."""
    skipped, words, width = work.seen.first % 2, work.words, whole_vectors(count)
    if skipped:  # the first slot is the second of its pair
        for lane in range(0, tile.width, LANES):
            store(words, lane, pair_down(splat(0.0), load(panel, lane)))
    rest = work.seen.count - skipped
    pack_pairs(panel_rows(words + skipped * PANEL), panel_rows(panel + skipped * PANEL), rest, tile.width)
    rows = transposed(row_major(work.block.paired + work.seen.first // 2 * width, width))
    matmul(
        panel_rows(target),
        rescale,
        rows,
        panel_rows(words),
        Sizes(count, tile.width, skipped + _words(rest)),
        work.ahead,
    )


def weigh_values(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    _add_over_slots(work, tile, tile.sums, work.lanes.rescale, work.scores, job.value_dim)


@helper
def _pair_both_ways(tile: Tile, panel: Floats, rows: Floats, count: int) -> None:
    """From float32 rows: the panel pairs their columns, and they are themselves paired in place."""
    width = whole_vectors(count)
    transpose(panel, PANEL, rows, width, tile.count, count)
    pack_pairs(panel_rows(panel), panel_rows(panel), count, tile.width)
    pack_pairs(Rows(rows, width), Rows(rows, width), tile.count, width)


def load_for_gradients(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    read_live_rows(job, work, tile, work.ones)
    _pair_both_ways(tile, tile.q, tile.q_rows, job.dim)
    _pair_both_ways(tile, tile.d_out, tile.d_out_rows, job.value_dim)


def find_out_dots(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    out = work.columns
    _load_words(job, work, tile, out, job.out, job.value_dim)
    for lane in range(0, tile.width, LANES):
        total = splat(0.0)
        for index in range(lane, _words(job.value_dim) * PANEL, PANEL):
            total = multiply_add(load(out, index), load(tile.d_out, index), total)
        store(work.lanes.dots, lane, total)


@helper
def _add_over_lanes(
    work: Workspace, tile: Tile, slots: Floats, panel: Floats, factors: Floats, rows: Floats, width: int
) -> None:
    """slots[key] += the sum over the tile's lanes of panel[key, lane] * factors[lane] * rows[lane]."""
    words, count, zero = work.words, splat_word(tile.count), splat(0.0)
    for lane in range(0, tile.width, 2 * LANES):
        second = lane + LANES if lane + LANES < tile.width else lane
        # Lanes past the last row hold junk, which may be NaN.
        is_first_row, is_second_row = (
            lane_numbers() + splat_word(lane) < count,
            lane_numbers() + splat_word(lane + LANES) < count,
        )
        first_factors, second_factors = load(factors, lane), load(factors, second)
        for start in range(0, work.seen.count * PANEL, PANEL):
            x = select(is_first_row, load(panel, start + lane) * first_factors, zero)
            y = select(is_second_row, load(panel, start + second) * second_factors, zero)
            store(words, start + lane // 2, pair_along(x, y))
    target, sizes = Rows(slots + work.seen.first * width, width), Sizes(work.seen.count, width, _words(tile.count))
    matmul(target, work.ones, row_major(words, PANEL), Rows(rows, width), sizes, work.ahead)


def differentiate_values(job: BackwardJob, work: Workspace, tile: Tile, weights: Floats) -> None:
    _add_over_lanes(work, tile, work.block.d_values, weights, work.ones, tile.d_out_rows, work.value_dim)
    factors, sizes = Factors(Floats(0), work.ones), Sizes(work.seen.count, tile.width, _words(job.value_dim))
    multiply(panel_rows(work.d_scores), factors, seen_values(work), panel_rows(tile.d_out), sizes, work.ahead)


def differentiate_product(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    _add_over_lanes(work, tile, work.block.d_keys, work.d_scores, tile.scales, tile.q_rows, work.dim)
    _add_over_slots(work, tile, tile.d_q, work.ones, work.d_scores, job.dim)
