"""The kernel for a window's products. An item is a run of one head's tokens."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.memory import Floats, Longs, address_of
from heedful._cpu.simd.records import Record, batch_strides, record
from heedful._cpu.simd.rows import fill, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, load, splat, store, store_sums
from heedful._cpu.target import LANES
from heedful._ops.windows.cpu.job import KEYS, PAIRS, QUERIES, Axis, Position, WindowsJob

record(WindowsJob)
_TOGETHER = 4  # partners, so that their sums do not wait for each other


@record
class Partners(Record):
    """Of a run of tokens along the last axis, on the two axes before it; and of one token, on all three."""

    outer_rows: Longs  # addresses
    outer_weights: Longs
    outer_count: int
    offsets: Longs  # what the last axis adds to a weight's address
    rows: Longs
    weights: Floats  # or the results, for the pairs
    zeros: Floats


@inline
def _lay_out(job: WindowsJob, work: Partners, arena: Arena) -> None:
    most = job.most_partners + _TOGETHER
    work.outer_rows, work.outer_weights = Longs(take_bytes(arena, 8 * most)), Longs(take_bytes(arena, 8 * most))
    work.rows, work.weights = Longs(take_bytes(arena, 8 * most)), take_floats(arena, most + LANES)
    work.offsets = Longs(take_bytes(arena, 8 * most))
    work.zeros = take_floats(arena, job.dim)


@inline
def _axis(job: WindowsJob, index: int) -> Axis:
    words, at = job.axes, 6 * index
    return Axis(words[at], words[at + 1], words[at + 2], words[at + 3], words[at + 4], words[at + 5])


@inline
def _position(job: WindowsJob, axis: Axis, position: int) -> Position:
    words, at = job.tables, axis.table + 3 * position
    return Position(words[at], words[at + 1], words[at + 2])


@inline
def _head_of(job: WindowsJob, side: Operand, head: int) -> int:
    return side.address + head // job.heads * batch_strides(side)[0] + head % job.heads * side.head_stride


@inline
def _weight_offset(job: WindowsJob, axis: Axis, position: int, index: int) -> int:
    """What this axis adds to the address of a pair's number, for the partner with this index."""
    if job.wanted != KEYS:
        return position * axis.token_step * job.pairs.row_stride + 4 * index * axis.slot_step
    query = _position(job, axis, position).first_partner + index * axis.dilation
    slot = position // axis.dilation - _position(job, axis, query).window_start
    return query * axis.token_step * job.pairs.row_stride + 4 * slot * axis.slot_step


@helper
def _list_outer(job: WindowsJob, work: Partners, head: int, line: int) -> None:
    side, first, second = job.queries if job.wanted == KEYS else job.keys, _axis(job, 0), _axis(job, 1)
    x, y, count = line // second.length, line % second.length, 0
    along_x, along_y = _position(job, first, x), _position(job, second, y)
    for i in range(along_x.partners):
        for j in range(along_y.partners):
            token = (along_x.first_partner + i * first.dilation) * first.token_step
            token += (along_y.first_partner + j * second.dilation) * second.token_step
            offset = _weight_offset(job, first, x, i) + _weight_offset(job, second, y, j)
            work.outer_rows[count] = _head_of(job, side, head) + token * side.row_stride
            work.outer_weights[count] = _head_of(job, job.pairs, head) + offset
            count += 1
    work.outer_count = count


