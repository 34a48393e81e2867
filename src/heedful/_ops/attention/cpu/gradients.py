"""The arithmetic of the backward pass, for one tile and one block. Neighborhood attention shares it."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, transpose, write_row
from heedful._cpu.simd.vectors import fma, load, select, smaller, splat, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import keys_address
from heedful._ops.attention.cpu.dropout import drop
from heedful._ops.attention.cpu.job import BLOCK_KEYS, BackwardJob
from heedful._ops.attention.cpu.products import differentiate_values, find_out_dots, load_for_gradients, stage_block
from heedful._ops.attention.cpu.tiles import (
    lane_dots,
    read_lanes,
    write_lanes,
    write_rows,
)
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@helper
def read_stats(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    read_lanes(job, work, tile, tile.row_max, job.stats, 0)
    read_lanes(job, work, tile, tile.row_sum, job.stats, 1)
    for lane in range(0, tile.width, LANES):
        total = load(tile.row_sum, lane)
        store(tile.inverse_sum, lane, select(total == splat(0.0), total, splat(1.0) / total))


@helper
def find_sink_weights(job: BackwardJob, work: Workspace, tile: Tile, weights: Floats) -> None:
    read_lanes(job, work, tile, weights, job.sinks, 0)
    for lane in range(0, tile.width, LANES):
        store(weights, lane, exp(load(weights, lane) - load(tile.row_max, lane)) * load(tile.inverse_sum, lane))


@helper
def read_lse_gradients(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """Into `tile.deltas`."""
    if job.d_lse.given:
        read_lanes(job, work, tile, tile.deltas, job.d_lse, 0)
    else:
        fill(tile.deltas, tile.width, 0.0)


@helper
def start_tile(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    read_stats(job, work, tile)
    load_for_gradients(job, work, tile)
    fill(tile.d_q, PANEL * work.dim, 0.0)

    # A score's gradient is weight * (d_out . value - delta), with delta = d_out . out - d_lse.
    read_lse_gradients(job, work, tile)
    find_out_dots(job, work, tile)
    for lane in range(0, tile.width, LANES):
        store(tile.deltas, lane, load(work.lanes.dots, lane) - load(tile.deltas, lane))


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
def differentiate_weights(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """From the final scores, add to the values' gradients and put the scores' own in `work.d_scores`."""
    d_scores = work.d_scores
    _recompute_weights(work, tile)
    if job.seeds.given:
        drop(job, work, tile, d_scores, work.scores)
    differentiate_values(job, work, tile, d_scores if job.seeds.given else work.scores)
    if job.seeds.given:
        drop(job, work, tile, d_scores, d_scores)
    _differentiate_softmax(job, work, tile)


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
        lane_dots(job, work, tile, job.q, job.dim, tile.d_q)
        for lane in range(tile.count):
            if tile.inverse_sum[lane] == 0:
                work.lanes.dots[lane] = 0.0
        write_lanes(job, work, tile, job.d_scales, job.rotation, work.lanes.dots)
    if job.d_sinks.given and job.rotation == 0:
        find_sink_weights(job, work, tile, work.lanes.outgoing)
        for lane in range(0, tile.width, LANES):
            store(work.lanes.outgoing, lane, splat(0.0) - load(work.lanes.outgoing, lane) * load(tile.deltas, lane))
        write_lanes(job, work, tile, job.d_sinks, 0, work.lanes.outgoing)
