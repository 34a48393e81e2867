"""The forward kernel."""

from heedful._cpu.compiler.language import helper, inline
from heedful._ops.attention.cpu.forward import write_results
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.products import add_values, load_queries, multiply_scores, stage_block
from heedful._ops.attention.cpu.softmax import start_softmax
from heedful._ops.attention.cpu.workspace import Tile, Workspace, tile_at
from heedful._ops.neighborhood.cpu.boxes import map_of, reach_at
from heedful._ops.neighborhood.cpu.halo import hide_others
from heedful._ops.neighborhood.cpu.walk import prefetch_queries, walking_kernel


@helper
def _start_tile(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    start_softmax(job, work, tile, False)
    load_queries(job, work, tile)


@helper
def _attend(job: ForwardJob, work: Workspace, index: int, extra: bool) -> None:
    tile = tile_at(work, index)
    stage_block(job, work, map_of(job).extra_keys if extra else job.k, map_of(job).extra_values if extra else job.v)
    multiply_scores(job, work, tile)
    if not extra:
        hide_others(job, work, tile, reach_at(work, index))
    add_values(job, work, tile)


@inline
def _end_block(job: ForwardJob, work: Workspace, extra: bool) -> None:
    """The forward pass writes nothing for keys."""


@inline
def _finish_tile(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    write_results(job, work, tile, 0)


@inline
def _prefetch_tile(job: ForwardJob, work: Workspace, tile: Tile, shift: int) -> None:
    prefetch_queries(job, work, tile, job.q, job.dim, shift)


@inline
def _prefetch_results(job: ForwardJob, work: Workspace, start: int, first_tile: int, end_tile: int) -> None:
    for index in range(first_tile, end_tile):
        prefetch_queries(job, work, tile_at(work, index), job.out, job.value_dim, 0)


neighborhood_forward = walking_kernel(_start_tile, _attend, _end_block, _finish_tile, _prefetch_tile, _prefetch_results)
