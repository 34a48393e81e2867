"""The backward pass for one query to each key head. Its scores have the very bits of `decode.py`'s."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.dtypes import read_element, write_element
from heedful._cpu.simd.functions import INFINITY, exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, write_row
from heedful._cpu.simd.vectors import (
    fma,
    load,
    select,
    smaller,
    splat,
    store,
    store_sums,
)
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.blocks import keys_address, select_block
from heedful._ops.attention.cpu.decode import add_bias
from heedful._ops.attention.cpu.dropout import drop_along_keys
from heedful._ops.attention.cpu.gradients import clear_key_gradients
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob, BackwardJob
from heedful._ops.attention.cpu.seeing import select_slots
from heedful._ops.attention.cpu.stream import Few, add_weighted_rows, find_dots
from heedful._ops.attention.cpu.tiles import (
    deal_tiles,
    read_lanes,
    read_rows,
    row_offset,
    rows_address,
    select_chunk,
    write_rows,
)
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, select_problem, tile_at


@inline
def _pair_address(job: AttentionJob, work: Workspace, tile: Tile, operand: Operand) -> int:
    return rows_address(job, work, operand) + row_offset(operand, tile, 0)


@helper
def _score_block(job: AttentionJob, work: Workspace, tile: Tile, start: int) -> bool:
    """Put the final scores of the block at `start` in `work.scores`, followed by -inf; if the query sees any."""
    select_block(job, work, start, smaller(start + BLOCK_KEYS, work.chunk.end_key))
    if not select_slots(job, work, tile):
        return False
    find_dots(job, work, job.k, job.dim, Few(tile.q, work.scores, 1, 1))
    if job.bias.given:
        add_bias(job, work, tile, 0, work.scores)
    store(work.scores, work.seen.count, splat(-INFINITY))
    return True


@helper
def _write_multiples(
    job: BackwardJob, work: Workspace, operand: Operand, row: Floats, count: int, factors: Floats
) -> None:
    """Each seen key's gradient is a multiple of one row."""
    address, keys = keys_address(job, work, operand), work.block.slot_keys
    for slot in range(work.seen.count):
        write_row(operand, address + keys[slot] * operand.row_stride, row, count, factors[slot], False)


@helper
def _differentiate_block(job: BackwardJob, work: Workspace, tile: Tile, delta: float) -> None:
    weights, gradients, zero = work.scores, work.d_scores, splat(0.0)
    row_max, inverse, keep_scale = splat(tile.row_max[0]), splat(1.0) / splat(tile.row_sum[0]), splat(job.keep_scale)
    find_dots(job, work, job.v, job.value_dim, Few(tile.d_out, gradients, 1, 1))
    if job.seeds.given:
        drop_along_keys(job, work, tile.hashes[0], gradients)
    for slot in range(0, work.seen.count, LANES):
        weight = exp(load(weights, slot) - row_max) * inverse
        gradient = weight * fma(load(gradients, slot), keep_scale, splat(-delta))
        store(gradients, slot, select(weight == zero, zero, gradient))  # a hidden value may have overflowed
        store(weights, slot, weight * keep_scale)
    if job.seeds.given:
        drop_along_keys(job, work, tile.hashes[0], weights)
    _write_multiples(job, work, job.d_v, tile.d_out, job.value_dim, weights)
    _write_multiples(job, work, job.d_k, tile.q, job.dim, gradients)
    if job.d_bias.given:
        address, dtype = _pair_address(job, work, tile, job.d_bias), job.d_bias.dtype
        for slot in range(work.seen.count):
            place = address + work.block.slot_keys[slot] * job.d_bias.column_stride
            write_element(place, dtype, read_element(place, dtype) + splat(gradients[slot]))
    add_weighted_rows(job, work, job.k, job.dim, Few(tile.d_q, gradients, 1, 1))


@helper
def _delta(job: BackwardJob, work: Workspace, tile: Tile) -> float:
    """d_out . out - d_lse. It adds in `find_dots`'s order, so that attending to one key gives a gradient of zero."""
    read_rows(job, work, tile, work.rows, job.out, 0, job.value_dim, work.ones)
    total, tile.deltas[0] = splat(0.0), 0.0
    for column in range(0, job.value_dim, LANES):
        total = fma(load(work.rows, column), load(tile.d_out, column), total)
    store_sums(work.lanes.sums, total, total, total, total)
    if job.d_lse.given:
        read_lanes(job, work, tile, tile.deltas, job.d_lse, 0)
    return work.lanes.sums[0] - tile.deltas[0]


@helper
def _differentiate(job: BackwardJob, work: Workspace, item: int) -> None:
    for member in range(item * job.bias_group_size, (item + 1) * job.bias_group_size):
        select_problem(job, work, job.problem_order[member] if job.bias_group_size > 1 else member)
        select_chunk(job, work, 0)
        deal_tiles(job, work)
        tile = tile_at(work, 0)
        read_lanes(job, work, tile, tile.row_max, job.stats, 0)
        read_lanes(job, work, tile, tile.row_sum, job.stats, 1)
        if (
            job.key_mask.given
            or tile.row_sum[0] == 0
            or work.chunk.end_key - work.chunk.first_key < work.problem.k_length
        ):
            clear_key_gradients(job, work, 0)
        fill(tile.d_q, work.dim, 0.0)
        if tile.row_sum[0] != 0:
            read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
            read_rows(job, work, tile, tile.d_out, job.d_out, 0, job.value_dim, work.ones)
            delta = _delta(job, work, tile)
            for start in range(work.chunk.first_key, work.chunk.end_key, BLOCK_KEYS):
                if _score_block(job, work, tile, start):
                    _differentiate_block(job, work, tile, delta)
        write_rows(job, work, tile, job.d_q, 0, job.dim, tile.d_q, tile.scales, False)


single_backward = kernel_over(_differentiate)
