"""The backward kernel. The keys' gradients are summed in scratch, and written when their keys leave the halo."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, write_row
from heedful._cpu.simd.vectors import Vec, fma, load, select, splat, store, store_sums, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.gradients import read_lse_gradients, read_stats
from heedful._ops.attention.cpu.job import BackwardJob
from heedful._ops.attention.cpu.tiles import read_live_rows, write_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace, tile_at
from heedful._ops.neighborhood.cpu.backward import write_entries
from heedful._ops.neighborhood.cpu.boxes import Box, Reach, box_of, kernel_over_boxes, map_of, reach_at, section_size
from heedful._ops.neighborhood.cpu.halo import halo_size
from heedful._ops.neighborhood.cpu.job import QUAD
from heedful._ops.neighborhood.cpu.quads.biases import add_to_entries, fill_biases, place_biases
from heedful._ops.neighborhood.cpu.quads.prefetching import leaving_keys, next_keys, next_queries, prefetch_quad
from heedful._ops.neighborhood.cpu.quads.scores import (
    Quad,
    finish_scores,
    multiply_columns,
    quad_at,
    weigh_rows,
)
from heedful._ops.neighborhood.cpu.quads.scratch import Scratch, backward_bytes, scratch_of
from heedful._ops.neighborhood.cpu.quads.staging import row_stager, rows_from, stage_columns


@helper
def _add_to_slots(job: BackwardJob, quad: Quad, slots: Floats, weights: Floats, rows: Floats, width: int) -> None:
    """slots[key] += the sum over the quad of weights[row, key] * rows[row]. That sum is too short for `matmul`."""
    stride, own = map_of(job).quad_slots, rows + quad.lane * width
    for row in range(quad.rows, QUAD):
        fill(weights + row * stride, quad.slots, 0.0)
        fill(own + row * width, width, 0.0)
    second, third, fourth = weights + stride, weights + 2 * stride, weights + 3 * stride
    for left in range(0, width, 2 * LANES):
        right = left + LANES if left + LANES < width else left  # an odd last vector is computed twice
        a, b, c, d = load(own, left), load(own, width + left), load(own, 2 * width + left), load(own, 3 * width + left)
        e, f = load(own, right), load(own, width + right)
        g, h = load(own, 2 * width + right), load(own, 3 * width + right)
        for slot in range(quad.slots):
            target = slots + (quad.first + slot) * width
            w, x, y, z = splat(weights[slot]), splat(second[slot]), splat(third[slot]), splat(fourth[slot])
            left_sum = fma(z, d, fma(y, c, fma(x, b, fma(w, a, load(target, left)))))
            right_sum = fma(z, h, fma(y, g, fma(x, f, fma(w, e, load(target, right)))))
            store(target, left, left_sum)
            store(target, right, right_sum)


@inline
def _recompute_row(job: BackwardJob, scratch: Scratch, tile: Tile, quad: Quad, row: int) -> Vec:
    """Turn its scores into weights. It returns each lane's sum of the weights times their gradients."""
    lane, start, zero = quad.lane + row, row * map_of(job).quad_slots, splat(0.0)
    row_max, inverse, total = splat(tile.row_max[lane]), splat(tile.inverse_sum[lane]), zero
    for index in range(start, start + quad.slots, LANES):
        weight = exp(load(scratch.scores, index) - row_max) * inverse
        store(scratch.scores, index, weight)
        total = select(weight == zero, total, fma(weight, load(scratch.d_scores, index), total))
    return total


@inline
def _recompute_weights(job: BackwardJob, work: Workspace, scratch: Scratch, tile: Tile, quad: Quad) -> None:
    """A quad has all of its keys at once, so d_out . out comes from them, and `out` is never read."""
    a, b = _recompute_row(job, scratch, tile, quad, 0), _recompute_row(job, scratch, tile, quad, 1)
    c, d = _recompute_row(job, scratch, tile, quad, 2), _recompute_row(job, scratch, tile, quad, 3)
    store_sums(work.lanes.dots, a, b, c, d)
    for row in range(QUAD):
        tile.deltas[quad.lane + row] = work.lanes.dots[row] - tile.deltas[quad.lane + row]


@inline
def _differentiate_softmax(job: BackwardJob, scratch: Scratch, tile: Tile, quad: Quad, row: int) -> None:
    start, delta, zero = row * map_of(job).quad_slots, splat(tile.deltas[quad.lane + row]), splat(0.0)
    weights, gradients = scratch.scores + start, scratch.d_scores + start
    for slot in range(0, quad.slots, LANES):
        weight = load(weights, slot)  # where it is zero, the value may have overflowed
        store(gradients, slot, select(weight == zero, zero, weight * (load(gradients, slot) - delta)))
    if map_of(job).d_rpb.given:
        d_biases = scratch.d_biases + scratch.lane_biases[quad.lane + row] + quad.first
        for slot in range(0, quad.slots, LANES):
            store(d_biases, slot, load(d_biases, slot) + load(gradients, slot))


