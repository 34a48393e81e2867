"""The backward kernel. Each part of a problem has its own sums for the gradients of `rpb` and the extra keys."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.rows import fill, write_row
from heedful._cpu.simd.vectors import scatter_add, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.gradients import (
    add_slot_gradients,
    differentiate_weights,
    finish_tile,
    stage_with_gradients,
    start_tile,
)
from heedful._ops.attention.cpu.job import BackwardJob
from heedful._ops.attention.cpu.products import differentiate_product, multiply_scores
from heedful._ops.attention.cpu.workspace import Tile, Workspace, sample_address, tile_at
from heedful._ops.neighborhood.cpu.boxes import box_of, map_of, reach_at
from heedful._ops.neighborhood.cpu.halo import halo_size, hide_others
from heedful._ops.neighborhood.cpu.walk import prefetch_halo, prefetch_queries, walking_kernel


@helper
def add_to_entries(work: Workspace, tile: Tile) -> None:
    table, entries, gradients = box_of(work).d_rpb, box_of(work).pair_entries, work.d_scores
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            scatter_add(table, entries + index, gradients + index)


@helper
def write_entries(job: BackwardJob, work: Workspace) -> None:
    """Once for each box: a long sum of short ones has less rounding error."""
    box, stride, d_rpb = box_of(work), whole_vectors(map_of(job).entries), map_of(job).d_rpb
    for member in range(job.group):
        offset = (work.problem.kv_head * job.group + member) * d_rpb.head_stride + box.part * d_rpb.row_stride
        write_row(
            d_rpb,
            sample_address(job, work, d_rpb) + offset,
            box.d_rpb + member * stride,
            map_of(job).entries,
            1.0,
            True,
        )
    fill(box.d_rpb, box.spare_entry, 0.0)


@helper
def _differentiate(job: BackwardJob, work: Workspace, index: int, extra: bool) -> None:
    tile = tile_at(work, index)
    stage_with_gradients(
        job, work, map_of(job).extra_keys if extra else job.k, map_of(job).extra_values if extra else job.v
    )
    multiply_scores(job, work, tile)
    if not extra:
        hide_others(job, work, tile, reach_at(work, index))
    differentiate_weights(job, work, tile)
    if map_of(job).d_rpb.given and not extra:
        add_to_entries(work, tile)
    differentiate_product(job, work, tile)


@helper
def end_block(job: BackwardJob, work: Workspace, extra: bool) -> None:
    if extra:
        add_slot_gradients(
            job, work, map_of(job).d_extra_keys, map_of(job).d_extra_values, box_of(work).part * map_of(job).extra_count
        )
        return
    add_slot_gradients(job, work, job.d_k, job.d_v, box_of(work).gradient_row)
    if map_of(job).d_rpb.given and work.block.start + work.block.span == halo_size(box_of(work)):
        write_entries(job, work)


@inline
def prefetch_saved(job: BackwardJob, work: Workspace, tile: Tile, shift: int) -> None:
    prefetch_queries(job, work, tile, job.q, job.dim, shift)
    prefetch_queries(job, work, tile, job.out, job.value_dim, shift)
    prefetch_queries(job, work, tile, job.d_out, job.value_dim, shift)


@inline
def prefetch_gradients(job: BackwardJob, work: Workspace, start: int, first_tile: int, end_tile: int) -> None:
    prefetch_halo(job, work, job.d_k, job.d_v, start, box_of(work).gradient_row)
    for index in range(first_tile, end_tile):
        prefetch_queries(job, work, tile_at(work, index), job.d_q, job.dim, 0)


neighborhood_backward = walking_kernel(
    start_tile, _differentiate, end_block, finish_tile, prefetch_saved, prefetch_gradients
)
