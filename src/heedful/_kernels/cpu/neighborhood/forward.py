"""The forward kernel."""

from heedful._kernels.cpu.attention.blocks import select_range, stage_block
from heedful._kernels.cpu.attention.forward import add_values, load_queries, multiply_scores, write_results
from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.attention.softmax import start_softmax
from heedful._kernels.cpu.attention.workspace import Workspace, tile_at
from heedful._kernels.cpu.neighborhood.boxes import box_of, kernel_over_boxes, reach_at
from heedful._kernels.cpu.neighborhood.halo import halo_size, hide_others, select_extra_block, select_halo_block
from heedful._kernels.cpu.simd.language import helper


@helper
def _attend_box(job: AttentionJob, work: Workspace) -> None:
    start_softmax(job, work, False)
    load_queries(job, work)
    for start in range(0, halo_size(box_of(work)), BLOCK_KEYS):
        select_halo_block(job, work, start)
        for index in range(work.tile_count):
            tile, reach = tile_at(work, index), reach_at(work, index)
            if select_range(work, reach.first, reach.end):
                stage_block(job, work, job.k, job.v)
                multiply_scores(job, work, tile)
                hide_others(job, work, tile, reach)
                add_values(job, work, tile)
    for start in range(0, job.extra_count, BLOCK_KEYS):
        select_extra_block(job, work, start)
        stage_block(job, work, job.extra_k, job.extra_v)
        for index in range(work.tile_count):
            multiply_scores(job, work, tile_at(work, index))
            add_values(job, work, tile_at(work, index))
    write_results(job, work, 0)


neighborhood_forward = kernel_over_boxes(_attend_box)
