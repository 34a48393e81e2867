"""The kernels that carry tangents: through the forward pass, and through the backward pass."""

from heedful._cpu.compiler.language import helper, inline
from heedful._ops.attention.cpu.gradients import stage_with_gradients
from heedful._ops.attention.cpu.hessian import (
    differentiate_product_twice,
    differentiate_weights_twice,
    finish_hessian,
    start_hessian,
)
from heedful._ops.attention.cpu.job import TangentJob
from heedful._ops.attention.cpu.products import multiply_scores, stage_block
from heedful._ops.attention.cpu.tangents import (
    add_output_tangents,
    finish_tangents,
    multiply_tangents,
    stage_tangents,
    start_tangents,
)
from heedful._ops.attention.cpu.workspace import Tile, Workspace, tile_at
from heedful._ops.neighborhood.cpu.backward import add_to_entries, end_block, prefetch_gradients, prefetch_saved
from heedful._ops.neighborhood.cpu.boxes import box_of, map_of, reach_at
from heedful._ops.neighborhood.cpu.halo import add_entries, hide_others
from heedful._ops.neighborhood.cpu.walk import prefetch_halo, prefetch_queries, walking_kernel


@helper
def _find_scores_and_tangents(job: TangentJob, work: Workspace, index: int, extra: bool) -> None:
    tile, own = tile_at(work, index), map_of(job)
    stage_tangents(job, work, own.t_extra_keys if extra else job.t_k, own.t_extra_values if extra else job.t_v)
    keys, values = own.extra_keys if extra else job.k, own.extra_values if extra else job.v
    if job.d_out.given:
        stage_with_gradients(job, work, keys, values)
    else:
        stage_block(job, work, keys, values)
    multiply_scores(job, work, tile)
    multiply_tangents(job, work, tile)
    if not extra:
        hide_others(job, work, tile, reach_at(work, index))
        if own.t_rpb.given:
            add_entries(work, tile, work.tangents.scores, box_of(work).t_rpb)


@helper
def _find_tangents(job: TangentJob, work: Workspace, index: int, extra: bool) -> None:
    _find_scores_and_tangents(job, work, index, extra)
    add_output_tangents(job, work, tile_at(work, index))


@inline
def _write_nothing_for_keys(job: TangentJob, work: Workspace, extra: bool) -> None:
    pass


@inline
def _prefetch_tile(job: TangentJob, work: Workspace, tile: Tile, shift: int) -> None:
    prefetch_queries(job, work, tile, job.q, job.dim, shift)
    prefetch_queries(job, work, tile, job.t_q, job.dim, shift)


@inline
def _prefetch_results(job: TangentJob, work: Workspace, start: int, first_tile: int, end_tile: int) -> None:
    if job.t_k.given and job.t_v.given:
        prefetch_halo(job, work, job.t_k, job.t_v, start + work.block.span, 0)
    for index in range(first_tile, end_tile):
        prefetch_queries(job, work, tile_at(work, index), job.out, job.value_dim, 0)
        prefetch_queries(job, work, tile_at(work, index), job.t_out, job.value_dim, 0)


@helper
def _differentiate_twice(job: TangentJob, work: Workspace, index: int, extra: bool) -> None:
    tile = tile_at(work, index)
    _find_scores_and_tangents(job, work, index, extra)
    differentiate_weights_twice(job, work, tile)
    if map_of(job).d_rpb.given and not extra:
        add_to_entries(work, tile)
    differentiate_product_twice(job, work, tile)


neighborhood_tangents = walking_kernel(
    start_tangents, _find_tangents, _write_nothing_for_keys, finish_tangents, _prefetch_tile, _prefetch_results
)
neighborhood_hessian = walking_kernel(
    start_hessian, _differentiate_twice, end_block, finish_hessian, prefetch_saved, prefetch_gradients
)
