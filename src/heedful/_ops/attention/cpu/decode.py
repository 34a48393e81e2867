"""The kernel for a few queries against a long cache, where reading the cache is the cost.

A handful of rows would leave most lanes of a panel idle, so both products come from `stream.py`. Scores still land in a
panel, and share all that follows with the forward kernel.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.vectors import load, smaller, splat, store
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.blocks import select_block
from heedful._ops.attention.cpu.job import STEP_KEYS, ForwardJob
from heedful._ops.attention.cpu.scores import finish_scores
from heedful._ops.attention.cpu.seeing import select_slots
from heedful._ops.attention.cpu.softmax import finish_tile, softmax_step, start_item
from heedful._ops.attention.cpu.stream import add_panel_sums, panel_dots
from heedful._ops.attention.cpu.tiles import read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, tile_at


@helper
def _rescale_sums(work: Workspace, tile: Tile) -> None:
    for lane in range(tile.count):
        if work.lanes.rescale[lane] != 1:
            for index in range(lane * work.value_dim, (lane + 1) * work.value_dim, LANES):
                store(tile.sums, index, load(tile.sums, index) * splat(work.lanes.rescale[lane]))


@inline
def weigh_scores(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    """Turn the products in `work.scores` into weights, and bring the tile's sums to their scale."""
    finish_scores(job, work, tile)
    softmax_step(job, work, tile)
    _rescale_sums(work, tile)


@helper
def _decode(job: ForwardJob, work: Workspace, item: int) -> None:
    start_item(job, work, item, 0)
    if work.chunk.tiles == 0:
        return
    tile = tile_at(work, 0)
    read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
    for start in range(work.chunk.first_key, work.chunk.end_key, STEP_KEYS):
        select_block(job, work, start, smaller(start + STEP_KEYS, work.chunk.end_key))
        if select_slots(job, work, tile):
            panel_dots(job, work, job.k, job.dim, tile.q, tile.count, work.scores)
            weigh_scores(job, work, tile)
            add_panel_sums(job, work, job.v, job.value_dim, tile.sums, tile.count, work.scores)
    finish_tile(job, work, tile, tile.sums, item)


attention_decode = kernel_over(_decode)
