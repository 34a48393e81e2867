"""The order of work within a box, which is the same forward and backward.

Tiles start just before their first block and finish after their last, and each block prefetches the rows of the next.
Those lie far apart in a map, and waiting for them would take longer than the products do.
"""

from collections.abc import Callable

from heedful._kernels.cpu.attention.blocks import keys_address, select_range
from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.attention.tiles import row_offset, rows_address
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, tile_at
from heedful._kernels.cpu.jobs import Operand, Queue
from heedful._kernels.cpu.neighborhood.boxes import axis_at, box_of, kernel_over_boxes, reach_at, token_offset
from heedful._kernels.cpu.neighborhood.halo import halo_run, halo_size, select_extra_block, select_halo_block
from heedful._kernels.cpu.simd.dtypes import element_bytes
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.lookahead import prefetch_rows
from heedful._kernels.cpu.simd.vectors import smaller

TileStep = Callable[[AttentionJob, Workspace, Tile], None]


@helper
def _prefetch_queries(job: AttentionJob, work: Workspace, tile: Tile, operand: Operand, count: int, shift: int) -> None:
    if operand.given:
        address, size = (
            rows_address(job, work, operand) + shift * operand.row_stride,
            count * element_bytes(operand.dtype),
        )
        for lane in range(tile.count):
            prefetch_rows(work.ahead, address + row_offset(operand, tile, lane), 1, 0, size)


@helper
def _prefetch_keys(job: AttentionJob, work: Workspace, keys: Operand, values: Operand, start: int, shift: int) -> None:
    """Prefetch the halo's block at `start`, moved on by `shift` tokens."""
    box, step = box_of(work), axis_at(job, job.axis_count - 1).dilation
    key_rows, value_rows = keys_address(job, work, keys), keys_address(job, work, values)
    key_size, value_size = job.dim * element_bytes(keys.dtype), job.value_dim * element_bytes(values.dtype)
    end = smaller(start + BLOCK_KEYS, halo_size(box))
    while start < end:
        x, y, z, run = halo_run(job, box, start, end)
        token = shift + token_offset(job, box, 0, x) + token_offset(job, box, 1, y) + token_offset(job, box, 2, z)
        prefetch_rows(work.ahead, value_rows + token * values.row_stride, run, step * values.row_stride, value_size)
        prefetch_rows(work.ahead, key_rows + token * keys.row_stride, run, step * keys.row_stride, key_size)
        start += run


@helper
def _tiles_before(work: Workspace, index: int, end: int) -> int:
    """How many tiles have a key before `end`, given that `index` do."""
    while index < work.tile_count and reach_at(work, index).first < end:
        index += 1
    return index


@helper
def _prefetch_next(job: AttentionJob, work: Workspace, start: int, started: int, finished: int) -> None:
    """Prefetch what the end of the block at `start` writes, and what the next block reads."""
    box, end, shift, backward = box_of(work), start + BLOCK_KEYS, 0, job.d_out.given
    work.ahead.count = 0
    if end >= halo_size(box):
        end, started, shift = 0, 0, box.next_box
    for index in range(started, _tiles_before(work, started, end + BLOCK_KEYS)):
        _prefetch_queries(job, work, tile_at(work, index), job.q, job.dim, shift)
        if backward:
            _prefetch_queries(job, work, tile_at(work, index), job.out, job.value_dim, shift)
            _prefetch_queries(job, work, tile_at(work, index), job.d_out, job.value_dim, shift)
    _prefetch_keys(job, work, job.k, job.v, end, shift)
    if backward:
        _prefetch_keys(job, work, job.d_k, job.d_v, start, 0)
    results, count = (job.d_q, job.dim) if backward else (job.out, job.value_dim)
    while finished < work.tile_count and reach_at(work, finished).end <= start + BLOCK_KEYS:
        _prefetch_queries(job, work, tile_at(work, finished), results, count, 0)
        finished += 1


def walking_kernel(
    start_tile: TileStep,
    run_tile: Callable[[AttentionJob, Workspace, int, bool], None],
    end_block: Callable[[AttentionJob, Workspace, bool], None],
    finish_tile: TileStep,
) -> Callable[[Queue, AttentionJob], None]:
    """`run_tile` gets a tile's index. It and `end_block` are told whether the block holds extra keys."""

    @helper
    def run_box(job: AttentionJob, work: Workspace) -> None:
        started, finished = work.tile_count if job.extra_count else 0, 0
        for index in range(started):
            start_tile(job, work, tile_at(work, index))
        for start in range(0, job.extra_count, BLOCK_KEYS):
            select_extra_block(job, work, start)
            for index in range(work.tile_count):
                run_tile(job, work, index, True)
            end_block(job, work, True)

        for start in range(0, halo_size(box_of(work)), BLOCK_KEYS):
            select_halo_block(job, work, start)
            for index in range(started, _tiles_before(work, started, start + BLOCK_KEYS)):
                start_tile(job, work, tile_at(work, index))
                started += 1
            _prefetch_next(job, work, start, started, finished)
            for index in range(finished, started):
                if select_range(work, reach_at(work, index).first, reach_at(work, index).end):
                    run_tile(job, work, index, False)
            end_block(job, work, False)
            while finished < started and reach_at(work, finished).end <= start + BLOCK_KEYS:
                finish_tile(job, work, tile_at(work, finished))
                finished += 1

    return kernel_over_boxes(run_box)
