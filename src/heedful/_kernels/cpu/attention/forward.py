"""The tiled forward kernel. An item is a chunk of queries against all of its keys, or one split of them."""

from heedful._kernels.cpu.attention.blocks import select_block, select_slots, stage_block
from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.attention.scores import finish_scores
from heedful._kernels.cpu.attention.softmax import finish_tile, softmax_step, start_item
from heedful._kernels.cpu.attention.tiles import read_rows
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, kernel_over, tile_at
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.matmul import matmul
from heedful._kernels.cpu.simd.memory import Floats
from heedful._kernels.cpu.simd.rows import transpose
from heedful._kernels.cpu.simd.vectors import smaller
from heedful._kernels.cpu.target import PANEL


@helper
def score_tile(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Fill `work.scores`. The backward pass calls it too, and so gets the same bits."""
    keys = work.keys + work.first_slot * work.dim
    matmul(work.scores, PANEL, Floats(0), keys, work.dim, 1, tile.q, PANEL, work.seen, tile.width, job.dim)
    finish_scores(job, work, tile)


@helper
def _attend(job: AttentionJob, work: Workspace, item: int) -> None:
    start_item(job, work, item)
    for index in range(work.tile_count):
        tile = tile_at(work, index)
        read_rows(job, work, tile, work.rows, job.q, 0, job.dim, tile.scales)
        transpose(tile.q, PANEL, work.rows, work.dim, tile.count, job.dim)

    stride = work.value_dim
    for start in range(work.first_key, work.end_key, BLOCK_KEYS):
        select_block(job, work, start, smaller(start + BLOCK_KEYS, work.end_key))
        for index in range(work.tile_count):
            tile = tile_at(work, index)
            if select_slots(job, work, tile):
                stage_block(job, work)
                score_tile(job, work, tile)
                softmax_step(job, work, tile)
                values, weights = work.values + work.first_slot * stride, work.scores
                matmul(tile.sums, PANEL, work.keep, values, 1, stride, weights, PANEL, job.value_dim, tile.width, work.seen)

    for index in range(work.tile_count):
        tile = tile_at(work, index)
        transpose(work.rows, stride, tile.sums, PANEL, job.value_dim, tile.count)
        finish_tile(job, work, tile, work.rows, item)


attention_forward = kernel_over(_attend)
