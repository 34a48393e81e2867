"""The tiled forward kernel. An item is a chunk of queries against all of its keys, or one split of them."""

from heedful._kernels.cpu.attention.blocks import prefetch_keys, select_block, select_slots, stage_block
from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.attention.scores import finish_scores
from heedful._kernels.cpu.attention.softmax import finish_tile, select_item, softmax_step, start_item
from heedful._kernels.cpu.attention.tiles import prefetch_chunk, prefetch_pairs, read_rows
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, kernel_over, tile_at
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.matmul import matmul
from heedful._kernels.cpu.simd.memory import Floats
from heedful._kernels.cpu.simd.rows import transpose
from heedful._kernels.cpu.simd.vectors import smaller
from heedful._kernels.cpu.target import PANEL


@helper
def load_queries(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    read_rows(job, work, tile, work.rows, job.q, 0, job.dim, tile.scales)
    transpose(tile.q, PANEL, work.rows, work.dim, tile.count, job.dim)


@helper
def multiply_scores(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Fill `work.scores` with q . k. The backward pass calls it too, and so gets the same bits."""
    scores, keys, stride = work.scores, work.keys + work.first_slot * work.key_stride, work.key_stride
    matmul(scores, PANEL, Floats(0), keys, stride, 1, tile.q, PANEL, work.seen, tile.width, job.dim, work.ahead)


@helper
def add_values(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Weigh the seen values by the softmax of the final scores."""
    softmax_step(job, work, tile)
    weights, values, stride = work.scores, work.values + work.first_slot * work.value_stride, work.value_stride
    rows = job.value_dim
    matmul(tile.sums, PANEL, work.rescale, values, 1, stride, weights, PANEL, rows, tile.width, work.seen, work.ahead)


@helper
def write_results(job: AttentionJob, work: Workspace, tile: Tile, item: int) -> None:
    transpose(work.rows, work.value_dim, tile.sums, PANEL, job.value_dim, tile.count)
    finish_tile(job, work, tile, work.rows, item)


@helper
def _attend_chunk(job: AttentionJob, work: Workspace, item: int, repeat: int) -> None:
    start_item(job, work, item, repeat)
    prefetch_chunk(job, work, job.out, job.value_dim)
    for index in range(work.tile_count):
        load_queries(job, work, tile_at(work, index))
    for start in range(work.first_key, work.end_key, BLOCK_KEYS):
        end = smaller(start + BLOCK_KEYS, work.end_key)
        select_block(job, work, start, end)
        prefetch_keys(job, work, job.k, job.v, end, smaller(end + BLOCK_KEYS, work.end_key))
        for index in range(work.tile_count):
            tile = tile_at(work, index)
            if select_slots(job, work, tile):
                if job.bias.given:
                    prefetch_pairs(job, work, job.bias, index, end)
                stage_block(job, work, job.k, job.v)
                multiply_scores(job, work, tile)
                finish_scores(job, work, tile)
                add_values(job, work, tile)
    for index in range(work.tile_count):
        write_results(job, work, tile_at(work, index), item)


@helper
def _attend(job: AttentionJob, work: Workspace, item: int) -> None:
    if work.next_item >= 0:
        select_item(job, work, work.next_item, 0)
        prefetch_keys(job, work, job.k, job.v, work.first_key, smaller(work.first_key + BLOCK_KEYS, work.end_key))
        prefetch_chunk(job, work, job.q, job.dim)
    _attend_chunk(job, work, item, 0)
    repeat = 1
    while repeat * job.chunks * job.chunk_tiles * PANEL < work.row_count:  # only if the plan could not know the length
        _attend_chunk(job, work, item, repeat)
        repeat += 1


attention_forward = kernel_over(_attend)
