"""The arithmetic of the backward pass, for one tile and one block. Neighborhood attention shares it."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Rows, Sizes, panel_rows, row_major, transposed
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, transpose, write_row
from heedful._cpu.simd.vectors import fma, load, select, smaller, splat, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import (
    keys_address,
    seen_keys,
    seen_values,
    stage_block,
)
from heedful._ops.attention.cpu.dropout import drop
from heedful._ops.attention.cpu.job import BLOCK_KEYS, BackwardJob
from heedful._ops.attention.cpu.tiles import (
    read_lanes,
    read_rows,
    write_lanes,
    write_rows,
)
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@helper
def _lane_dots(job: BackwardJob, work: Workspace, tile: Tile, operand: Operand, count: int, panel: Floats) -> None:
    """Put the dot product of each of an operand's rows with the same lane of a panel in `work.lanes.dots`.

    It adds in `matmul`'s order, so that a row that attends to one key gets a score gradient of exactly zero.
    """
    read_rows(job, work, tile, work.rows, operand, 0, count, work.ones)
    fill(work.lanes.dots, tile.width, 0.0)
    for first in range(0, count, BLOCK_KEYS):
        columns = smaller(count - first, BLOCK_KEYS)
        transpose(work.columns, PANEL, work.rows + first, whole_vectors(count), tile.count, columns)
        for lane in range(0, tile.width, LANES):
            total = load(work.lanes.dots, lane)
            for index in range(lane, columns * PANEL, PANEL):
                total = fma(load(work.columns, index), load(panel, first * PANEL + index), total)
            store(work.lanes.dots, lane, total)


@helper
def start_tile(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    read_lanes(job, work, tile, tile.row_max, job.stats, 0)
    read_lanes(job, work, tile, tile.row_sum, job.stats, 1)
    read_rows(job, work, tile, tile.q_rows, job.q, 0, job.dim, tile.scales)
    read_rows(job, work, tile, tile.d_out_rows, job.d_out, 0, job.value_dim, work.ones)
    for lane in range(tile.count):
        if tile.row_sum[lane] == 0:  # it saw no key, so not even a NaN in it may reach one
            fill(tile.q_rows + lane * work.dim, work.dim, 0.0)
            fill(tile.d_out_rows + lane * work.value_dim, work.value_dim, 0.0)
    transpose(tile.q, PANEL, tile.q_rows, work.dim, tile.count, job.dim)
    transpose(tile.d_out, PANEL, tile.d_out_rows, work.value_dim, tile.count, job.value_dim)
    fill(tile.d_q, PANEL * work.dim, 0.0)

    # A score's gradient is weight * (d_out . value - delta), with delta = d_out . out - d_lse.
    if job.d_lse.given:
        read_lanes(job, work, tile, tile.deltas, job.d_lse, 0)
    else:
        fill(tile.deltas, tile.width, 0.0)
    _lane_dots(job, work, tile, job.out, job.value_dim, tile.d_out)
    for lane in range(0, tile.width, LANES):
        store(tile.deltas, lane, load(work.lanes.dots, lane) - load(tile.deltas, lane))
        total = load(tile.row_sum, lane)
        store(tile.inverse_sum, lane, select(total == splat(0.0), total, splat(1.0) / total))


@helper
def _recompute_weights(work: Workspace, tile: Tile) -> None:
    for lane in range(0, tile.width, LANES):
        row_max, inverse = load(tile.row_max, lane), load(tile.inverse_sum, lane)
        for index in range(lane, work.seen.count * PANEL, PANEL):
            store(work.scores, index, exp(load(work.scores, index) - row_max) * inverse)


@helper
def _differentiate_softmax(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """Turn the weights' gradients in `work.d_scores` into the scores' gradients."""
    keep_scale, zero = splat(job.keep_scale), splat(0.0)
    for lane in range(0, tile.width, LANES):
        minus_delta = zero - load(tile.deltas, lane)
        for index in range(lane, work.seen.count * PANEL, PANEL):
            weight = load(work.scores, index)
            gradient = weight * fma(load(work.d_scores, index), keep_scale, minus_delta)
            store(work.d_scores, index, select(weight == zero, zero, gradient))  # a hidden value may have overflowed


@helper
def _add_to_slots(work: Workspace, tile: Tile, slots: Floats, panel: Floats, rows: Floats, width: int) -> None:
    """slots[key] += the sum over the tile's lanes of panel[key, lane] * rows[lane]."""
    target, sizes = Rows(slots + work.seen.first * width, width), Sizes(work.seen.count, width, tile.count)
    matmul(target, work.ones, row_major(panel, PANEL), Rows(rows, width), sizes, work.ahead)