@inline
def _list_partners(job: WindowsJob, work: Partners, axis: Axis, position: int) -> int:
    """In the order of a window's slots, and padded with rows of zeros. It returns their number."""
    own, stride = _position(job, axis, position), (job.queries if job.wanted == KEYS else job.keys).row_stride
    rows, weights, offsets, count = work.rows, work.weights, work.offsets, work.outer_count * own.partners
    partners, step = own.partners, axis.dilation * stride
    for outer in range(work.outer_count):
        first, run = work.outer_rows[outer] + own.first_partner * stride, rows + outer * partners
        for index in range(partners):
            run[index] = first + index * step
    if job.wanted == KEYS:  # a query's own weights lie side by side already
        place, table, row_stride = position // axis.dilation, job.tables, job.pairs.row_stride
        for index in range(partners):
            query = own.first_partner + index * axis.dilation
            offsets[index] = query * row_stride + 4 * (place - table[axis.table + 3 * query + 2])
        for outer in range(work.outer_count):
            first, run_weights = work.outer_weights[outer], weights + outer * partners
            for index in range(partners):
                run_weights[index] = Floats(first + offsets[index])[0]
    for index in range(count, count + _TOGETHER):
        rows[index] = address_of(work.zeros)
    return count


@inline
def _dots(work: Partners, query: Floats, count: int, dim: int) -> None:
    rows, results = work.rows, work.weights
    for index in range(0, count, _TOGETHER):
        w, x, y, z = Floats(rows[index]), Floats(rows[index + 1]), Floats(rows[index + 2]), Floats(rows[index + 3])
        a = b = c = d = splat(0.0)
        for column in range(0, dim, LANES):
            own = load(query, column)
            a, b = fma(load(w, column), own, a), fma(load(x, column), own, b)
            c, d = fma(load(y, column), own, c), fma(load(z, column), own, d)
        store_sums(results + index, a, b, c, d)


@inline
def _weighted_sum(job: WindowsJob, work: Partners, target: Floats, weights: Floats, count: int) -> None:
    """Two vectors of two partners at a time. With an odd number of vectors, the last is taken twice."""
    rows, dim = work.rows, job.dim
    for column in range(0, dim, 2 * LANES):
        second = column + LANES if column + LANES < dim else column
        a = b = c = d = splat(0.0)
        for index in range(count & 1, count, 2):
            x, y = Floats(rows[index]), Floats(rows[index + 1])
            of_x, of_y = splat(weights[index]), splat(weights[index + 1])
            a, b = fma(load(x, column), of_x, a), fma(load(x, second), of_x, b)
            c, d = fma(load(y, column), of_y, c), fma(load(y, second), of_y, d)
        if count & 1:
            x, of_x = Floats(rows[0]), splat(weights[0])
            a, b = fma(load(x, column), of_x, a), fma(load(x, second), of_x, b)
        store(target, column, a + c)
        store(target, second, b + d)


@helper
def _run_item(job: WindowsJob, work: Partners, head: int, first: int, end: int) -> None:
    last, position = _axis(job, 2), 0
    queries, keys, pairs = (
        _head_of(job, job.queries, head),
        _head_of(job, job.keys, head),
        _head_of(job, job.pairs, head),
    )
    for token in range(first, end):
        if token == first or position == last.length:
            position = token % last.length
            _list_outer(job, work, head, token // last.length)
        count = _list_partners(job, work, last, position)
        query, own_pairs = Floats(queries + token * job.queries.row_stride), pairs + token * job.pairs.row_stride
        if job.wanted == PAIRS:
            if job.dim == 2 * LANES:  # as constants, so that the query stays in registers
                _dots(work, query, count, 2 * LANES)
            elif job.dim == 4 * LANES:
                _dots(work, query, count, 4 * LANES)
            else:
                _dots(work, query, count, job.dim)
            write_row(job.pairs, own_pairs, work.weights, count, 1.0, False)
        elif job.wanted == QUERIES:
            _weighted_sum(job, work, query, Floats(own_pairs), count)
        else:
            _weighted_sum(job, work, Floats(keys + token * job.keys.row_stride), work.weights, count)
        position += 1


@inline
def _run(queue: Queue, job: WindowsJob, work: Partners) -> None:
    fill(work.zeros, job.dim, 0.0)
    item = take_item(queue)
    while item >= 0:
        part = item % job.parts
        _run_item(job, work, item // job.parts, part * job.tokens // job.parts, (part + 1) * job.tokens // job.parts)
        item = take_item(queue)


window_products = kernel_in_arena(_lay_out, _run)
