"""The kernel for a few queries against a long cache, where reading the cache is the cost.

A handful of rows would leave most lanes of a panel idle. So both products come from `stream.py`, and the softmax has
the keys along the lanes. An item has `chunk_tiles` heads, each with a tile; several only if they see the same keys.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.dtypes import read_element
from heedful._cpu.simd.functions import INFINITY, exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, read_row, transpose
from heedful._cpu.simd.vectors import (
    first_lane,
    lane_maximum,
    lane_sum,
    load,
    load_words,
    maximum,
    select,
    smaller,
    splat,
    splat_word,
    store,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import select_block
from heedful._ops.attention.cpu.dropout import drop_along_keys
from heedful._ops.attention.cpu.job import BLOCK_KEYS, DECODE_ROWS, PAIRS_STRIDE, AttentionJob, ForwardJob
from heedful._ops.attention.cpu.scores import finish_scores
from heedful._ops.attention.cpu.seeing import select_slots
from heedful._ops.attention.cpu.softmax import finish_tile, select_item, start_softmax
from heedful._ops.attention.cpu.stream import Few, add_weighted_rows, find_dots
from heedful._ops.attention.cpu.tiles import fill_tile, read_rows, row_offset, rows_address
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, tile_at


@inline
def _scores_bytes(job: AttentionJob) -> int:
    """Transposing takes whole vectors of rows."""
    return 4 * PAIRS_STRIDE * (job.chunk_tiles * DECODE_ROWS + LANES)


@helper
def add_bias(job: AttentionJob, work: Workspace, tile: Tile, row: int, scores: Floats) -> None:
    keys, seen, bias = work.block.slot_keys + work.seen.first, work.seen.count, job.bias
    address = rows_address(job, work, bias) + row_offset(bias, tile, row)
    if keys[seen - 1] - keys[0] < seen:
        read_row(work.pairs, bias, address + keys[0] * bias.column_stride, seen, 1.0)
    else:
        for slot in range(seen):
            work.pairs[slot] = first_lane(read_element(address + keys[slot] * bias.column_stride, bias.dtype))
    for slot in range(0, seen, LANES):
        term = load(work.pairs, slot)
        store(scores, slot, select(term == splat(-INFINITY), term, load(scores, slot) + term))


@inline
def _hide_outside_window(work: Workspace, query: int, scores: Floats) -> None:
    keys, width = work.block.slot_keys + work.seen.first, splat_word(work.problem.highest - work.problem.lowest + 1)
    for slot in range(0, work.seen.count, LANES):
        is_inside = load_words(keys, slot) - splat_word(query + work.problem.lowest) < width
        store(scores, slot, select(is_inside, load(scores, slot), splat(-INFINITY)))


@helper
def _finish_in_panel(job: ForwardJob, work: Workspace, tile: Tile, scores: Floats) -> None:
    """For the options that only the tiled kernel's code knows."""
    transpose(work.scores, PANEL, scores, PAIRS_STRIDE, tile.count, work.seen.count)
    finish_scores(job, work, tile)
    transpose(work.d_scores, PAIRS_STRIDE, work.scores, PANEL, work.seen.count, tile.count)
    for index in range(0, tile.count * PAIRS_STRIDE, LANES):
        store(scores, index, load(work.d_scores, index))


@inline
def _weigh_row(work: Workspace, tile: Tile, row: int, scores: Floats) -> None:
    """One step of the online softmax. Zeros follow the weights."""
    row_max = old_max = splat(tile.row_max[row])
    store(scores, work.seen.count, splat(-INFINITY))
    for slot in range(0, work.seen.count, LANES):
        row_max = maximum(load(scores, slot), row_max)
    row_max, total = splat(lane_maximum(row_max)), splat(0.0)
    for slot in range(0, work.seen.count, LANES):
        weights = exp(load(scores, slot) - row_max)
        store(scores, slot, weights)
        total = total + weights
    rescale = exp(old_max - row_max)
    for index in range(row * work.value_dim, (row + 1) * work.value_dim, LANES):
        store(tile.sums, index, load(tile.sums, index) * rescale)
    tile.row_max[row], tile.row_sum[row] = (
        first_lane(row_max),
        tile.row_sum[row] * first_lane(rescale) + lane_sum(total),
    )


@helper
def _weigh_scores(job: ForwardJob, work: Workspace, tile: Tile, scores: Floats) -> None:
    needs_panel = (
        job.softcap != 0 or job.alibi.given or work.seen.partly_masked or job.blocks.given or job.score_floats.given
    )
    if needs_panel:
        _finish_in_panel(job, work, tile, scores)
    for row in range(tile.count):
        own = scores + row * PAIRS_STRIDE
        if job.bias.given and not needs_panel:
            add_bias(job, work, tile, row, own)
        if tile.count > job.group and not needs_panel:
            _hide_outside_window(work, tile.queries[row], own)
        _weigh_row(work, tile, row, own)
        if job.seeds.given:
            drop_along_keys(job, work, tile.hashes[row], own)


@inline
def _item_of_head(job: ForwardJob, item: int, head: int) -> int:
    """The number that this head's part of the item would have, with one head to an item."""
    return (item // job.splits * job.chunk_tiles + head) * job.splits + item % job.splits


@helper
def _decode(job: ForwardJob, work: Workspace, item: int) -> None:
    select_item(job, work, _item_of_head(job, item, 0), 0)
    heads, rows, first, scores = job.chunk_tiles, work.chunk.rows, tile_at(work, 0), Floats(work.extension)
    if rows == 0:
        return
    for head in range(heads):
        tile = tile_at(work, head)
        work.problem.kv_head += head
        fill_tile(job, work, tile, 0, rows)
        work.problem.kv_head -= head
        start_softmax(job, work, tile, job.sinks.given and item % job.splits == 0)
        read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
        fill(tile.q + rows * work.dim, -rows % 4 * work.dim, 0.0)  # junk could be denormal, and slow
    for start in range(work.chunk.first_key, work.chunk.end_key, BLOCK_KEYS):
        select_block(job, work, start, smaller(start + BLOCK_KEYS, work.chunk.end_key))
        if select_slots(job, work, first):
            find_dots(job, work, job.k, job.dim, Few(first.q, scores, rows, heads))
            for head in range(heads):
                _weigh_scores(job, work, tile_at(work, head), scores + head * rows * PAIRS_STRIDE)
            add_weighted_rows(job, work, job.v, job.value_dim, Few(first.sums, scores, rows, heads))
    for head in range(heads):
        tile = tile_at(work, head)
        finish_tile(job, work, tile, tile.sums, _item_of_head(job, item, head))


attention_decode = kernel_over(_decode, _scores_bytes)
