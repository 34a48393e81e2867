"""One thread's scratch memory, and the problem that it is working on.

A *panel* holds one tile's rows along its PANEL columns: panel[x, lane]. With queries in the vector lanes,
the softmax needs no horizontal operation and keys and values are only ever broadcast.
"""

from collections.abc import Callable
from typing import Annotated

from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.jobs import Operand, Queue
from heedful._kernels.cpu.simd.language import helper, inline
from heedful._kernels.cpu.simd.lookahead import Lookahead
from heedful._kernels.cpu.simd.memory import (
    CACHE_LINE,
    Floats,
    Ints,
    Longs,
    Record,
    batch_strides,
    free,
    malloc,
    record,
    size_of,
    take_item,
)
from heedful._kernels.cpu.simd.rows import fill
from heedful._kernels.cpu.simd.vectors import larger, smaller, whole_vectors
from heedful._kernels.cpu.target import PANEL
from heedful._spec.call import FARTHEST, LARGEST_HEAD

record(AttentionJob)


@record
class Tile(Record):
    count: int  # rows; the lanes past them hold junk that is never read back
    width: int  # count, rounded up to whole vectors
    queries: Annotated[Ints, PANEL]  # each lane's query, counted from the start of its sequence
    heads: Annotated[Ints, PANEL]
    scales: Annotated[Floats, PANEL]
    slopes: Annotated[Floats, PANEL]
    hashes: Annotated[Ints, PANEL]
    row_max: Annotated[Floats, PANEL]  # the largest score so far
    row_sum: Annotated[Floats, PANEL]  # the sum of exp(score - row_max)
    inverse_sum: Annotated[Floats, PANEL]  # in the backward pass; 0 for a row that saw no key
    deltas: Annotated[Floats, PANEL]
    q: Floats  # scaled queries
    sums: Floats  # weighted values; in the backward pass, the queries' gradients
    q_rows: Floats  # the rest only in the backward pass
    d_out: Floats
    d_out_rows: Floats


@record
class Workspace(Record):
    ahead: Lookahead
    next_item: int  # -1 if it is not known yet
    tiles: int
    tile_bytes: int
    extension: int  # the address of the room that the kernel asked for
    dim: int  # job.dim, rounded up to whole vectors: the row stride in scratch
    value_dim: int

    # The problem. Query i sees key j if lowest <= j - i <= highest.
    sample: int
    sequence: int
    kv_head: int
    q_start: int
    k_start: int
    k_length: int
    row_count: int
    offset: int
    lowest: int
    highest: int

    # The chunk
    first_row: int
    chunk_rows: int
    tile_count: int
    first_key: int
    end_key: int

    # The block. Its keys that are not padding fill consecutive slots.
    block_start: int
    block_span: int
    slot_count: int
    staged: bool
    slot_keys: Annotated[Ints, BLOCK_KEYS]
    slot_hashes: Annotated[Ints, BLOCK_KEYS]
    slots_before: Annotated[Ints, BLOCK_KEYS + 1]  # for each key of the span
    keys: Floats  # float32 rows, in the operand itself or in the spare room
    key_stride: int
    values: Floats
    value_stride: int
    spare_keys: Floats
    spare_values: Floats
    d_keys: Floats
    d_values: Floats

    # The slots that the current tile can see; panels of scores start at the first
    first_slot: int
    seen: int
    partly_masked: bool
    scores: Annotated[Floats, BLOCK_KEYS * PANEL]
    d_scores: Annotated[Floats, BLOCK_KEYS * PANEL]
    cap_slopes: Annotated[Floats, BLOCK_KEYS * PANEL]  # the softcap's derivative
    pairs: Annotated[Floats, BLOCK_KEYS * PANEL]  # a mask or bias over the span of the seen slots

    rescale: Annotated[Floats, PANEL]  # takes each lane's earlier sums to its new row_max
    out_scales: Annotated[Floats, PANEL]  # takes each lane's sums to its output
    dots: Annotated[Floats, PANEL]  # the result of `_lane_dots`
    outgoing: Annotated[Floats, PANEL]  # a number for each lane, on its way to an operand
    lane_sums: Annotated[Floats, PANEL]  # where `store_sums` leaves the sum of a vector's lanes
    ones: Annotated[Floats, LARGEST_HEAD]
    rows: Floats  # PANEL rows on their way into or out of a panel


_TILE_BYTES, _WORKSPACE_BYTES, _LOOKAHEAD_BYTES = size_of(Tile), size_of(Workspace), size_of(Lookahead)


@inline
def tile_at(work: Workspace, index: int) -> Tile:
    return Tile(work.tiles + index * work.tile_bytes)


