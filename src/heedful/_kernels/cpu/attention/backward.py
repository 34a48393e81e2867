"""The backward kernel: scores are recomputed tile by tile, and five products give all the gradients.

A tile and a block add to the gradients of their queries, their keys and their piece of the bias. To do that without
locks or partial copies, and in a fixed order:

- Problems that share a piece of the bias form a *team*, which one item works through in turn.
- When there are too few teams for the threads, chunks and blocks are each dealt out to `parts` hands. In wave w,
  item p takes the chunks of hand p and the blocks of hand p + w. No two items of a wave meet; each wave is a launch.
"""

from heedful._kernels.cpu.attention.blocks import (
    keys_address,
    seen_span,
    select_block,
    select_slots,
    stage_block,
    wish_for_keys,
)
from heedful._kernels.cpu.attention.dropout import drop
from heedful._kernels.cpu.attention.forward import score_tile
from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.attention.tiles import (
    deal_tiles,
    read_lanes,
    read_rows,
    select_chunk,
    wish_for_chunk,
    wish_for_pairs,
    write_lanes,
    write_rows,
)
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, kernel_over, select_problem, tile_at
from heedful._kernels.cpu.jobs import Operand
from heedful._kernels.cpu.simd.functions import exp
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.matmul import matmul
from heedful._kernels.cpu.simd.memory import Floats
from heedful._kernels.cpu.simd.rows import fill, transpose, write_row
from heedful._kernels.cpu.simd.vectors import fma, larger, load, select, smaller, splat, store, whole_vectors
from heedful._kernels.cpu.target import LANES, PANEL


@helper
def _lane_dots(job: AttentionJob, work: Workspace, tile: Tile, operand: Operand, count: int, panel: Floats) -> None:
    """Put the dot product of each of an operand's rows with the same lane of a panel in `work.keep`.

    It adds in `matmul`'s order, so that a row that attends to one key gets a score gradient of exactly zero.
    """
    read_rows(job, work, tile, work.rows, operand, 0, count, work.ones)
    fill(work.keep, tile.width, 0.0)
    for first in range(0, count, BLOCK_KEYS):
        columns = smaller(count - first, BLOCK_KEYS)
        transpose(work.scores, PANEL, work.rows + first, whole_vectors(count), tile.count, columns)
        for lane in range(0, tile.width, LANES):
            total = load(work.keep, lane)
            for index in range(lane, columns * PANEL, PANEL):
                total = fma(load(work.scores, index), load(panel, first * PANEL + index), total)
            store(work.keep, lane, total)


