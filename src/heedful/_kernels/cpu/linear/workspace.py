"""One thread's scratch memory, and the head that it is working on.

Sources lie in rows, with their features along the lanes. Readers lie in *panels*, panel[x, token], with tokens along
the lanes. Every product then broadcasts one side, and each side's maximum needs no horizontal operation.
"""

from collections.abc import Callable
from typing import Annotated

from heedful._kernels.cpu.jobs import Operand, Queue
from heedful._kernels.cpu.linear.job import CHUNK, KEYS, LinearJob
from heedful._kernels.cpu.simd.language import helper, inline
from heedful._kernels.cpu.simd.lookahead import Lookahead
from heedful._kernels.cpu.simd.memory import (
    CACHE_LINE,
    Floats,
    Ints,
    Longs,
    Record,
    address_of,
    batch_strides,
    free,
    malloc,
    record,
    size_of,
    take_item,
)
from heedful._kernels.cpu.simd.rows import fill, read_row, transpose
from heedful._kernels.cpu.simd.vectors import larger, smaller, whole_vectors
from heedful._kernels.cpu.target import LANES

record(LinearJob)
_LINE_FLOATS = CACHE_LINE // 4


@record
class Workspace(Record):
    ahead: Lookahead
    used: int  # the address up to which room has been handed out
    dim: int  # the strides of rows: of q and k,
    width: int  # of values with their extra column,
    stride: int  # and of features

    batch_index: Longs
    head: int
    kv_head: int
    reversed: bool
    projection: Floats  # (dim, features), scaled
    projection_source: int

    # The state is (value_dim + 1, features). For FAVOR, each feature's sums are divided by exp(reference).
    state: Floats
    reference: Floats
    peaks: Floats  # the largest log-feature among its sources
    keep: Floats  # the factors that take the state to a new reference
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
    rows: Floats  # q or k; also results on their way out
    values: Floats
    sources: Floats

    lanes: Annotated[Floats, CHUNK]  # 0, 1, 2, ...
    factors: Annotated[Floats, CHUNK]  # for each reader, of all its results; 0 at padding
    shares: Annotated[Floats, CHUNK]
    pairs: Annotated[Floats, CHUNK * CHUNK]  # (slot, reader)
    own_pairs: Annotated[Floats, CHUNK]  # each slot's pair with the reader at its own token
    reader_rows: Floats
    panel: Floats  # the readers' q or k; then their results
    probes: Floats  # the readers' own values, in the backward pass
    projected: Floats
    readers: Floats
    d_readers: Floats


_HEAD_BYTES = size_of(Workspace) + size_of(Lookahead)
_WORKSPACE_BYTES = size_of(Workspace)


@helper
def _take(work: Workspace, count: int) -> Floats:
    start = work.used
    work.used = (start + 4 * count + CACHE_LINE - 1) & -CACHE_LINE
    return Floats(start)


@helper
def _allocate(job: LinearJob) -> tuple[Workspace, int]:
    """A workspace and the address to free. That is 0 if there was no room."""
    dim, width = whole_vectors(job.dim), whole_vectors(job.value_dim + 1)
    # An odd number of lines, or a column's lines would all compete for the same few sets of the cache.
    stride = ((job.features + _LINE_FLOATS - 1) // _LINE_FLOATS | 1) * _LINE_FLOATS
    widest, projected_dim = larger(dim, width), dim if job.projection.given else 0
    floats = stride * (projected_dim + width + 4 + 4 * CHUNK) + CHUNK * (5 * widest + 1) + 2 * job.batch_axes
    allocation = malloc(_HEAD_BYTES + 4 * floats + 16 * CACHE_LINE)
    if allocation == 0:
        return Workspace(0), 0

    start = (allocation + CACHE_LINE) & -CACHE_LINE
    work = Workspace(start)
    work.ahead, work.used = Lookahead(start + _WORKSPACE_BYTES), start + _HEAD_BYTES
    work.dim, work.width, work.stride = dim, width, stride
    work.reversed, work.projection_source = job.sweep == KEYS, 0
    work.batch_index = Longs(address_of(_take(work, 2 * job.batch_axes)))
    work.projection, work.state = _take(work, projected_dim * stride), _take(work, width * stride)
    work.reference, work.peaks, work.keep = _take(work, stride), _take(work, stride), _take(work, stride)
    work.ones, work.sources = _take(work, stride + CHUNK), _take(work, CHUNK * stride)
    work.rows, work.reader_rows = _take(work, CHUNK * widest), _take(work, CHUNK * widest)
    work.values, work.probes = _take(work, CHUNK * widest), _take(work, CHUNK * widest)
    work.panel, work.projected = _take(work, CHUNK * widest), _take(work, CHUNK * stride)
    work.readers, work.d_readers = _take(work, CHUNK * stride), _take(work, CHUNK * stride)
    fill(work.ones, stride + CHUNK, 1.0)
    for lane in range(CHUNK):
        work.lanes[lane] = lane
    return work, allocation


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


def kernel_over(run_head: Callable[[LinearJob, Workspace], None]) -> Callable[[Queue, LinearJob], None]:
    """The kernel that gives each thread a workspace and calls `run_head` until no head is left."""

    def kernel(queue: Queue, job: LinearJob) -> None:
        work, allocation = _allocate(job)
        if allocation == 0:
            queue.out_of_memory = True
            return
        item = take_item(queue)
        while item >= 0:
            _select_head(job, work, item)
            run_head(job, work)
            item = take_item(queue)
        free(allocation)

    return kernel
