"""The kernels for one row and for a few against a paged cache, where reading the cache is the cost.

In a page the heads of one key lie side by side, so one head alone would read a little of each stretch of memory. An
item therefore has several heads, each with a tile, and they take turns at each block of keys. As they read its rows,
they prefetch the next block's in the order in which those lie in memory. The arithmetic is exact attention's.
"""

from collections.abc import Callable
from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import FLOAT32, Operand, Queue
from heedful._cpu.simd.arena import Arena
from heedful._cpu.simd.functions import INFINITY
from heedful._cpu.simd.memory import Floats, Longs, address_of
from heedful._cpu.simd.records import Record, extension_as, record, size_of
from heedful._cpu.simd.vectors import first_lane, lane_sum, larger, load, smaller, splat, store, whole_vectors
from heedful._ops.attention.cpu.blocks import copy_slots, select_block
from heedful._ops.attention.cpu.decode import weigh_scores
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob, ForwardJob
from heedful._ops.attention.cpu.pages import head_address, head_step, locate_keys, place_step, row_in_pages
from heedful._ops.attention.cpu.single import weigh_row
from heedful._ops.attention.cpu.softmax import finish_tile, select_item, start_softmax
from heedful._ops.attention.cpu.stream import LISTED, Loop, can_stream
from heedful._ops.attention.cpu.tiles import fill_tile, read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, tile_at
from heedful._ops.paged.cpu.job import MOST_BLOCK_ROWS, DecodeJob

_schedule = extension_as(DecodeJob)


@record
class Rows(Record):
    """Where a block's rows lie in one of the two caches."""

    first_head: int  # its address in the first page
    offsets: Annotated[Longs, BLOCK_KEYS]  # of each slot, from there
    spare_offsets: Annotated[Longs, BLOCK_KEYS]  # the same in `block.spare`, for rows that must be copied
    prefetches: Longs  # an address for each head and slot, in one of these:
    next_block: Annotated[Longs, MOST_BLOCK_ROWS]
    next_item: Annotated[Longs, MOST_BLOCK_ROWS]  # its first block


_ROWS_BYTES = size_of(Rows)


@inline
def _extension_bytes(job: AttentionJob) -> int:
    return 2 * _ROWS_BYTES


@inline
def _keys(work: Workspace) -> Rows:
    return Rows(work.extension)


@inline
def _values(work: Workspace) -> Rows:
    return Rows(work.extension + _ROWS_BYTES)