@helper
def _differentiate_tile(job: BackwardJob, work: Workspace, tile: Tile, reach: Reach) -> None:
    scratch, dim, value_dim = scratch_of(job, work), job.dim, job.value_dim
    q, d_q = next_queries(job, work, job.q, dim), next_queries(job, work, job.d_q, dim)
    k, d_k = next_keys(job, work, job.k, dim), leaving_keys(job, work, job.d_k, dim)
    v, d_v = next_keys(job, work, job.v, value_dim), leaving_keys(job, work, job.d_v, value_dim)
    d_out = next_queries(job, work, job.d_out, value_dim)
    for lane in range(0, tile.count, QUAD):
        quad = quad_at(work, tile, reach, lane)
        prefetch_quad(q, tile, quad)
        multiply_columns(job, work, quad, scratch.scores, tile.q_rows, scratch.key_columns, dim)
        prefetch_quad(d_out, tile, quad)
        multiply_columns(job, work, quad, scratch.d_scores, tile.d_out_rows, scratch.value_columns, value_dim)
        prefetch_quad(k, tile, quad)
        finish_scores(job, work, scratch, reach, quad)
        _recompute_weights(job, work, scratch, tile, quad)
        prefetch_quad(v, tile, quad)
        for row in range(quad.rows):
            _differentiate_softmax(job, scratch, tile, quad, row)
        prefetch_quad(d_v, tile, quad)
        _add_to_slots(job, quad, scratch.d_values, scratch.scores, tile.d_out_rows, work.value_dim)
        prefetch_quad(d_k, tile, quad)
        _add_to_slots(job, quad, scratch.d_keys, scratch.d_scores, tile.q_rows, work.dim)
        prefetch_quad(d_q, tile, quad)
        weigh_rows(job, work, quad, scratch.results, scratch.d_scores, scratch.key_rows, work.dim)


@helper
def _move_sums(job: BackwardJob, work: Workspace, operand: Operand, sums: Floats, count: int, token: int) -> None:
    """Add one position's sums to the gradient, and clear them."""
    box, width, (address, stride) = box_of(work), whole_vectors(count), rows_from(job, work, operand, token)
    for section in range(box.keys[0]):
        row = sums + section * section_size(box) * width
        write_row(operand, address + section * stride, row, count, 1.0, True)
        for column in range(0, width, LANES):
            store(row, column, splat(0.0))


@helper
def _vacate(job: BackwardJob, work: Workspace, position: int) -> None:
    scratch = scratch_of(job, work)
    token = box_of(work).gradient_row + scratch.tokens[position]
    _move_sums(job, work, job.d_k, scratch.d_keys + position * work.dim, job.dim, token)
    _move_sums(job, work, job.d_v, scratch.d_values + position * work.value_dim, job.value_dim, token)


_stage_rows = row_stager(_vacate)


@inline
def _ends_its_run(box: Box) -> bool:
    """No box follows it."""
    return box.first_query[1] + box.queries[1] == box.places[1] and box.first_query[2] + box.queries[2] == box.places[2]


@helper
def _start_tile(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    read_stats(job, work, tile)
    read_live_rows(job, work, tile, tile.scales)
    read_lse_gradients(job, work, tile)


@helper
def _differentiate_box(job: BackwardJob, work: Workspace) -> None:
    box, scratch, staged = box_of(work), scratch_of(job, work), 0
    if not box.follows:
        fill(scratch.d_keys, halo_size(box) * work.dim, 0.0)
        fill(scratch.d_values, halo_size(box) * work.value_dim, 0.0)
    _stage_rows(job, work)
    fill_biases(job, work)
    if map_of(job).d_rpb.given:
        fill(scratch.d_biases, map_of(job).members * map_of(job).bias_stride, 0.0)
    for index in range(work.chunk.tiles):
        tile, reach = tile_at(work, index), reach_at(work, index)
        while staged < reach.end:
            stage_columns(job, scratch.key_columns, scratch.key_rows, work.dim, staged)
            stage_columns(job, scratch.value_columns, scratch.value_rows, work.value_dim, staged)
            staged += LANES
        _start_tile(job, work, tile)
        place_biases(job, work, tile, index)
        _differentiate_tile(job, work, tile, reach)
        write_rows(job, work, tile, job.d_q, 0, job.dim, scratch.results, tile.scales, False)
    for position in range(section_size(box) if _ends_its_run(box) else 0):
        _vacate(job, work, position)
    if map_of(job).d_rpb.given:
        add_to_entries(job, work)
        write_entries(job, work)


neighborhood_quads_backward = kernel_over_boxes(_differentiate_box, backward_bytes)
