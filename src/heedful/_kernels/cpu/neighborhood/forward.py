"""The forward kernel."""

from heedful._kernels.cpu.attention.blocks import stage_block
from heedful._kernels.cpu.attention.forward import add_values, load_queries, multiply_scores, write_results
from heedful._kernels.cpu.attention.job import AttentionJob
from heedful._kernels.cpu.attention.softmax import start_softmax
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, tile_at
from heedful._kernels.cpu.neighborhood.boxes import reach_at
from heedful._kernels.cpu.neighborhood.halo import hide_others
from heedful._kernels.cpu.neighborhood.walk import walking_kernel
from heedful._kernels.cpu.simd.language import helper, inline


@helper
def _start_tile(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    start_softmax(job, work, tile, False)
    load_queries(job, work, tile)


@helper
def _attend(job: AttentionJob, work: Workspace, index: int, extra: bool) -> None:
    tile = tile_at(work, index)
    stage_block(job, work, job.extra_k if extra else job.k, job.extra_v if extra else job.v)
    multiply_scores(job, work, tile)
    if not extra:
        hide_others(job, work, tile, reach_at(work, index))
    add_values(job, work, tile)


@inline
def _end_block(job: AttentionJob, work: Workspace, extra: bool) -> None:
    """The forward pass writes nothing for keys."""


@inline
def _finish_tile(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    write_results(job, work, tile, 0)


neighborhood_forward = walking_kernel(_start_tile, _attend, _end_block, _finish_tile)
