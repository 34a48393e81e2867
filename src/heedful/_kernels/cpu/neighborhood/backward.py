"""The backward kernel. Each part of a problem has its own sums for the gradients of `rpb` and the extra keys."""

from heedful._kernels.cpu.attention.forward import multiply_scores
from heedful._kernels.cpu.attention.gradients import (
    add_slot_gradients,
    differentiate_product,
    differentiate_weights,
    finish_tile,
    stage_with_gradients,
    start_tile,
)
from heedful._kernels.cpu.attention.job import AttentionJob
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, sample_address, tile_at
from heedful._kernels.cpu.neighborhood.boxes import box_of, reach_at
from heedful._kernels.cpu.neighborhood.halo import (
    halo_size,
    hide_others,
    pair_entries,
)
from heedful._kernels.cpu.neighborhood.walk import walking_kernel
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.rows import fill, write_row
from heedful._kernels.cpu.simd.vectors import scatter_add, whole_vectors
from heedful._kernels.cpu.target import LANES, PANEL


@helper
def _add_to_entries(work: Workspace, tile: Tile) -> None:
    table, entries, gradients = box_of(work).d_rpb, pair_entries(work), work.d_scores
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen * PANEL, PANEL):
            scatter_add(table, entries + index, gradients + index)


@helper
def _write_entries(job: AttentionJob, work: Workspace) -> None:
    """Once for each box: a long sum of short ones has less rounding error."""
    box, stride, d_rpb = box_of(work), whole_vectors(job.entries), job.d_rpb
    for member in range(job.group):
        offset = (work.kv_head * job.group + member) * d_rpb.head_stride + box.part * d_rpb.row_stride
        write_row(d_rpb, sample_address(job, work, d_rpb) + offset, box.d_rpb + member * stride, job.entries, 1.0, True)
    fill(box.d_rpb, box.spare_entry, 0.0)


@helper
def _differentiate(job: AttentionJob, work: Workspace, index: int, extra: bool) -> None:
    tile = tile_at(work, index)
    stage_with_gradients(job, work, job.extra_k if extra else job.k, job.extra_v if extra else job.v)
    multiply_scores(job, work, tile)
    if not extra:
        hide_others(job, work, tile, reach_at(work, index))
    differentiate_weights(job, work, tile)
    if job.d_rpb.given and not extra:
        _add_to_entries(work, tile)
    differentiate_product(job, work, tile)


@helper
def _end_block(job: AttentionJob, work: Workspace, extra: bool) -> None:
    if extra:
        add_slot_gradients(job, work, job.d_extra_k, job.d_extra_v, box_of(work).part * job.extra_count)
        return
    add_slot_gradients(job, work, job.d_k, job.d_v, 0)
    if job.d_rpb.given and work.block_start + work.block_span == halo_size(box_of(work)):
        _write_entries(job, work)


neighborhood_backward = walking_kernel(start_tile, _differentiate, _end_block, finish_tile)