@helper
def _allocate(job: AttentionJob, extension_bytes: int) -> tuple[Workspace, int]:
    """A workspace and the address to free. That is 0 if there was no room."""
    dim, value_dim = whole_vectors(job.dim), whole_vectors(job.value_dim)
    backward, widest = job.d_out.given, larger(larger(dim, value_dim), BLOCK_KEYS)
    tile_bytes = _TILE_BYTES + 4 * PANEL * (3 * dim + 2 * value_dim if backward else dim + value_dim)
    block_floats = BLOCK_KEYS * (dim + value_dim)
    tiles = (
        _WORKSPACE_BYTES + _LOOKAHEAD_BYTES + 4 * (PANEL * widest + (2 * block_floats if backward else block_floats))
    )
    allocation = malloc(CACHE_LINE + tiles + job.chunk_tiles * tile_bytes + extension_bytes)
    if allocation == 0:
        return Workspace(0), 0

    start = (allocation + CACHE_LINE) & -CACHE_LINE
    work = Workspace(start)
    work.tiles, work.tile_bytes = start + tiles, tile_bytes
    work.extension = work.tiles + job.chunk_tiles * tile_bytes
    work.dim, work.value_dim = dim, value_dim
    work.ahead = Lookahead(start + _WORKSPACE_BYTES)
    work.rows = Floats(start + _WORKSPACE_BYTES + _LOOKAHEAD_BYTES)
    work.spare_keys = work.rows + PANEL * widest
    work.spare_values = work.spare_keys + BLOCK_KEYS * dim
    work.d_keys = work.spare_keys + block_floats
    work.d_values = work.spare_values + block_floats
    fill(work.ones, widest, 1.0)
    for index in range(job.chunk_tiles):
        tile = tile_at(work, index)
        tile.q = Floats(work.tiles + index * tile_bytes + _TILE_BYTES)
        tile.sums = tile.q + PANEL * dim
        tile.q_rows = tile.sums + PANEL * dim
        tile.d_out = tile.q_rows + PANEL * dim
        tile.d_out_rows = tile.d_out + PANEL * value_dim
    return work, allocation


@inline
def _no_extension(job: AttentionJob) -> int:
    return 0


def kernel_over(
    run_item: Callable[[AttentionJob, Workspace, int], None],
    extension_bytes: Callable[[AttentionJob], int] = _no_extension,
) -> Callable[[Queue, AttentionJob], None]:
    """The kernel that gives each thread a workspace and calls `run_item` until the queue is empty."""

    def kernel(queue: Queue, job: AttentionJob) -> None:
        work, allocation = _allocate(job, extension_bytes(job))
        if allocation == 0:
            queue.out_of_memory = True
            return
        item = take_item(queue)
        while item >= 0:
            # Knowing the next item lets this one prefetch for it. Near the end, an idle thread should get it instead.
            early = item + 2 * queue.threads < queue.end_item
            work.next_item, work.ahead.count = take_item(queue) if early else -1, 0
            run_item(job, work, item)
            item = work.next_item if early else take_item(queue)
        free(allocation)

    return kernel


@helper
def sample_address(job: AttentionJob, work: Workspace, operand: Operand) -> int:
    """Where the current sample starts in an operand."""
    address, index = operand.address, work.sample
    for axis in range(job.batch_axes):
        address += index % job.batch_shape[axis] * batch_strides(operand)[axis]
        index //= job.batch_shape[axis]
    return address


@helper
def _packed_rows(job: AttentionJob, work: Workspace, bounds: Operand, total: int) -> tuple[int, int]:
    """The current sequence's first row and length, inside the array whatever `bounds` holds."""
    if not bounds.given:
        return 0, total
    address = sample_address(job, work, bounds) + work.sequence * bounds.column_stride
    start = smaller(larger(Longs(address)[0], 0), total)
    return start, smaller(larger(Longs(address + bounds.column_stride)[0], start), total) - start


@helper
def select_problem(job: AttentionJob, work: Workspace, problem: int) -> None:
    work.kv_head = problem % job.kv_heads
    work.sequence = problem // job.kv_heads % job.sequences
    work.sample = problem // (job.kv_heads * job.sequences)
    work.q_start, q_length = _packed_rows(job, work, job.q_bounds, job.q_length)
    work.k_start, k_length = _packed_rows(job, work, job.k_bounds, job.k_length)
    work.k_length, work.row_count = k_length, q_length * job.group

    offset = k_length - q_length if job.align_ends else job.q_offset
    if job.offsets.given:
        offset = smaller(larger(Longs(sample_address(job, work, job.offsets))[0], -FARTHEST), FARTHEST)
    work.offset = offset
    work.lowest = smaller(larger(offset - job.left, -q_length), k_length)
    work.highest = smaller(larger(offset + job.right, -q_length), k_length)
