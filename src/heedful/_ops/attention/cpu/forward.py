"""The tiled forward kernel. An item is a chunk of queries against all of its keys, or one split of them."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.simd.rows import transpose
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu.block_states import next_live_key
from heedful._ops.attention.cpu.blocks import select_block
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.products import (
    add_values,
    end_of_block,
    finish_sums,
    load_queries,
    multiply_scores,
    prefetch_block,
    stage_block,
)
from heedful._ops.attention.cpu.scores import finish_scores
from heedful._ops.attention.cpu.seeing import select_slots
from heedful._ops.attention.cpu.softmax import finish_tile, select_item, start_item
from heedful._ops.attention.cpu.tiles import prefetch_chunk, prefetch_pairs
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, tile_at


@helper
def write_results(job: ForwardJob, work: Workspace, tile: Tile, item: int) -> None:
    transpose(work.rows, work.value_dim, tile.sums, PANEL, job.value_dim, tile.count)
    finish_sums(job, work, tile, work.rows)
    finish_tile(job, work, tile, work.rows, item)


@helper
def _attend_chunk(job: ForwardJob, work: Workspace, item: int, repeat: int) -> None:
    start_item(job, work, item, repeat)
    prefetch_chunk(job, work, job.out, job.value_dim)
    for index in range(work.chunk.tiles):
        load_queries(job, work, tile_at(work, index))
    start = work.chunk.first_key
    while start < work.chunk.end_key:
        end = end_of_block(job, work, start)
        select_block(job, work, start, end)
        start = next_live_key(job, work, end)
        prefetch_block(job, work, start)
        for index in range(work.chunk.tiles):
            tile = tile_at(work, index)
            if select_slots(job, work, tile):
                if job.bias.given:
                    prefetch_pairs(job, work, job.bias, index, start)
                stage_block(job, work, job.k, job.v)
                multiply_scores(job, work, tile)
                finish_scores(job, work, tile)
                add_values(job, work, tile)
    for index in range(work.chunk.tiles):
        write_results(job, work, tile_at(work, index), item)


@helper
def _attend(job: ForwardJob, work: Workspace, item: int) -> None:
    if work.next_item >= 0:
        select_item(job, work, work.next_item, 0)
        prefetch_block(job, work, work.chunk.first_key)
        prefetch_chunk(job, work, job.q, job.dim)
    _attend_chunk(job, work, item, 0)
    repeat = 1
    while (
        repeat * job.chunks * job.chunk_tiles * PANEL < work.problem.row_count
    ):  # only if the plan could not know the length
        _attend_chunk(job, work, item, repeat)
        repeat += 1


attention_forward = kernel_over(_attend)
