"""One thread's scratch memory, and the query that it is working on: its rows, and its keys a block at a time."""

from collections.abc import Callable
from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import FLOAT32, Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_floats
from heedful._cpu.simd.dtypes import element_bytes, read_integer
from heedful._cpu.simd.functions import INFINITY, tanh
from heedful._cpu.simd.memory import CACHE_LINE, Floats, Longs, address_of, prefetch
from heedful._cpu.simd.records import Record, record, start_of_sample
from heedful._cpu.simd.rows import fill, read_row, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import larger, load, splat, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.sparse.cpu.job import BLOCK_KEYS, SparseJob
from heedful._ops.sparse.cpu.products import Listed, add_to_rows, find_dots

record(SparseJob)


@record
class Query(Record):
    sample: int
    kv_head: int
    part: int
    number: int
    place: int  # the next of its indices
    count: int  # of the block's keys
    keys: Annotated[Longs, BLOCK_KEYS]
    key_rows: Annotated[Longs, BLOCK_KEYS + 3]
    other_rows: Annotated[Longs, BLOCK_KEYS + 3]
    key_spare: Floats  # for rows that cannot be read in place
    other_spare: Floats
    q: Floats  # from here on, a row or a number for each head
    d_out: Floats
    sums: Floats
    scores: Floats
    d_scores: Floats
    slopes: Floats  # of the softcap
    row_max: Floats
    row_sum: Floats
    deltas: Floats


@inline
def _lay_out(job: SparseJob, work: Query, arena: Arena) -> None:
    widest, pairs = whole_vectors(larger(job.dim, job.value_dim)), job.group * BLOCK_KEYS + LANES
    work.key_spare, work.other_spare = take_floats(arena, BLOCK_KEYS * widest), take_floats(arena, BLOCK_KEYS * widest)
    work.q, work.d_out = take_floats(arena, job.group * widest), take_floats(arena, job.group * widest)
    work.sums, work.scores = take_floats(arena, job.group * widest), take_floats(arena, pairs)
    work.d_scores, work.slopes = take_floats(arena, pairs), take_floats(arena, pairs)
    work.row_max, work.row_sum = take_floats(arena, job.group), take_floats(arena, job.group)
    work.deltas = take_floats(arena, job.group)


@inline
def _head_address(job: SparseJob, work: Query, operand: Operand, head: int) -> int:
    return start_of_sample(operand, job.batch_shape, job.batch_axes, work.sample) + head * operand.head_stride


@helper
def own_row(job: SparseJob, work: Query, operand: Operand, head: int) -> int:
    """The address of the query's row, for this head of the group."""
    return _head_address(job, work, operand, work.kv_head * job.group + head) + work.number * operand.row_stride


@inline
def scale_of(job: SparseJob, work: Query, head: int) -> float:
    return Floats(own_row(job, work, job.scales, head))[0] if job.scales.given else job.scale


@helper
def read_own_row(
    job: SparseJob, work: Query, target: Floats, operand: Operand, head: int, count: int, factor: float
) -> None:
    read_row(target + head * whole_vectors(count), operand, own_row(job, work, operand, head), count, factor)


@helper
def next_block(job: SparseJob, work: Query) -> bool:
    """Take the query's next keys, and tell whether there are any."""
    indices, count, place = job.indices, 0, work.place
    address = _head_address(job, work, indices, work.kv_head) + work.number * indices.row_stride
    while count < BLOCK_KEYS and place < job.chosen:
        work.keys[count] = key = read_integer(address + place * indices.column_stride, indices.dtype)
        count, place = count + ((key >= 0) & (key < job.k_length)), place + 1
    work.count, work.place = count, place
    return count > 0


@inline
def _is_in_vectors(operand: Operand, count: int) -> bool:
    return operand.dtype == FLOAT32 and operand.column_stride == 4 and count % LANES == 0


@inline
def _listed(work: Query, addresses: Longs, first: int, stride: int, is_spare: bool, count: int) -> Listed:
    for slot in range(work.count):
        addresses[slot] = first + (slot if is_spare else work.keys[slot]) * stride
    for slot in range(work.count, work.count + 3):
        addresses[slot] = addresses[work.count - 1]
    return Listed(addresses, work.count, whole_vectors(count))


@helper
def list_rows(job: SparseJob, work: Query, operand: Operand, count: int, addresses: Longs, spare: Floats) -> Listed:
    first, stride, width = _head_address(job, work, operand, work.kv_head), operand.row_stride, whole_vectors(count)
    for slot in range(work.count if job.prefetches else 0):
        for offset in range(0, count * element_bytes(operand.dtype), CACHE_LINE):
            prefetch(first + work.keys[slot] * stride + offset)
    if _is_in_vectors(operand, count):
        return _listed(work, addresses, first, stride, False, count)
    for slot in range(work.count):
        read_row(spare + slot * width, operand, first + work.keys[slot] * stride, count, 1.0)
    return _listed(work, addresses, address_of(spare), 4 * width, True, count)


@helper
def add_to_gradient(job: SparseJob, work: Query, gradient: Operand, count: int, own: Floats, factors: Floats) -> None:
    """To the block's rows, in this part's copy."""
    stride, width, spare = gradient.row_stride, whole_vectors(count), work.other_spare
    first = _head_address(job, work, gradient, work.kv_head) + work.part * job.k_length * stride
    if _is_in_vectors(gradient, count):
        add_to_rows(_listed(work, work.other_rows, first, stride, False, count), own, factors, job.group)
        return
    fill(spare, work.count * width, 0.0)
    add_to_rows(_listed(work, work.other_rows, address_of(spare), 4 * width, True, count), own, factors, job.group)
    for slot in range(work.count):
        write_row(gradient, first + work.keys[slot] * stride, spare + slot * width, count, 1.0, True)


@helper
def find_scores(job: SparseJob, work: Query, keys: Listed) -> None:
    """The final ones, followed by -inf up to a whole vector."""
    find_dots(work.scores, keys, work.q, job.group)
    for start in range(0, job.group * BLOCK_KEYS, BLOCK_KEYS):
        for index in range(start, start + work.count if job.softcap else start, LANES):
            squashed = tanh(load(work.scores, index) / splat(job.softcap))
            store(work.scores, index, squashed * splat(job.softcap))
            store(work.slopes, index, splat(1.0) - squashed * squashed)
        for slot in range(work.count, whole_vectors(work.count)):
            work.scores[start + slot] = -INFINITY


def kernel_over(take_query: Callable[[SparseJob, Query], None]) -> Callable[[Queue, SparseJob, Arena], None]:
    @inline
    def run(queue: Queue, job: SparseJob, work: Query) -> None:
        item = take_item(queue)
        while item >= 0:
            problem, work.part = item // job.parts, item % job.parts
            work.sample, work.kv_head = problem // job.kv_heads, problem % job.kv_heads
            queries = job.end_query - job.first_query
            for index in range(work.part * queries // job.parts, (work.part + 1) * queries // job.parts):
                work.number, work.place = job.first_query + index, 0
                for head in range(job.group):
                    read_own_row(job, work, work.q, job.q, head, job.dim, scale_of(job, work, head))
                take_query(job, work)
            item = take_item(queue)

    return kernel_in_arena(_lay_out, run)