@helper
def differentiate_weights(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """From the final scores, add to the values' gradients and put the scores' own in `work.d_scores`."""
    d_scores = work.d_scores
    _recompute_weights(work, tile)
    if job.seeds.given:
        drop(job, work, tile, d_scores, work.scores)
    weights = d_scores if job.seeds.given else work.scores
    _add_to_slots(work, tile, work.block.d_values, weights, tile.d_out_rows, work.value_dim)

    sizes = Sizes(work.seen.count, tile.width, job.value_dim)
    matmul(panel_rows(d_scores), Floats(0), seen_values(work), panel_rows(tile.d_out), sizes, work.ahead)
    if job.seeds.given:
        drop(job, work, tile, d_scores, d_scores)
    _differentiate_softmax(job, work, tile)


@helper
def differentiate_product(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """From the gradients of q . k in `work.d_scores`, add to those of the keys and the queries."""
    _add_to_slots(work, tile, work.block.d_keys, work.d_scores, tile.q_rows, work.dim)
    keys, sizes = transposed(seen_keys(work)), Sizes(job.dim, tile.width, work.seen.count)
    matmul(panel_rows(tile.d_q), work.ones, keys, panel_rows(work.d_scores), sizes, work.ahead)


@helper
def stage_with_gradients(job: BackwardJob, work: Workspace, keys: Operand, values: Operand) -> None:
    if not work.block.staged:
        fill(work.block.d_keys, work.block.slots * work.dim, 0.0)
        fill(work.block.d_values, work.block.slots * work.value_dim, 0.0)
        stage_block(job, work, keys, values)


@helper
def clear_key_gradients(job: BackwardJob, work: Workspace, key_part: int) -> None:
    """Zero the rows of this key part's blocks: here, just before their use, it also brings them into the cache."""
    d_k, d_v = keys_address(job, work, job.d_k), keys_address(job, work, job.d_v)
    for start in range(key_part * BLOCK_KEYS, work.problem.k_length, job.parts * BLOCK_KEYS):
        for key in range(start, smaller(start + BLOCK_KEYS, work.problem.k_length)):
            write_row(job.d_k, d_k + key * job.d_k.row_stride, work.zeros, job.dim, 1.0, False)
            write_row(job.d_v, d_v + key * job.d_v.row_stride, work.zeros, job.value_dim, 1.0, False)


@helper
def _write_slots(work: Workspace, operand: Operand, address: int, source: Floats, count: int, factor: float) -> None:
    for slot in range(work.block.slots):
        place = address + work.block.slot_keys[slot] * operand.row_stride
        write_row(operand, place, source + slot * whole_vectors(count), count, factor, True)


@helper
def add_slot_gradients(job: BackwardJob, work: Workspace, d_k: Operand, d_v: Operand, first_row: int) -> None:
    """Add the block's gradients to their operands, if any tile saw it."""
    if work.block.staged:
        _write_slots(
            work, d_k, keys_address(job, work, d_k) + first_row * d_k.row_stride, work.block.d_keys, job.dim, 1.0
        )
        address = keys_address(job, work, d_v) + first_row * d_v.row_stride
        _write_slots(work, d_v, address, work.block.d_values, job.value_dim, job.keep_scale)


@helper
def finish_tile(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    transpose(work.rows, work.dim, tile.d_q, PANEL, job.dim, tile.count)
    write_rows(job, work, tile, job.d_q, 0, job.dim, work.rows, tile.scales, job.rotation > 0)
    if job.d_scales.given:
        _lane_dots(job, work, tile, job.q, job.dim, tile.d_q)
        for lane in range(tile.count):
            if tile.inverse_sum[lane] == 0:
                work.lanes.dots[lane] = 0.0
        write_lanes(job, work, tile, job.d_scales, job.rotation, work.lanes.dots)
    if job.d_sinks.given and job.rotation == 0:
        read_lanes(job, work, tile, work.lanes.outgoing, job.sinks, 0)
        for lane in range(0, tile.width, LANES):
            weight = exp(load(work.lanes.outgoing, lane) - load(tile.row_max, lane)) * load(tile.inverse_sum, lane)
            store(work.lanes.outgoing, lane, splat(0.0) - weight * load(tile.deltas, lane))
        write_lanes(job, work, tile, job.d_sinks, 0, work.lanes.outgoing)
