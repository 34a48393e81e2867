"""One thread's scratch memory, and the problem that it is working on.

A *panel* holds one tile's rows along its PANEL columns: panel[x, lane]. With queries in the vector lanes,
the softmax needs no horizontal operation and keys and values are only ever broadcast.
"""

from collections.abc import Callable
from typing import Annotated, TypeVar

from heedful._cpu.compiler.language import helper, inline, shared, typed_like
from heedful._cpu.products.product import ROW_TERMS, elements_per_word
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.dtypes import read_integer
from heedful._cpu.simd.lookahead import Lookahead
from heedful._cpu.simd.memory import Floats, Ints, Longs
from heedful._cpu.simd.records import Record, batch_strides, record, size_of, start_of_sample
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import larger, smaller, whole_vectors
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu.job import BLOCK_KEYS, PAIRS_STRIDE, AttentionJob, BackwardJob, ForwardJob, TangentJob
from heedful._ops.attention.spec import FARTHEST

for _job in AttentionJob, ForwardJob, BackwardJob, TangentJob:
    record(_job)
AnyJob = TypeVar("AnyJob", bound=AttentionJob)


@record
class Tile(Record):
    count: int  # rows; the lanes past them hold junk that is never read back
    width: int  # count, rounded up to whole vectors
    queries: Annotated[Ints, PANEL]  # each lane's query, counted from the start of its sequence
    heads: Annotated[Ints, PANEL]
    head_indices: Annotated[Ints, PANEL]  # as a score or mask function knows them
    scales: Annotated[Floats, PANEL]
    slopes: Annotated[Floats, PANEL]
    hashes: Annotated[Ints, PANEL]
    row_max: Annotated[Floats, PANEL]  # the largest score so far
    row_sum: Annotated[Floats, PANEL]  # the sum of exp(score - row_max)
    inverse_sum: Annotated[Floats, PANEL]  # in the backward pass; 0 for a row that saw no key
    deltas: Annotated[Floats, PANEL]
    q: Floats  # scaled, unless they are bfloat16
    sums: Floats  # weighted values, in the forward pass
    d_q: Floats  # the rest only in the backward pass
    q_rows: Floats
    d_out: Floats
    d_out_rows: Floats
    t_scales: Floats  # and these only with tangents
    t_lse: Floats
    t_deltas: Floats
    t_q: Floats  # of the scaled queries
    t_q_rows: Floats
    first_d_q: Floats  # the gradient itself, while `d_q` has its tangent
    q_words: Floats  # in int8
    anchors: int  # the address of those whose products with the queries lie before those words


@record
class Problem(Record):
    """Query i sees key j if lowest <= j - i <= highest."""

    sample: int
    sequence: int
    kv_head: int
    q_start: int
    k_start: int
    k_length: int
    first_key: int  # that any query sees
    table: int  # with pages, the address of its row of the page table
    cells: int  # with a block mask, the address of its sample's summary
    row_count: int
    offset: int
    lowest: int
    highest: int


@record
class Chunk(Record):
    first_row: int
    rows: int
    tiles: int
    first_key: int
    end_key: int


@record
class Block(Record):
    """Its keys that are not padding fill consecutive slots."""

    start: int
    span: int
    slots: int
    staged: bool
    keys: Floats  # rows of words, in the operand itself or in `spare`
    key_stride: int
    values: Floats
    value_stride: int
    spare: Floats  # room for the keys' rows, and then the values'
    paired: Floats  # in bfloat16: the values, or backward the keys, with two slots in each word
    d_keys: Floats
    d_values: Floats
    anchors: Floats  # from here to the value scales, in int8
    first_place: int  # of slot 0, in the segment's block
    has_nan: bool  # among the values
    terms: Floats  # for each slot, as the product takes them
    value_scales: Floats
    slot_keys: Annotated[Ints, BLOCK_KEYS]
    slot_hashes: Annotated[Ints, BLOCK_KEYS]
    slot_pages: Annotated[Longs, BLOCK_KEYS]  # with pages, where each slot's key lies
    slot_places: Annotated[Ints, BLOCK_KEYS]
    row_addresses: Annotated[Longs, PAIRS_STRIDE + 2 * BLOCK_KEYS + 3]  # for `stream.py`
    slots_before: Annotated[Ints, BLOCK_KEYS + 1]  # for each key of the span


