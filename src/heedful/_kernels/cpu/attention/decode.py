"""The kernel for a few queries against a long cache, where reading the cache is the cost.

A handful of rows would leave most lanes of a panel idle, so both products come from `stream.py`. Scores still land in a
panel, and share all that follows with the forward kernel.
"""

from heedful._kernels.cpu.attention.blocks import select_block, select_slots
from heedful._kernels.cpu.attention.job import AttentionJob
from heedful._kernels.cpu.attention.scores import finish_scores
from heedful._kernels.cpu.attention.softmax import finish_tile, softmax_step, start_item
from heedful._kernels.cpu.attention.stream import add_panel_sums, panel_dots
from heedful._kernels.cpu.attention.tiles import read_rows
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, kernel_over, tile_at
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.vectors import load, smaller, splat, store
from heedful._kernels.cpu.target import LANES

_STEP_KEYS = 32


@helper
def _rescale_sums(work: Workspace, tile: Tile) -> None:
    for lane in range(tile.count):
        if work.rescale[lane] != 1:
            for index in range(lane * work.value_dim, (lane + 1) * work.value_dim, LANES):
                store(tile.sums, index, load(tile.sums, index) * splat(work.rescale[lane]))


@helper
def _decode(job: AttentionJob, work: Workspace, item: int) -> None:
    start_item(job, work, item, 0)
    if work.tile_count == 0:
        return
    tile = tile_at(work, 0)
    read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
    for start in range(work.first_key, work.end_key, _STEP_KEYS):
        select_block(job, work, start, smaller(start + _STEP_KEYS, work.end_key))
        if select_slots(job, work, tile):
            panel_dots(job, work, job.k, job.dim, tile.q, tile.count, work.scores)
            finish_scores(job, work, tile)
            softmax_step(job, work, tile)
            _rescale_sums(work, tile)
            add_panel_sums(job, work, job.v, job.value_dim, tile.sums, tile.count, work.scores)
    finish_tile(job, work, tile, tile.sums, item)


attention_decode = kernel_over(_decode)
