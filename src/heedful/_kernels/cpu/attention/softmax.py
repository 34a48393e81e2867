"""The online softmax: its start, one step per block, and the results. The forward and decoding kernels share it."""

from heedful._kernels.cpu.attention.dropout import drop
from heedful._kernels.cpu.attention.job import AttentionJob
from heedful._kernels.cpu.attention.tiles import deal_tiles, read_lanes, select_chunk, write_lanes, write_rows
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, select_problem, tile_at
from heedful._kernels.cpu.simd.functions import INFINITY, LOWEST, exp, log
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.memory import Floats, Longs, count_arrival
from heedful._kernels.cpu.simd.rows import fill
from heedful._kernels.cpu.simd.vectors import first_lane, fma, larger, load, maximum, smaller, splat, store
from heedful._kernels.cpu.target import LANES, PANEL


@helper
def select_item(job: AttentionJob, work: Workspace, item: int, lap: int) -> None:
    """Select an item's problem, chunk and split of the keys. Each lap takes the next `chunks` chunks."""
    split, chunk = item % job.splits, item // job.splits % job.chunks
    select_problem(job, work, item // (job.splits * job.chunks))
    select_chunk(job, work, (lap + 1) * job.chunks - 1 - chunk)  # the last queries see most keys: start with them
    if job.splits > 1:
        share = (larger(work.end_key - work.first_key, 0) + job.splits - 1) // job.splits
        work.first_key += split * share
        work.end_key = smaller(work.end_key, work.first_key + share)


@helper
def start_softmax(job: AttentionJob, work: Workspace, tile: Tile, with_sinks: bool) -> None:
    fill(tile.sums, PANEL * work.value_dim, 0.0)
    if with_sinks:
        read_lanes(job, work, tile, tile.peaks, job.sinks, 0)
    else:
        fill(tile.peaks, tile.width, -INFINITY)
    for lane in range(0, tile.width, LANES):
        sink = load(tile.peaks, lane)
        peak = maximum(sink, splat(LOWEST))  # a finite peak: -inf minus -inf would be NaN
        store(tile.peaks, lane, peak)
        store(tile.totals, lane, exp(sink - peak))


@helper
def start_item(job: AttentionJob, work: Workspace, item: int, lap: int) -> None:
    select_item(job, work, item, lap)
    deal_tiles(job, work)
    for index in range(work.tile_count):
        start_softmax(job, work, tile_at(work, index), job.sinks.given and item % job.splits == 0)


@helper
def softmax_step(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Turn `work.scores` into weights, and put the factors that rescale the earlier sums in `work.keep`."""
    end = work.seen * PANEL
    fours = work.seen // 4 * 4 * PANEL
    for lane in range(0, tile.width, LANES):
        scores, old_peak = work.scores + lane, load(tile.peaks, lane)
        a = b = c = d = old_peak  # four chains, to hide the latency of each
        for index in range(0, fours, 4 * PANEL):
            a, b = maximum(load(scores, index), a), maximum(load(scores, index + PANEL), b)
            c, d = maximum(load(scores, index + 2 * PANEL), c), maximum(load(scores, index + 3 * PANEL), d)
        for index in range(fours, end, PANEL):
            a = maximum(load(scores, index), a)
        peak, total = maximum(maximum(a, b), maximum(c, d)), splat(0.0)
        for index in range(0, end, PANEL):
            weight = exp(load(scores, index) - peak)
            store(scores, index, weight)
            total = total + weight
        keep = exp(old_peak - peak)
        store(work.keep, lane, keep)
        store(tile.peaks, lane, peak)
        store(tile.totals, lane, fma(load(tile.totals, lane), keep, total))
    if job.seeds.given:
        drop(job, work, tile, work.scores, work.scores)


@helper
def _merge_splits(job: AttentionJob, work: Workspace, tile: Tile, sums: Floats, item: int) -> bool:
    """Leave this split's partial result. The last split to arrive merges them all, in order, and returns true."""
    width, item_bytes, row_bytes = work.value_dim, job.partials.head_stride, job.partials.row_stride
    for lane in range(tile.count):
        partial = Floats(job.partials.address + item * item_bytes + lane * row_bytes)
        for column in range(0, width, LANES):
            store(partial, column, load(sums, lane * width + column))
        partial[width], partial[width + 1] = tile.peaks[lane], tile.totals[lane]
    if count_arrival(Longs(job.arrivals.address) + item // job.splits) < job.splits - 1:
        return False

    fill(sums, tile.count * width, 0.0)
    for lane in range(tile.count):
        row, peak, total = sums + lane * width, splat(LOWEST), splat(0.0)
        for split in range(item - item % job.splits, item - item % job.splits + job.splits):
            partial = Floats(job.partials.address + split * item_bytes + lane * row_bytes)
            new_peak = maximum(splat(partial[width]), peak)
            keep, weight = exp(peak - new_peak), exp(splat(partial[width]) - new_peak)
            peak, total = new_peak, fma(total, keep, splat(partial[width + 1]) * weight)
            for column in range(0, width, LANES):
                store(row, column, fma(load(row, column), keep, load(partial, column) * weight))
        tile.peaks[lane], tile.totals[lane] = first_lane(peak), first_lane(total)
    return True


@helper
def finish_tile(job: AttentionJob, work: Workspace, tile: Tile, sums: Floats, item: int) -> None:
    """Write the tile's results, from its weighted values laid out in rows."""
    if job.splits > 1 and not _merge_splits(job, work, tile, sums, item):
        return
    for lane in range(0, tile.width, LANES):
        store(work.keep, lane, splat(job.keep_scale) / load(tile.totals, lane))
    for lane in range(tile.count):
        if tile.totals[lane] == 0:  # it saw no key
            fill(sums + lane * work.value_dim, work.value_dim, 0.0)
            work.keep[lane] = 0.0
    write_rows(job, work, tile, job.out, 0, job.value_dim, sums, work.keep, False)
    if job.stats.given:
        write_lanes(job, work, tile, job.stats, 0, tile.peaks)
        write_lanes(job, work, tile, job.stats, 1, tile.totals)
    if job.lse.given:
        for lane in range(0, tile.width, LANES):
            store(work.keep, lane, load(tile.peaks, lane) + log(load(tile.totals, lane)))
        write_lanes(job, work, tile, job.lse, 0, work.keep)