@inline
def _item_of_head(job: ForwardJob, item: int, head: int) -> int:
    """The number that exact attention, with one head to an item, gives this head's part of the item."""
    return (item // job.splits * _schedule(job.extension).heads + head) * job.splits + item % job.splits


@helper
def _list_addresses(job: ForwardJob, work: Workspace, pages: Operand, count: int, addresses: Longs) -> None:
    """Of the first `count` slots' rows for all the item's heads, as they follow each other in a page."""
    heads, first, step = _schedule(job.extension).heads, head_address(job, work, pages), head_step(pages)
    per_slot, per_head = (heads, 1) if step <= place_step(pages) else (1, count)
    for slot in range(count):
        address = first + row_in_pages(pages, work.block.slot_pages[slot], work.block.slot_places[slot])
        for head in range(heads):
            addresses[slot * per_slot + head * per_head] = address + head * step
    for index in range(heads * count, heads * _schedule(job.extension).block_keys):
        addresses[index] = address_of(work.rows)  # already at hand


@helper
def _list_block(job: ForwardJob, work: Workspace, start: int, keys: Longs, values: Longs) -> None:
    """List the rows of the block at `start`, for prefetching. The problem is that of the item's first head."""
    count = larger(smaller(work.chunk.end_key - start, _schedule(job.extension).block_keys), 0)
    locate_keys(job, work, start, start + count)
    _list_addresses(job, work, job.k, count, keys)
    _list_addresses(job, work, job.v, count, values)


@helper
def _select_block(job: ForwardJob, work: Workspace, start: int) -> None:
    keys, values, block = _keys(work), _values(work), work.block
    end = smaller(start + _schedule(job.extension).block_keys, work.chunk.end_key)
    if end < work.chunk.end_key or work.next_item < 0:
        _list_block(job, work, end, keys.next_block, values.next_block)
        keys.prefetches, values.prefetches = keys.next_block, values.next_block
    else:
        keys.prefetches, values.prefetches = keys.next_item, values.next_item
    select_block(job, work, start, end)
    work.seen.first, work.seen.count, work.seen.partly_masked = 0, end - start, False  # the chunk is one tile
    for slot in range(end - start):
        page, place = block.slot_pages[slot], block.slot_places[slot]
        keys.offsets[slot], values.offsets[slot] = row_in_pages(job.k, page, place), row_in_pages(job.v, page, place)


@helper
def _start_item(job: ForwardJob, work: Workspace, item: int) -> bool:
    """Give each head its tile, and tell whether there are any queries. The first head's problem stays selected."""
    keys, values = _keys(work), _values(work)
    if work.next_item >= 0:
        select_item(job, work, _item_of_head(job, work.next_item, 0), 0)
        _list_block(job, work, work.chunk.first_key, keys.next_item, values.next_item)
    select_item(job, work, _item_of_head(job, item, 0), 0)
    if work.chunk.rows == 0:
        return False
    keys.first_head, values.first_head = head_address(job, work, job.k), head_address(job, work, job.v)
    for head in range(_schedule(job.extension).heads):
        tile = tile_at(work, head)
        work.problem.kv_head += head
        fill_tile(job, work, tile, 0, work.chunk.rows)
        work.problem.kv_head -= head
        start_softmax(job, work, tile, job.sinks.given and item % job.splits == 0)
        read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
    return True


def _over_block(loop: Loop) -> Callable[[ForwardJob, Workspace, Operand, Rows, int, int, Floats], None]:
    @helper
    def product(
        job: ForwardJob, work: Workspace, pages: Operand, rows: Rows, count: int, head: int, own: Floats
    ) -> None:
        """One head's product of the block's rows with its `own` queries, or into its `own` sums."""
        block = work.block
        address, dtype, block.row_offsets = rows.first_head + head * head_step(pages), pages.dtype, rows.offsets
        block.row_prefetches = rows.prefetches + head * _schedule(job.extension).block_keys
        if not can_stream(pages, count):
            work.problem.kv_head += head
            copy_slots(job, work, block.spare, pages, count)
            work.problem.kv_head -= head
            address, dtype, block.row_offsets = address_of(block.spare), FLOAT32, rows.spare_offsets
            for slot in range(block.slots):
                rows.spare_offsets[slot] = 4 * slot * whole_vectors(count)
        loop(work, address, 0, count, dtype, own, work.chunk.rows, work.scores)

    return product


_panel_dots, _add_panel_sums, _row_dots, _add_row_sums = map(_over_block, LISTED)


@inline
def _attend_rows(job: ForwardJob, work: Workspace, head: int) -> None:
    tile = tile_at(work, head)
    _panel_dots(job, work, job.k, _keys(work), job.dim, head, tile.q)
    weigh_scores(job, work, tile)
    _add_panel_sums(job, work, job.v, _values(work), job.value_dim, head, tile.sums)


@inline
def _attend_row(job: ForwardJob, work: Workspace, head: int) -> None:
    """The tile's `row_sum` holds a vector of partial sums, until `_add_up_lanes`."""
    tile = tile_at(work, head)
    _row_dots(job, work, job.k, _keys(work), job.dim, head, tile.q)
    store(work.scores, work.seen.count, splat(-INFINITY))
    row_max, row_sums = weigh_row(work, tile, splat(tile.row_max[0]), load(tile.row_sum, 0))
    tile.row_max[0] = first_lane(row_max)
    store(tile.row_sum, 0, row_sums)
    _add_row_sums(job, work, job.v, _values(work), job.value_dim, head, tile.sums)


@inline
def _add_up_lanes(tile: Tile) -> None:
    tile.row_sum[0] = lane_sum(load(tile.row_sum, 0))


@inline
def _leave_sums(tile: Tile) -> None:
    """Each row's sum is complete."""


def _kernel(
    attend: Callable[[ForwardJob, Workspace, int], None], complete_sums: Callable[[Tile], None]
) -> Callable[[Queue, ForwardJob, Arena], None]:
    @helper
    def run_item(job: ForwardJob, work: Workspace, item: int) -> None:
        if not _start_item(job, work, item):
            return
        heads = _schedule(job.extension).heads
        for start in range(work.chunk.first_key, work.chunk.end_key, _schedule(job.extension).block_keys):
            _select_block(job, work, start)
            for head in range(heads):
                attend(job, work, head)
        for head in range(heads):
            tile = tile_at(work, head)
            complete_sums(tile)
            finish_tile(job, work, tile, tile.sums, _item_of_head(job, item, head))

    return kernel_over(run_item, _extension_bytes)


paged_decode, paged_single = _kernel(_attend_rows, _leave_sums), _kernel(_attend_row, _add_up_lanes)
