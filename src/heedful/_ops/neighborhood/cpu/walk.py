"""The order of work within a box, which is the same forward and backward.

Tiles start just before their first block and finish after their last, and each block prefetches the rows of the next.
Those lie far apart in a map, and waiting for them would take longer than the products do.
"""

from collections.abc import Callable

from heedful._cpu.compiler.language import helper, typed_like
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena
from heedful._cpu.simd.dtypes import element_bytes
from heedful._cpu.simd.lookahead import prefetch_rows
from heedful._cpu.simd.vectors import smaller
from heedful._ops.attention.cpu.blocks import keys_address, select_range
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob
from heedful._ops.attention.cpu.tiles import row_offset, rows_address
from heedful._ops.attention.cpu.workspace import AnyJob, Tile, Workspace, tile_at
from heedful._ops.neighborhood.cpu.boxes import axis_at, box_of, kernel_over_boxes, map_of, reach_at, token_offset
from heedful._ops.neighborhood.cpu.halo import halo_run, halo_size, select_extra_block, select_halo_block


@helper
def prefetch_queries(job: AttentionJob, work: Workspace, tile: Tile, operand: Operand, count: int, shift: int) -> None:
    if operand.given:
        address, size = (
            rows_address(job, work, operand) + shift * operand.row_stride,
            count * element_bytes(operand.dtype),
        )
        for lane in range(tile.count):
            prefetch_rows(work.ahead, address + row_offset(operand, tile, lane), 1, 0, size)


@helper
def prefetch_halo(job: AttentionJob, work: Workspace, keys: Operand, values: Operand, start: int, shift: int) -> None:
    """Prefetch the halo's block at `start`, moved on by `shift` tokens."""
    box, step = box_of(work), axis_at(job, map_of(job).axis_count - 1).dilation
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
    while index < work.chunk.tiles and reach_at(work, index).first < end:
        index += 1
    return index


@helper
def _tiles_done_by(work: Workspace, index: int, end: int) -> int:
    """How many tiles have no key from `end` on, given that `index` have none."""
    while index < work.chunk.tiles and reach_at(work, index).end <= end:
        index += 1
    return index


def walking_kernel(
    start_tile: Callable[[AnyJob, Workspace, Tile], None],
    run_tile: Callable[[AnyJob, Workspace, int, bool], None],
    end_block: Callable[[AnyJob, Workspace, bool], None],
    finish_tile: Callable[[AnyJob, Workspace, Tile], None],
    prefetch_tile: Callable[[AnyJob, Workspace, Tile, int], None],
    prefetch_results: Callable[[AnyJob, Workspace, int, int, int], None],
) -> Callable[[Queue, AnyJob, Arena], None]:
    """`run_tile` gets a tile's index. It and `end_block` are told whether the block holds extra keys.

    `prefetch_tile` asks for a tile's inputs, moved on by some tokens. `prefetch_results` asks for what is written after
    the block at some key, when a range of tiles finishes.
    """

    @helper
    @typed_like(run_tile)
    def prefetch_next(job: AnyJob, work: Workspace, start: int, started: int, finished: int) -> None:
        box, end, shift = box_of(work), start + BLOCK_KEYS, 0
        work.ahead.count = 0
        if end >= halo_size(box):
            end, started, shift = 0, 0, box.next_box
        for index in range(started, _tiles_before(work, started, end + BLOCK_KEYS)):
            prefetch_tile(job, work, tile_at(work, index), shift)
        prefetch_halo(job, work, job.k, job.v, end, shift)
        prefetch_results(job, work, start, finished, _tiles_done_by(work, finished, start + BLOCK_KEYS))

    @helper
    @typed_like(run_tile)
    def run_box(job: AnyJob, work: Workspace) -> None:
        started, finished = work.chunk.tiles if map_of(job).extra_count else 0, 0
        for index in range(started):
            start_tile(job, work, tile_at(work, index))
        for start in range(0, map_of(job).extra_count, BLOCK_KEYS):
            select_extra_block(job, work, start)
            for index in range(work.chunk.tiles):
                run_tile(job, work, index, True)
            end_block(job, work, True)

        for start in range(0, halo_size(box_of(work)), BLOCK_KEYS):
            select_halo_block(job, work, start)
            for index in range(started, _tiles_before(work, started, start + BLOCK_KEYS)):
                start_tile(job, work, tile_at(work, index))
                started += 1
            prefetch_next(job, work, start, started, finished)
            for index in range(finished, started):
                if select_range(work, reach_at(work, index).first, reach_at(work, index).end):
                    run_tile(job, work, index, False)
            end_block(job, work, False)
            while finished < started and reach_at(work, finished).end <= start + BLOCK_KEYS:
                finish_tile(job, work, tile_at(work, finished))
                finished += 1

    return kernel_over_boxes(run_box)
