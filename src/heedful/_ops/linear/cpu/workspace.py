"""One thread's scratch memory, and the head that it is working on.

Sources lie in rows, with their features along the lanes. Readers lie in *panels*, panel[x, token], with tokens along
the lanes. Every product then broadcasts one side, and each side's maximum needs no horizontal operation.
"""

from collections.abc import Callable
from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.lookahead import Lookahead
from heedful._cpu.simd.memory import CACHE_LINE, Floats, Ints, Longs
from heedful._cpu.simd.records import Record, batch_strides, record
from heedful._cpu.simd.rows import fill, read_row, transpose
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import larger, smaller, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.job import CHUNK, KEYS, LinearJob

record(LinearJob)
_LINE_FLOATS = CACHE_LINE // 4


@record
class Workspace(Record):
    dim: int  # the strides of rows: of q and k,
    width: int  # of values with their extra column,
    stride: int  # and of features

    batch_index: Longs
    head: int
    kv_head: int
    piece: int
    reversed: bool
    projection: Floats  # (dim, features), scaled
    projection_source: int

    # The state is (value_dim + 1, features). For FAVOR, each feature's sums are divided by exp(reference).
    state: Floats
    reference: Floats
    feature_max: Floats  # the largest log-feature among its sources
    rescale: Floats  # the factors that take the state to a new reference
    anchor_terms: Floats
    ones: Floats
    pending: float  # the log of a decay that the state has yet to undergo

    # The chunk. Its sources that are not padding fill consecutive slots.
    start: int
    count: int
    slots: int
    decays: Annotated[Floats, CHUNK]  # the log of the decay since the chunk's first token
    places: Annotated[Ints, CHUNK]  # each slot's token, counted from the first
    offsets: Annotated[Floats, CHUNK]  # for each source or reader; see `tokens.py`
    remainders: Annotated[Floats, CHUNK]
    rows: Floats  # on their way into or out of a product
    values: Floats
    sources: Floats

    lanes: Annotated[Floats, CHUNK]  # 0, 1, 2, ...
    factors: Annotated[Floats, CHUNK]  # for each reader, of all its results; 0 at padding
    shares: Annotated[Floats, CHUNK]
    pairs: Annotated[Floats, CHUNK * CHUNK]  # (slot, reader)
    own_pairs: Annotated[Floats, CHUNK]  # each slot's pair with the reader at its own token
    reader_rows: Floats
    reader_panel: Floats  # the readers' q or k
    results: Floats  # a panel of the readers' outputs or gradients
    out_row: Floats  # a query's output, in the backward pass
    probes: Floats  # the readers' own values, in the backward pass
    projected: Floats
    readers: Floats
    d_readers: Floats
    ahead: Annotated[Lookahead, 1]


@inline
def _lay_out(job: LinearJob, work: Workspace, arena: Arena) -> None:
    dim, width = whole_vectors(job.dim), whole_vectors(job.value_dim + 1)
    # An odd number of lines, or a column's lines would all compete for the same few sets of the cache.
    stride = ((job.features + _LINE_FLOATS - 1) // _LINE_FLOATS | 1) * _LINE_FLOATS
    work.dim, work.width, work.stride = dim, width, stride
    rows, features = CHUNK * larger(dim, width), CHUNK * stride
    work.batch_index = Longs(take_bytes(arena, 8 * job.batch_axes))
    work.projection = take_floats(arena, dim * stride if job.projection.given else 0)
    work.state, work.out_row = take_floats(arena, width * stride), take_floats(arena, width)
    work.reference, work.feature_max = take_floats(arena, stride), take_floats(arena, stride)
    work.rescale, work.anchor_terms = take_floats(arena, stride), take_floats(arena, stride)
    work.ones, work.sources = take_floats(arena, stride + CHUNK), take_floats(arena, features)
    work.rows, work.reader_rows = take_floats(arena, rows), take_floats(arena, rows)
    work.values, work.probes = take_floats(arena, rows), take_floats(arena, rows)
    work.reader_panel, work.results = take_floats(arena, rows), take_floats(arena, rows)
    work.projected, work.readers = take_floats(arena, features), take_floats(arena, features)
    work.d_readers = take_floats(arena, features)


@inline
def address_in(job: LinearJob, work: Workspace, operand: Operand, head: int, row: int) -> int:
    """Where a row of the current sample starts."""
    address = operand.address + head * operand.head_stride + row * operand.row_stride
    for axis in range(job.batch_axes):
        address += work.batch_index[axis] * batch_strides(operand)[axis]
    return address


@helper
def row_address(job: LinearJob, work: Workspace, operand: Operand, row: int) -> int:
    """Where a row of the current query head starts."""
    return address_in(job, work, operand, work.head, row)


@helper
def _load_projection(job: LinearJob, work: Workspace, address: int) -> None:
    for first in range(0, job.features, LANES):
        count = smaller(job.features - first, LANES)
        fill(work.rows + count * work.dim, (LANES - count) * work.dim, 0.0)
        for row in range(count):
            source = address + (first + row) * job.projection.row_stride
            read_row(work.rows + row * work.dim, job.projection, source, job.dim, job.projection_scale)
        transpose(work.projection + first, work.stride, work.rows, work.dim, LANES, job.dim)
    work.projection_source = address


@helper
def _select_head(job: LinearJob, work: Workspace, item: int) -> None:
    work.head, sample = item % job.heads, item // job.heads
    work.kv_head, work.ahead.count, work.pending = work.head // job.group, 0, 0.0
    for axis in range(job.batch_axes):
        work.batch_index[axis] = sample % job.batch_shape[axis]
        sample //= job.batch_shape[axis]
    if job.projection.given and row_address(job, work, job.projection, 0) != work.projection_source:
        _load_projection(job, work, row_address(job, work, job.projection, 0))


def kernel_over(run_head: Callable[[LinearJob, Workspace], None]) -> Callable[[Queue, LinearJob, Arena], None]:
    """The kernel that gives each thread a workspace and calls `run_head` until no head is left."""

    @inline
    def run(queue: Queue, job: LinearJob, work: Workspace) -> None:
        work.reversed, work.projection_source = job.sweep == KEYS, 0
        fill(work.ones, work.stride + CHUNK, 1.0)
        for lane in range(CHUNK):
            work.lanes[lane] = lane
        item = take_item(queue)
        while item >= 0:
            _select_head(job, work, item // job.pieces)
            work.piece = item % job.pieces
            run_head(job, work)
            item = take_item(queue)

    return kernel_in_arena(_lay_out, run)
