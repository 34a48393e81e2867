"""The forward kernel."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import Vec, load, splat, store, store_maxima, store_sums
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.softmax import finish_tile
from heedful._ops.attention.cpu.tiles import read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace, tile_at
from heedful._ops.neighborhood.cpu.boxes import Reach, kernel_over_boxes, map_of, reach_at
from heedful._ops.neighborhood.cpu.job import QUAD
from heedful._ops.neighborhood.cpu.quads.biases import fill_biases, place_biases
from heedful._ops.neighborhood.cpu.quads.prefetching import next_keys, next_queries, prefetch_quad
from heedful._ops.neighborhood.cpu.quads.scores import (
    Quad,
    finish_scores,
    multiply_columns,
    quad_at,
    weigh_rows,
)
from heedful._ops.neighborhood.cpu.quads.scratch import forward_bytes, scratch_of
from heedful._ops.neighborhood.cpu.quads.staging import row_stager, stage_columns


@inline
def _weight(scores: Floats, index: int, row_max: Vec) -> Vec:
    weight = exp(load(scores, index) - row_max)
    store(scores, index, weight)
    return weight


@inline
def _exponentiate(job: ForwardJob, scores: Floats, tile: Tile, quad: Quad) -> None:
    stride, maxima = map_of(job).quad_slots, tile.row_max + quad.lane
    w, x, y, z = splat(maxima[0]), splat(maxima[1]), splat(maxima[2]), splat(maxima[3])
    a = b = c = d = splat(0.0)
    for slot in range(0, quad.slots, LANES):
        a, b = a + _weight(scores, slot, w), b + _weight(scores, stride + slot, x)
        c, d = c + _weight(scores, 2 * stride + slot, y), d + _weight(scores, 3 * stride + slot, z)
    store_sums(tile.row_sum + quad.lane, a, b, c, d)


@helper
def _attend_tile(job: ForwardJob, work: Workspace, tile: Tile, reach: Reach) -> None:
    scratch = scratch_of(job, work)
    q, out = next_queries(job, work, job.q, job.dim), next_queries(job, work, job.out, job.value_dim)
    k, v = next_keys(job, work, job.k, job.dim), next_keys(job, work, job.v, job.value_dim)
    for lane in range(0, tile.count, QUAD):
        quad = quad_at(work, tile, reach, lane)
        prefetch_quad(q, tile, quad)
        multiply_columns(job, work, quad, scratch.scores, scratch.queries, scratch.key_columns, job.dim)
        prefetch_quad(k, tile, quad)
        a, b, c, d = finish_scores(job, work, scratch, reach, quad)
        store_maxima(tile.row_max + lane, a, b, c, d)
        prefetch_quad(v, tile, quad)
        _exponentiate(job, scratch.scores, tile, quad)
        prefetch_quad(out, tile, quad)
        weigh_rows(job, work, quad, scratch.results, scratch.scores, scratch.value_rows, work.value_dim)


@inline
def _vacate(job: ForwardJob, work: Workspace, position: int) -> None:
    """The forward pass writes nothing for keys."""


_stage_rows = row_stager(_vacate)


@helper
def _attend_box(job: ForwardJob, work: Workspace) -> None:
    scratch, staged = scratch_of(job, work), 0
    _stage_rows(job, work)
    fill_biases(job, work)
    for index in range(work.chunk.tiles):
        tile, reach = tile_at(work, index), reach_at(work, index)
        while staged < reach.end:
            stage_columns(job, scratch.key_columns, scratch.key_rows, work.dim, staged)
            staged += LANES
        read_rows(job, work, tile, scratch.queries, job.q, 0, job.dim, tile.scales)
        place_biases(job, work, tile, index)
        _attend_tile(job, work, tile, reach)
        finish_tile(job, work, tile, scratch.results, 0)


neighborhood_quads_forward = kernel_over_boxes(_attend_box, forward_bytes)
