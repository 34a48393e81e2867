"""What a tile sees of a block, under its window and its mask, dense or in blocks."""

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import transpose
from heedful._cpu.simd.vectors import all_lanes, larger, load, select, smaller, splat, store, store_sums, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.block_states import FULL, PARTIAL, live_keys, state_of, states_of
from heedful._ops.attention.cpu.blocks import seen_span, select_range
from heedful._ops.attention.cpu.calling import call_mask_routine
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.tiles import read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@shared
def _read_mask(job: AttentionJob, work: Workspace, tile: Tile) -> bool:
    """Tell whether `mask` lets anything through. If it also hides something, leave it in `work.pairs`."""
    first, span = seen_span(work)
    read_rows(job, work, tile, work.rows, job.mask, first, span, work.ones)
    rows, counts = work.rows, splat(0.0)
    for index in range(0, tile.count * whole_vectors(span), LANES):
        counts = counts + load(rows, index)
    store_sums(work.lanes.sums, counts, counts, counts, counts)
    allowed = work.lanes.sums[0]
    work.seen.partly_masked = 0 < allowed < tile.count * span
    if work.seen.partly_masked:
        transpose(work.pairs, PANEL, rows, whole_vectors(span), tile.count, span)
    return allowed > 0


@helper
def _overrule(job: AttentionJob, work: Workspace, tile: Tile, column: int) -> None:
    """In an empty or a full cell the summary decides, since in PyTorch's masks the function may disagree with it."""
    verdicts, before, start = work.lanes.outgoing, work.block.slots_before, work.block.start
    for lane in range(tile.width):
        state = state_of(job, work, tile.heads[lane], tile.queries[lane] // job.cell_queries, column)
        verdicts[lane] = -1.0 if state == PARTIAL else 1.0 if state == FULL else 0.0
    first = before[larger(column * job.cell_keys - start, 0)] - work.seen.first
    end = before[smaller((column + 1) * job.cell_keys - start, work.block.span)] - work.seen.first
    for lane in range(0, tile.width, LANES):
        verdict = load(verdicts, lane)
        for index in range(larger(first, 0) * PANEL + lane, smaller(end, work.seen.count) * PANEL, PANEL):
            store(work.kept, index, select(verdict < splat(0.0), load(work.kept, index), verdict))


@inline
def _hides_all(tile: Tile, kept: Floats) -> bool:
    total = splat(0.0)
    for lane in range(0, tile.width, LANES):
        total = total + load(kept, lane)
    return all_lanes(total == splat(0.0))


@shared
def _read_block_mask(job: AttentionJob, work: Workspace, tile: Tile) -> bool:
    """Narrow the seen slots. Unless the mask keeps all of their pairs, leave its verdicts in `work.seen.kept`."""
    seen, (first, span) = work.seen, seen_span(work)
    seen.has_verdicts = False
    rows = tile.queries[0] // job.cell_queries, tile.queries[tile.count - 1] // job.cell_queries
    first, end = live_keys(job, work, rows, first, first + span)
    if not select_range(work, first, end):
        return False
    found, first_column, end_column = 0, first // job.cell_keys, (end - 1) // job.cell_keys + 1
    for column in range(first_column, end_column):
        found |= states_of(job, work, rows, column)
    if found == FULL:
        return True

    call_mask_routine(job, work, tile, work.kept)
    for column in range(first_column, end_column):
        if states_of(job, work, rows, column) != PARTIAL:
            _overrule(job, work, tile, column)
    seen.kept, seen.has_verdicts = work.kept, True
    while seen.count > 0 and _hides_all(tile, seen.kept):
        seen.first, seen.count, seen.kept = seen.first + 1, seen.count - 1, seen.kept + PANEL
    while seen.count > 0 and _hides_all(tile, seen.kept + (seen.count - 1) * PANEL):
        seen.count -= 1
    return seen.count > 0


@helper
def select_slots(job: AttentionJob, work: Workspace, tile: Tile) -> bool:
    """Find the block's slots that the tile can see, and tell whether there are any."""
    work.seen.partly_masked = False
    if not select_range(
        work, tile.queries[0] + work.problem.lowest, tile.queries[tile.count - 1] + work.problem.highest + 1
    ):
        return False
    if job.blocks.given:
        return _read_block_mask(job, work, tile)
    return _read_mask(job, work, tile) if job.mask.given else True