@helper
def _start_tile(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    read_lanes(job, work, tile, tile.peaks, job.stats, 0)
    read_lanes(job, work, tile, tile.totals, job.stats, 1)
    read_rows(job, work, tile, tile.q_rows, job.q, 0, job.dim, tile.scales)
    read_rows(job, work, tile, tile.d_out_rows, job.d_out, 0, job.value_dim, work.ones)
    for lane in range(tile.count):
        if tile.totals[lane] == 0:  # it saw no key, so not even a NaN in it may reach one
            fill(tile.q_rows + lane * work.dim, work.dim, 0.0)
            fill(tile.d_out_rows + lane * work.value_dim, work.value_dim, 0.0)
    transpose(tile.q, PANEL, tile.q_rows, work.dim, tile.count, job.dim)
    transpose(tile.d_out, PANEL, tile.d_out_rows, work.value_dim, tile.count, job.value_dim)
    fill(tile.sums, PANEL * work.dim, 0.0)

    # A score's gradient is weight * (d_out . value - delta), with delta = d_out . out - d_lse.
    if job.d_lse.given:
        read_lanes(job, work, tile, tile.deltas, job.d_lse, 0)
    else:
        fill(tile.deltas, tile.width, 0.0)
    _lane_dots(job, work, tile, job.out, job.value_dim, tile.d_out)
    for lane in range(0, tile.width, LANES):
        store(tile.deltas, lane, load(work.keep, lane) - load(tile.deltas, lane))
        total = load(tile.totals, lane)
        store(tile.totals, lane, select(total == splat(0.0), total, splat(1.0) / total))


@helper
def _recompute_weights(work: Workspace, tile: Tile) -> None:
    for lane in range(0, tile.width, LANES):
        peak, inverse = load(tile.peaks, lane), load(tile.totals, lane)
        for index in range(lane, work.seen * PANEL, PANEL):
            store(work.scores, index, exp(load(work.scores, index) - peak) * inverse)


@helper
def _differentiate_softmax(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Turn the weights' gradients in `work.d_scores` into the scores' gradients."""
    keep_scale, zero = splat(job.keep_scale), splat(0.0)
    for lane in range(0, tile.width, LANES):
        minus_delta = zero - load(tile.deltas, lane)
        for index in range(lane, work.seen * PANEL, PANEL):
            weight = load(work.scores, index)
            gradient = weight * fma(load(work.d_scores, index), keep_scale, minus_delta)
            store(work.d_scores, index, select(weight == zero, zero, gradient))  # a hidden value may have overflowed


@helper
def _differentiate_cap(work: Workspace, tile: Tile) -> None:
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen * PANEL, PANEL):
            gradient = load(work.d_scores, index)
            through_cap = gradient * load(work.cap_slopes, index)
            store(work.d_scores, index, select(gradient == splat(0.0), gradient, through_cap))


@helper
def _add_bias_gradient(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    (first, span), gradients = seen_span(work), work.d_scores
    if span > work.seen:  # put back the holes that padding left
        gradients = work.pairs
        fill(gradients, span * PANEL, 0.0)
        for slot in range(work.seen):
            place = (work.slot_keys[work.first_slot + slot] - first) * PANEL
            for lane in range(0, tile.width, LANES):
                store(gradients, place + lane, load(work.d_scores, slot * PANEL + lane))
    transpose(work.rows, whole_vectors(span), gradients, PANEL, span, tile.count)
    write_rows(job, work, tile, job.d_bias, first, span, work.rows, work.ones, True)


@helper
def _add_to_slots(work: Workspace, tile: Tile, slots: Floats, panel: Floats, rows: Floats, width: int) -> None:
    """slots[key] += the sum over the tile's lanes of panel[key, lane] * rows[lane]."""
    seen = slots + work.first_slot * width
    matmul(seen, width, work.ones, panel, PANEL, 1, rows, width, work.seen, width, tile.count, work.ahead)


@helper
def _differentiate_tile(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    seen, d_scores, ahead = work.seen, work.d_scores, work.ahead
    score_tile(job, work, tile)
    _recompute_weights(work, tile)
    if job.seeds.given:
        drop(job, work, tile, d_scores, work.scores)
    _add_to_slots(
        work, tile, work.d_values, d_scores if job.seeds.given else work.scores, tile.d_out_rows, work.value_dim
    )

    values, stride = work.values + work.first_slot * work.value_stride, work.value_stride
    matmul(d_scores, PANEL, Floats(0), values, stride, 1, tile.d_out, PANEL, seen, tile.width, job.value_dim, ahead)
    if job.seeds.given:
        drop(job, work, tile, d_scores, d_scores)
    _differentiate_softmax(job, work, tile)
    if job.d_bias.given:
        _add_bias_gradient(job, work, tile)
    if job.softcap:
        _differentiate_cap(work, tile)

    _add_to_slots(work, tile, work.d_keys, d_scores, tile.q_rows, work.dim)
    keys, stride = work.keys + work.first_slot * work.key_stride, work.key_stride
    matmul(tile.sums, PANEL, work.ones, keys, 1, stride, d_scores, PANEL, job.dim, tile.width, seen, ahead)


@helper
def _write_slots(
    job: AttentionJob, work: Workspace, operand: Operand, source: Floats, count: int, factor: float
) -> None:
    address, stride = keys_address(job, work, operand), whole_vectors(count)
    for slot in range(work.slot_count):
        place = address + work.slot_keys[slot] * operand.row_stride
        write_row(operand, place, source + slot * stride, count, factor, True)


@helper
def _differentiate_block(job: AttentionJob, work: Workspace, next_start: int) -> None:
    wish_for_keys(job, work, job.k, job.v, next_start, smaller(next_start + BLOCK_KEYS, work.end_key))
    wish_for_keys(job, work, job.d_k, job.d_v, work.block_start, work.block_start + work.block_span)
    for index in range(work.tile_count):
        tile = tile_at(work, index)
        if select_slots(job, work, tile):
            if not work.staged:
                fill(work.d_keys, work.slot_count * work.dim, 0.0)
                fill(work.d_values, work.slot_count * work.value_dim, 0.0)
            stage_block(job, work)
            if job.bias.given:
                wish_for_pairs(job, work, job.bias, index, next_start)
            if job.d_bias.given:
                wish_for_pairs(job, work, job.d_bias, index, next_start)
            _differentiate_tile(job, work, tile)
    if work.staged:
        _write_slots(job, work, job.d_k, work.d_keys, job.dim, 1.0)
        _write_slots(job, work, job.d_v, work.d_values, job.value_dim, job.keep_scale)


@helper
def _finish_tile(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    transpose(work.rows, work.dim, tile.sums, PANEL, job.dim, tile.count)
    write_rows(job, work, tile, job.d_q, 0, job.dim, work.rows, tile.scales, job.wave > 0)
    if job.d_scales.given:
        _lane_dots(job, work, tile, job.q, job.dim, tile.sums)
        for lane in range(tile.count):
            if tile.totals[lane] == 0:
                work.keep[lane] = 0.0
        write_lanes(job, work, tile, job.d_scales, job.wave, work.keep)
    if job.d_sinks.given and job.wave == 0:
        read_lanes(job, work, tile, work.keep, job.sinks, 0)
        for lane in range(0, tile.width, LANES):
            weight = exp(load(work.keep, lane) - load(tile.peaks, lane)) * load(tile.totals, lane)
            store(work.keep, lane, splat(0.0) - weight * load(tile.deltas, lane))
        write_lanes(job, work, tile, job.d_sinks, 0, work.keep)


@helper
def _clear_key_gradients(job: AttentionJob, work: Workspace, hand: int) -> None:
    """Zero the rows of this hand's blocks: here, just before their use, it also brings them into the cache."""
    d_k, d_v = keys_address(job, work, job.d_k), keys_address(job, work, job.d_v)
    fill(work.rows, larger(work.dim, work.value_dim), 0.0)
    for start in range(hand * BLOCK_KEYS, work.k_length, job.parts * BLOCK_KEYS):
        for key in range(start, smaller(start + BLOCK_KEYS, work.k_length)):
            write_row(job.d_k, d_k + key * job.d_k.row_stride, work.rows, job.dim, 1.0, False)
            write_row(job.d_v, d_v + key * job.d_v.row_stride, work.rows, job.value_dim, 1.0, False)


@helper
def _wish_for_inputs(job: AttentionJob, work: Workspace, chunk: int) -> None:
    select_chunk(job, work, chunk)
    wish_for_keys(job, work, job.k, job.v, work.first_key, smaller(work.first_key + BLOCK_KEYS, work.end_key))
    wish_for_chunk(job, work, job.out, job.value_dim)
    wish_for_chunk(job, work, job.d_out, job.value_dim)
    wish_for_chunk(job, work, job.q, job.dim)


@helper
def _differentiate_problem(job: AttentionJob, work: Workspace, part: int) -> None:
    hand = (part + job.wave) % job.parts
    if job.wave == 0 and job.first_chunk == 0:
        _clear_key_gradients(job, work, hand)
    for chunk in range(job.first_chunk + part, job.end_chunk, job.parts):
        if chunk + job.parts < job.end_chunk:
            _wish_for_inputs(job, work, chunk + job.parts)
        select_chunk(job, work, chunk)
        wish_for_chunk(job, work, job.d_q, job.dim)
        deal_tiles(job, work)
        for index in range(work.tile_count):
            _start_tile(job, work, tile_at(work, index))
        first_block = work.first_key // BLOCK_KEYS
        first_block += (hand - first_block) % job.parts
        for start in range(first_block * BLOCK_KEYS, work.end_key, job.parts * BLOCK_KEYS):
            first, end = larger(start, work.first_key), smaller(start + BLOCK_KEYS, work.end_key)
            if first < end:
                select_block(job, work, first, end)
                _differentiate_block(job, work, start + job.parts * BLOCK_KEYS)
        for index in range(work.tile_count):
            _finish_tile(job, work, tile_at(work, index))


@helper
def _differentiate_item(job: AttentionJob, work: Workspace, item: int) -> None:
    if work.next_item >= 0 and job.chunks == 1 and job.team_size == 1:  # short items, where the start matters
        select_problem(job, work, work.next_item)
        wish_for_keys(job, work, job.d_k, job.d_v, 0, smaller(work.k_length, 4 * BLOCK_KEYS))
        _wish_for_inputs(job, work, 0)
    first = item // job.parts * job.team_size
    for member in range(first, first + job.team_size):
        select_problem(job, work, job.problem_order[member] if job.team_size > 1 else member)
        _differentiate_problem(job, work, item % job.parts)


attention_backward = kernel_over(_differentiate_item)