@record
class Seen(Record):
    """The block's slots that the current tile can see. Panels of scores start at the first."""

    first: int
    count: int
    partly_masked: bool  # by a dense mask
    has_verdicts: bool  # from a mask function; it is set only if there is one
    kept: Floats  # a panel of them: 1 or 0


@record
class RoutineArguments(Record):
    """What a score or mask function's routine is told. Each reads only the panels that it needs."""

    sample: int
    row_count: int
    width: int
    queries: Ints
    heads: Ints
    key_count: int
    keys: Ints
    floats: int  # the tables' addresses, and their strides in bytes
    float_stride: int
    last_float: int
    integers: int
    integer_stride: int
    last_integer: int
    t_floats: int
    tangent_stride: int
    d_floats: int  # 0 if no gradient is wanted
    scores: Floats
    t_scores: Floats
    d_scores: Floats
    t_d_scores: Floats
    results: Floats
    fault: int  # where to note one, or 0


@record
class Tangents(Record):
    """The block's, and panels for the current tile."""

    has_keys: bool
    keys: Floats
    key_stride: int
    has_values: bool
    values: Floats
    value_stride: int
    spare: Floats
    scores: Floats  # of q . k, then of the final scores, then of the weights
    products: Floats  # of q . k, kept for the softcap's second derivative
    unmodified: Floats  # of the score function's inputs
    first_d_scores: Floats  # the gradients themselves, while `work.d_scores` has their tangents


@record
class PerLane(Record):
    rescale: Annotated[Floats, PANEL]  # takes each lane's earlier sums to its new row_max
    out_scales: Annotated[Floats, PANEL]  # takes each lane's sums to its output
    dots: Annotated[Floats, PANEL]  # the result of `lane_dots`
    outgoing: Annotated[Floats, PANEL]  # on its way to an operand
    sums: Annotated[Floats, PANEL]  # where `store_sums` leaves the sum of a vector's lanes


@record
class Workspace(Record):
    next_item: int  # -1 if it is not known yet
    part: int  # backward, the item's
    differentiates: bool
    has_tangents: bool
    dim: int  # job.dim, rounded up to whole vectors: the row stride in scratch
    value_dim: int
    widest: int  # of those two, and a block
    tiles: int
    tile_bytes: int
    extension: int  # the address of the room that the kernel asked for
    rows: Floats  # PANEL rows on their way into or out of a panel
    columns: Floats  # a panel of an operand's columns, for its dot products with another
    words: Floats  # in bfloat16 and int8: a panel of weights or their gradients, as the product takes them
    pair_of_rows: Floats  # and two float32 rows on their way into words
    key_signs: Floats  # in int8, of the rotations
    value_signs: Floats
    kept: Floats  # a panel for a mask function's verdicts
    unmodified: Floats  # backward, a panel of the score function's inputs
    ones: Floats  # a row of each, as wide as any other
    zeros: Floats
    problem: Annotated[Problem, 1]
    chunk: Annotated[Chunk, 1]
    block: Annotated[Block, 1]
    seen: Annotated[Seen, 1]
    lanes: Annotated[PerLane, 1]
    routine: Annotated[RoutineArguments, 1]
    tangents: Annotated[Tangents, 1]
    scores: Annotated[Floats, BLOCK_KEYS * PANEL]
    d_scores: Annotated[Floats, BLOCK_KEYS * PANEL]
    squashed: Annotated[Floats, BLOCK_KEYS * PANEL]  # backward, the softcap's tanh
    pairs: Annotated[Floats, BLOCK_KEYS * PANEL]  # a mask, a bias or its gradient, over the span of the seen slots
    ahead: Annotated[Lookahead, 1]


