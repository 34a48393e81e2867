"""The kernels that carry tangents: through the forward pass, and through the backward pass."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.simd.memory import address_of
from heedful._cpu.simd.rows import copy
from heedful._cpu.simd.vectors import fma, load, select, smaller, splat, store
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.backward import add_bias_gradient, backward_kernel
from heedful._ops.attention.cpu.blocks import prefetch_keys, select_block
from heedful._ops.attention.cpu.calling import call_backward_routine, call_score_routine
from heedful._ops.attention.cpu.gradients import stage_with_gradients
from heedful._ops.attention.cpu.hessian import (
    differentiate_product_twice,
    differentiate_weights_twice,
    finish_hessian,
    start_hessian,
)
from heedful._ops.attention.cpu.job import BLOCK_KEYS, TangentJob
from heedful._ops.attention.cpu.products import multiply_scores, stage_block
from heedful._ops.attention.cpu.scores import finish_scores, read_pairs
from heedful._ops.attention.cpu.seeing import select_slots
from heedful._ops.attention.cpu.tangents import (
    add_output_tangents,
    finish_tangents,
    multiply_tangents,
    stage_tangents,
    start_tangents,
)
from heedful._ops.attention.cpu.tiles import deal_tiles, select_chunk
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, sample_address, select_problem, tile_at


@helper
def _through_cap(work: Workspace, tile: Tile) -> None:
    own = work.tangents
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            tangent, squashed = load(own.scores, index), load(work.squashed, index)
            store(own.products, index, tangent)
            store(own.scores, index, tangent * (splat(1.0) - squashed * squashed))


@helper
def _add_bias_tangent(job: TangentJob, work: Workspace, tile: Tile) -> None:
    read_pairs(job, work, tile, job.t_bias)
    keys = work.block.slot_keys + work.seen.first
    for slot in range(work.seen.count):
        tangents, pairs = work.tangents.scores + slot * PANEL, work.pairs + (keys[slot] - keys[0]) * PANEL
        for lane in range(0, tile.width, LANES):
            store(tangents, lane, load(tangents, lane) + load(pairs, lane))


@helper
def _through_function(job: TangentJob, work: Workspace, tile: Tile) -> None:
    a, table = work.routine, job.t_score_floats
    a.t_floats = sample_address(job, work, table) if table.given else address_of(work.zeros)
    a.tangent_stride = table.column_stride if table.given else 0
    copy(work.tangents.unmodified, work.tangents.scores, work.seen.count * PANEL)
    a.scores, a.t_scores, a.results = work.unmodified, work.tangents.unmodified, work.tangents.scores
    call_score_routine(job, work, tile, job.tangent_routine)


@helper
def _find_scores_and_tangents(job: TangentJob, work: Workspace, tile: Tile) -> None:
    multiply_scores(job, work, tile)
    finish_scores(job, work, tile)
    multiply_tangents(job, work, tile)
    if job.softcap:
        _through_cap(work, tile)
    if job.t_bias.given:
        _add_bias_tangent(job, work, tile)
    if job.score_floats.given:
        _through_function(job, work, tile)


@helper
def _find_tangents(job: TangentJob, work: Workspace, item: int) -> None:
    select_problem(job, work, item // job.chunks)
    select_chunk(job, work, job.chunks - 1 - item % job.chunks)  # the last queries see most keys: start with them
    deal_tiles(job, work)
    for index in range(work.chunk.tiles):
        start_tangents(job, work, tile_at(work, index))
    for start in range(work.chunk.first_key, work.chunk.end_key, BLOCK_KEYS):
        end = smaller(start + BLOCK_KEYS, work.chunk.end_key)
        select_block(job, work, start, end)
        prefetch_keys(job, work, job.k, job.v, end, smaller(end + BLOCK_KEYS, work.chunk.end_key))
        for index in range(work.chunk.tiles):
            tile = tile_at(work, index)
            if select_slots(job, work, tile):
                stage_tangents(job, work, job.t_k, job.t_v)
                stage_block(job, work, job.k, job.v)
                _find_scores_and_tangents(job, work, tile)
                add_output_tangents(job, work, tile)
    for index in range(work.chunk.tiles):
        finish_tangents(job, work, tile_at(work, index))


@helper
def _differentiate_cap_twice(job: TangentJob, work: Workspace, tile: Tile) -> None:
    first, second, zero = work.tangents.first_d_scores, work.d_scores, splat(0.0)
    bend = splat(-2.0) / splat(job.softcap)  # the slope's derivative is this, times the tanh and the slope
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            gradient, tangent, squashed = load(first, index), load(second, index), load(work.squashed, index)
            slope, is_hidden = splat(1.0) - squashed * squashed, (gradient == zero) & (tangent == zero)
            tangent = fma(gradient * bend * squashed, load(work.tangents.products, index), tangent)
            store(first, index, select(is_hidden, zero, gradient * slope))
            store(second, index, select(is_hidden, zero, tangent * slope))


@helper
def _differentiate_twice(job: TangentJob, work: Workspace, tile: Tile) -> None:
    stage_tangents(job, work, job.t_k, job.t_v)
    stage_with_gradients(job, work, job.k, job.v)
    _find_scores_and_tangents(job, work, tile)
    differentiate_weights_twice(job, work, tile)
    if job.score_floats.given:
        work.routine.d_scores, work.routine.t_d_scores = work.tangents.first_d_scores, work.d_scores
        call_backward_routine(job, work, tile)
    if job.d_bias.given:
        add_bias_gradient(job, work, tile)
    if job.softcap:
        _differentiate_cap_twice(job, work, tile)
    differentiate_product_twice(job, work, tile)


attention_tangents = kernel_over(_find_tangents)
attention_hessian = backward_kernel(start_hessian, _differentiate_twice, finish_hessian)
