"""The online softmax: its start, one step per block, and the results. The forward and decoding kernels share it."""

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.simd.functions import INFINITY, LOWEST, exp, log
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.sharing import count_arrival
from heedful._cpu.simd.vectors import Vec, first_lane, fma, larger, load, maximum, smaller, splat, store
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.dropout import drop
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.tiles import deal_tiles, read_lanes, read_rows, select_chunk, write_lanes, write_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace, select_problem, tile_at


@helper
def select_item(job: ForwardJob, work: Workspace, item: int, repeat: int) -> None:
    """Select an item's problem, chunk and split of the keys. Each repeat of an item is `chunks` chunks further on."""
    split, chunk = item % job.splits, item // job.splits % job.chunks
    select_problem(job, work, item // (job.splits * job.chunks))
    select_chunk(job, work, (repeat + 1) * job.chunks - 1 - chunk)  # the last queries see most keys: start with them
    if job.splits > 1:
        share = (larger(work.chunk.end_key - work.chunk.first_key, 0) + job.splits - 1) // job.splits
        work.chunk.first_key += split * share
        work.chunk.end_key = smaller(work.chunk.end_key, work.chunk.first_key + share)


@helper
def start_softmax(job: ForwardJob, work: Workspace, tile: Tile, with_sinks: bool) -> None:
    fill(tile.sums, PANEL * work.value_dim, 0.0)
    if with_sinks:
        read_lanes(job, work, tile, tile.row_max, job.sinks, 0)
    else:
        fill(tile.row_max, tile.width, -INFINITY)
    for lane in range(0, tile.width, LANES):
        sink = load(tile.row_max, lane)
        row_max = maximum(sink, splat(LOWEST))  # a finite maximum: -inf minus -inf would be NaN
        store(tile.row_max, lane, row_max)
        store(tile.row_sum, lane, exp(sink - row_max))


@helper
def start_item(job: ForwardJob, work: Workspace, item: int, repeat: int) -> None:
    select_item(job, work, item, repeat)
    deal_tiles(job, work)
    for index in range(work.chunk.tiles):
        start_softmax(job, work, tile_at(work, index), job.sinks.given and item % job.splits == 0)


@inline
def largest_scores(work: Workspace, scores: Floats, least: Vec) -> Vec:
    """For one vector of a panel's lanes."""
    end, fours = work.seen.count * PANEL, work.seen.count // 4 * 4 * PANEL
    a = b = c = d = least  # four chains, to hide the latency of each
    for index in range(0, fours, 4 * PANEL):
        a, b = maximum(load(scores, index), a), maximum(load(scores, index + PANEL), b)
        c, d = maximum(load(scores, index + 2 * PANEL), c), maximum(load(scores, index + 3 * PANEL), d)
    for index in range(fours, end, PANEL):
        a = maximum(load(scores, index), a)
    return maximum(maximum(a, b), maximum(c, d))


@helper
def softmax_step(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    """Turn `work.scores` into weights, and put the factors that rescale the earlier sums in `work.lanes.rescale`."""
    end = work.seen.count * PANEL
    for lane in range(0, tile.width, LANES):
        scores, old_max = work.scores + lane, load(tile.row_max, lane)
        row_max, total = largest_scores(work, scores, old_max), splat(0.0)
        for index in range(0, end, PANEL):
            weight = exp(load(scores, index) - row_max)
            store(scores, index, weight)
            total = total + weight
        rescale = exp(old_max - row_max)
        store(work.lanes.rescale, lane, rescale)
        store(tile.row_max, lane, row_max)
        store(tile.row_sum, lane, fma(load(tile.row_sum, lane), rescale, total))
    if job.seeds.given:
        drop(job, work, tile, work.scores, work.scores)


@shared
def _merge_splits(job: ForwardJob, work: Workspace, tile: Tile, sums: Floats, item: int) -> bool:
    """Leave this split's partial result. The last split to arrive merges them all, in order, and returns true."""
    width, item_bytes, row_bytes = work.value_dim, job.partials.head_stride, job.partials.row_stride
    for lane in range(tile.count):
        partial = Floats(job.partials.address + item * item_bytes + lane * row_bytes)
        for column in range(0, width, LANES):
            store(partial, column, load(sums, lane * width + column))
        partial[width], partial[width + 1] = tile.row_max[lane], tile.row_sum[lane]
    if count_arrival(Longs(job.arrivals.address) + item // job.splits) < job.splits - 1:
        return False
    Longs(job.arrivals.address)[item // job.splits] = 0  # for a later stage

    fill(sums, tile.count * width, 0.0)
    for lane in range(tile.count):
        row, row_max, total = sums + lane * width, splat(LOWEST), splat(0.0)
        for split in range(item - item % job.splits, item - item % job.splits + job.splits):
            partial = Floats(job.partials.address + split * item_bytes + lane * row_bytes)
            new_max = maximum(splat(partial[width]), row_max)
            rescale, weight = exp(row_max - new_max), exp(splat(partial[width]) - new_max)
            row_max, total = new_max, fma(total, rescale, splat(partial[width + 1]) * weight)
            for column in range(0, width, LANES):
                store(row, column, fma(load(row, column), rescale, load(partial, column) * weight))
        tile.row_max[lane], tile.row_sum[lane] = first_lane(row_max), first_lane(total)
    return True


@shared
def _merge_earlier(job: ForwardJob, work: Workspace, tile: Tile, sums: Floats) -> None:
    lse, rows, width = work.lanes.outgoing, work.block.spare, work.value_dim
    read_lanes(job, work, tile, lse, job.earlier_lse, 0)
    for lane in range(0, tile.width, LANES):
        row_max = maximum(load(lse, lane), load(tile.row_max, lane))
        rescale, weight = exp(load(tile.row_max, lane) - row_max), exp(load(lse, lane) - row_max)
        store(tile.row_max, lane, row_max)
        store(tile.row_sum, lane, fma(load(tile.row_sum, lane), rescale, weight))
        store(work.lanes.rescale, lane, rescale)
        store(work.lanes.dots, lane, weight)
    read_rows(job, work, tile, rows, job.earlier_out, 0, job.value_dim, work.lanes.dots)
    for lane in range(tile.count):
        if work.lanes.dots[lane] != 0:  # or else the row may never have been written
            for index in range(lane * width, (lane + 1) * width, LANES):
                store(sums, index, fma(load(sums, index), splat(work.lanes.rescale[lane]), load(rows, index)))


@helper
def finish_tile(job: ForwardJob, work: Workspace, tile: Tile, sums: Floats, item: int) -> None:
    """Write the tile's results, from its weighted values laid out in rows."""
    if job.splits > 1 and not _merge_splits(job, work, tile, sums, item):
        return
    if job.earlier_out.given:
        _merge_earlier(job, work, tile, sums)
    for lane in range(0, tile.width, LANES):
        store(work.lanes.out_scales, lane, splat(job.keep_scale) / load(tile.row_sum, lane))
    for lane in range(tile.count):
        if tile.row_sum[lane] == 0:  # it saw no key
            fill(sums + lane * work.value_dim, work.value_dim, 0.0)
            work.lanes.out_scales[lane] = 0.0
    write_rows(job, work, tile, job.out, 0, job.value_dim, sums, work.lanes.out_scales, False)
    if job.stats.given:
        write_lanes(job, work, tile, job.stats, 0, tile.row_max)
        write_lanes(job, work, tile, job.stats, 1, tile.row_sum)
    if job.lse.given:
        for lane in range(0, tile.width, LANES):
            store(work.lanes.outgoing, lane, load(tile.row_max, lane) + log(load(tile.row_sum, lane)))
        write_lanes(job, work, tile, job.lse, 0, work.lanes.outgoing)