_TILE_BYTES = size_of(Tile)
_MOST_HEADER_WORDS = 20  # before a query's own, with their padding, in either int8 kernel


@inline
def tile_at(work: Workspace, index: int) -> Tile:
    return Tile(work.tiles + index * work.tile_bytes)


@inline
def _take_panel(arena: Arena, is_needed: bool) -> Floats:
    return take_floats(arena, BLOCK_KEYS * PANEL if is_needed else 0)


@inline
def _lay_out(job: AttentionJob, work: Workspace, arena: Arena, differentiates: bool, has_tangents: bool) -> None:
    dim, value_dim, block = whole_vectors(job.dim), whole_vectors(job.value_dim), work.block
    work.dim, work.value_dim, work.differentiates, work.has_tangents = dim, value_dim, differentiates, has_tangents
    work.widest = larger(larger(dim, value_dim), BLOCK_KEYS)
    work.kept = _take_panel(arena, job.blocks.given)
    work.unmodified = _take_panel(arena, differentiates and job.score_floats.given)
    work.ones, work.zeros = take_floats(arena, work.widest), take_floats(arena, work.widest)
    work.rows = take_floats(arena, PANEL * work.widest)
    block.spare = take_floats(arena, BLOCK_KEYS * larger(dim + value_dim, work.widest))
    if differentiates:
        block.d_keys, block.d_values = take_floats(arena, BLOCK_KEYS * dim), take_floats(arena, BLOCK_KEYS * value_dim)
        work.columns = take_floats(arena, larger(BLOCK_KEYS, value_dim) * PANEL)
    if elements_per_word() > 1:
        work.words, work.pair_of_rows = take_floats(arena, BLOCK_KEYS * PANEL), take_floats(arena, 2 * work.widest)
        block.paired = take_floats(arena, BLOCK_KEYS // 2 * larger(dim, value_dim))
    work.tile_bytes = _TILE_BYTES + 4 * PANEL * (3 * dim + 2 * value_dim if differentiates else dim + value_dim)
    if elements_per_word() == 4:
        work.key_signs, work.value_signs = take_floats(arena, work.widest), take_floats(arena, work.widest)
        block.terms, block.value_scales = take_floats(arena, ROW_TERMS * BLOCK_KEYS), take_floats(arena, BLOCK_KEYS)
        work.tile_bytes += 4 * PANEL * (_MOST_HEADER_WORDS + dim // 4)
    if has_tangents:
        tangents = work.tangents
        tangents.spare = take_floats(arena, BLOCK_KEYS * (dim + value_dim))
        tangents.scores, tangents.first_d_scores = _take_panel(arena, True), _take_panel(arena, True)
        tangents.products, tangents.unmodified = _take_panel(arena, True), _take_panel(arena, True)
        work.tile_bytes += 4 * PANEL * (3 * dim + 3)
    work.tiles = take_bytes(arena, job.chunk_tiles * work.tile_bytes)


@helper
def _prepare(job: AttentionJob, work: Workspace) -> None:
    fill(work.ones, work.widest, 1.0)
    fill(work.zeros, work.widest, 0.0)
    for index in range(job.chunk_tiles):
        tile = tile_at(work, index)
        tile.q = Floats(work.tiles + index * work.tile_bytes + _TILE_BYTES)
        if work.differentiates:
            tile.d_q = tile.q + PANEL * work.dim
            tile.q_rows = tile.d_q + PANEL * work.dim
            tile.d_out = tile.q_rows + PANEL * work.dim
            tile.d_out_rows = tile.d_out + PANEL * work.value_dim
        else:
            tile.sums = tile.q + PANEL * work.dim
            tile.q_words = tile.sums + PANEL * work.value_dim
        if work.has_tangents:
            tile.sums = tile.d_out  # a kernel has one or the other
            tile.t_q = tile.d_out_rows + PANEL * work.value_dim
            tile.t_q_rows, tile.first_d_q = tile.t_q + PANEL * work.dim, tile.t_q + 2 * PANEL * work.dim
            tile.t_scales = tile.first_d_q + PANEL * work.dim
            tile.t_lse, tile.t_deltas = tile.t_scales + PANEL, tile.t_scales + 2 * PANEL


@inline
def no_extension(job: AttentionJob) -> int:
    return 0


def kernel_over(
    run_item: Callable[[AnyJob, Workspace, int], None],
    extension_bytes: Callable[[AttentionJob], int] = no_extension,
) -> Callable[[Queue, AnyJob, Arena], None]:
    """The kernel that gives each thread a workspace and calls `run_item` until the queue is empty."""
    differentiates, has_tangents = (issubclass(run_item.__annotations__["job"], x) for x in (BackwardJob, TangentJob))

    @inline
    def lay_out(job: AttentionJob, work: Workspace, arena: Arena) -> None:
        _lay_out(job, work, arena, differentiates, has_tangents)
        work.extension = take_bytes(arena, extension_bytes(job))

    @inline
    @typed_like(run_item)
    def run(queue: Queue, job: AnyJob, work: Workspace) -> None:
        _prepare(job, work)
        item = take_item(queue)
        while item >= 0:
            # Knowing the next item lets this one prefetch for it. Near the end, an idle thread should get it instead.
            early = item + 2 * queue.threads < queue.end_item
            work.next_item, work.ahead.count = take_item(queue) if early else -1, 0
            run_item(job, work, item)
            item = work.next_item if early else take_item(queue)

    return kernel_in_arena(lay_out, run)


@helper
def sample_address(job: AttentionJob, work: Workspace, operand: Operand) -> int:
    """Where the current sample starts in an operand."""
    return start_of_sample(operand, job.batch_shape, job.batch_axes, work.problem.sample)


@helper
def _packed_rows(job: AttentionJob, work: Workspace, bounds: Operand, total: int) -> tuple[int, int]:
    """The current sequence's first row and length, inside the array whatever `bounds` holds."""
    if not bounds.given:
        return 0, total
    address = sample_address(job, work, bounds) + work.problem.sequence * bounds.column_stride
    start = smaller(larger(Longs(address)[0], 0), total)
    return start, smaller(larger(Longs(address + bounds.column_stride)[0], start), total) - start


@inline
def sequence_address(job: AttentionJob, work: Workspace, operand: Operand) -> int:
    """In an operand whose last batch axis runs over the samples, or over the sequences if they are packed."""
    return sample_address(job, work, operand) + work.problem.sequence * batch_strides(operand)[0]


@shared
def select_problem(job: AttentionJob, work: Workspace, problem: int) -> None:
    work.problem.kv_head = problem % job.kv_heads
    work.problem.sequence = problem // job.kv_heads % job.sequences
    work.problem.sample = problem // (job.kv_heads * job.sequences)
    work.problem.q_start, q_length = _packed_rows(job, work, job.q_bounds, job.q_length)
    work.problem.k_start, k_length = _packed_rows(job, work, job.k_bounds, job.k_length)
    if job.page_table.given:
        work.problem.table = sequence_address(job, work, job.page_table)
        length = read_integer(sequence_address(job, work, job.key_lengths), job.key_lengths.dtype)
        k_length = smaller(larger(length, 0), k_length)
    work.problem.first_key = 0
    if job.key_starts.given:
        work.problem.first_key = larger(Longs(sequence_address(job, work, job.key_starts))[0], 0)
    if job.blocks.given:
        work.problem.cells = sample_address(job, work, job.blocks)
    work.problem.k_length, work.problem.row_count = k_length, q_length * job.group

    offset = k_length - q_length if job.align_ends else job.q_offset
    if job.offsets.given:
        offset = smaller(larger(Longs(sample_address(job, work, job.offsets))[0], -FARTHEST), FARTHEST)
    work.problem.offset = offset
    work.problem.lowest = smaller(larger(offset - job.left, -q_length), k_length)
    work.problem.highest = smaller(larger(offset + job.right, -q_length), k_length)
