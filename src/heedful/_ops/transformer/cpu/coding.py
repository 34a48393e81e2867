"""The kernels that pack a weight into a format, and unpack its rows to floats.

Packing gives the same bytes on every processor: a lane is one row or column, and no operation is fused.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.choice import LEVELS, RUN, weight_offset
from heedful._cpu.products.formats import INT4_RUN, TABLES, VALUE_OFFSET
from heedful._cpu.products.packing import ROUNDER, mix, mix_along, store_low_bytes
from heedful._cpu.products.unpacking import unpack_rows
from heedful._cpu.products.views import Rows, Stored
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.memory import Bytes, Floats, Ints, Longs, address_of
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row, transpose, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import (
    Words,
    absolute,
    bits_of,
    from_bits,
    lane_numbers,
    load,
    load_words,
    select,
    smaller,
    splat,
    splat_word,
    square_root,
    store,
    store_words,
)
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import MEASURED_COLUMNS, CodingJob
from heedful._ops.transformer.cpu.tokens import tables_of

record(CodingJob)
_GROUP = RUN // 2  # values that share a table
_OFFSET = weight_offset()
_TINY = 1e-35


@record
class Lines(Record):
    rows: Floats  # LANES x width
    lanes: Floats  # the same, transposed
    mixed: Floats
    factors: Floats
    run: int  # of int8 values
    costs: Ints


@inline
def _lay_out(job: CodingJob, work: Lines, arena: Arena) -> None:
    size = LANES * (job.width + MEASURED_COLUMNS)
    work.rows, work.lanes, work.mixed = take_floats(arena, size), take_floats(arena, size), take_floats(arena, size)
    work.factors, work.run, work.costs = (
        take_floats(arena, job.width),
        take_bytes(arena, RUN),
        Ints(take_bytes(arena, 4 * LANES)),
    )


@inline
def _at(operand: Operand, matrix: int, row: int, column: int) -> int:
    return operand.address + matrix * operand.head_stride + row * operand.row_stride + column * operand.column_stride


@helper
def _read(target: Floats, operand: Operand, address: int, count: int) -> None:
    read_row(target, operand, address, count, 1.0)


@helper
def _write(operand: Operand, address: int, source: Floats, count: int) -> None:
    write_row(operand, address, source, count, 1.0, False)


@helper
def _measure_columns(job: CodingJob, work: Lines, matrix: int, first: int) -> None:
    """Each one's factor is the root of its mean magnitude."""
    count, sums = smaller(job.depth - first, MEASURED_COLUMNS), work.lanes
    fill(sums, MEASURED_COLUMNS, 0.0)
    for row in range(job.rows):
        _read(work.rows, job.floats, _at(job.floats, matrix, row, first), count)
        for column in range(0, count, LANES):
            store(sums, column, load(sums, column) + absolute(load(work.rows, column)))
    for column in range(0, count, LANES):
        store(sums, column, square_root(load(sums, column) / splat(job.rows)))
    _write(job.columns, _at(job.columns, 0, matrix, first), sums, smaller(job.width - first, MEASURED_COLUMNS))


@inline
def _least(x: Words, y: Words) -> Words:
    return bits_of(select(x < y, from_bits(x), from_bits(y)))


@inline
def _value(run: Bytes, group: int, index: int) -> int:
    """A group has 16 values from each half of the run."""
    return run[group * (_GROUP // 2) + index % (_GROUP // 2) + index // (_GROUP // 2) * _GROUP] & 255


@helper
def _best_table(job: CodingJob, work: Lines, group: int) -> int:
    """A cost has the table's number in its low bits, so the least one names it."""
    least, run = splat_word(0x7FFFFFFF), Bytes(work.run)
    for first in range(0, TABLES, 4 * LANES):
        a = lane_numbers() + splat_word(first)
        b, c, d = a + splat_word(LANES), a + splat_word(2 * LANES), a + splat_word(3 * LANES)
        for index in range(_GROUP):
            errors = Ints(job.errors.address) + (_value(run, group, index) * TABLES + first)
            a, b = a + load_words(errors, 0), b + load_words(errors, LANES)
            c, d = c + load_words(errors, 2 * LANES), d + load_words(errors, 3 * LANES)
        least = _least(least, _least(_least(a, b), _least(c, d)))
    store_words(work.costs, 0, least)
    cost = work.costs[0]
    for lane in range(1, LANES):
        cost = smaller(cost, work.costs[lane])
    return cost % TABLES


@inline
def _write_codes(job: CodingJob, work: Lines, target: Bytes) -> None:
    run = Bytes(work.run)
    for group in range(2):
        table = _best_table(job, work, group)
        codes, target[_GROUP + group] = Bytes(job.codes.address + table), table
        for index in range(_GROUP // 2):
            low, high = _value(run, group, index), _value(run, group, index + _GROUP // 2)
            target[group * (_GROUP // 2) + index] = codes[low * TABLES] | codes[high * TABLES] << 4


@helper
def _pack_rows(job: CodingJob, work: Lines, matrix: int, first: int) -> None:
    count, width, factors = smaller(job.rows - first, LANES), job.width, Floats(0)
    for row in range(count):
        _read(work.rows + row * width, job.floats, _at(job.floats, matrix, first + row, 0), job.depth)
    transpose(work.lanes, LANES, work.rows, width, count, job.depth)
    if job.columns.given:
        factors = work.factors
        _read(factors, job.columns, _at(job.columns, 0, matrix, 0), width)
        for column in range(0, width, LANES):
            factor = load(factors, column)
            store(factors, column, select(factor == splat(0.0), factor, splat(1.0) / factor))
    largest = mix(work.mixed, Rows(work.lanes, LANES), job.depth, factors, False)
    inverse = select(splat(_TINY) < largest, splat(LEVELS) / largest, splat(0.0))
    for index in range(0, width * LANES, LANES):
        value = select(largest == largest, load(work.mixed, index) * inverse, splat(0.0))
        store(work.mixed, index, value + splat(ROUNDER + VALUE_OFFSET))
    store(work.lanes, 0, select(largest == largest, largest / splat(LEVELS * RUN), from_bits(splat_word(0x7FC00000))))
    _write(job.scales, _at(job.scales, 0, matrix, first), work.lanes, count)
    transpose(work.rows, width, work.mixed, LANES, width, count)
    for row in range(count):
        for run in range(width // RUN):
            target = _at(job.values, matrix, first + row, run * job.run_bytes)
            for index in range(0, RUN, LANES):
                rounded = load(work.rows, row * width + run * RUN + index)
                store_low_bytes((work.run if job.run_bytes == INT4_RUN else target) + index, rounded)
            if job.run_bytes == INT4_RUN:
                _write_codes(job, work, Bytes(target))


@inline
def _pack(queue: Queue, job: CodingJob, work: Lines) -> None:
    item = take_item(queue)
    while item >= 0:
        if job.values.given:
            _pack_rows(job, work, item // job.parts, item % job.parts * LANES)
        else:
            _measure_columns(job, work, item // job.parts, item % job.parts * MEASURED_COLUMNS)
        item = take_item(queue)


@helper
def _unpack_row(job: CodingJob, work: Lines, row: int, target: int) -> None:
    weights = Stored(_at(job.values, 0, row, 0), 0, job.run_bytes, tables_of(job.codebook))
    unpack_rows(Rows(work.lanes, 0), weights, 1, job.width // RUN)
    values = Bytes(address_of(work.lanes))
    for index in range(job.width):
        work.rows[index] = (values[index] & 255) - _OFFSET if _OFFSET else values[index]
    mix_along(work.mixed, work.rows, job.width, Floats(0))
    scale = splat(Floats(_at(job.scales, 0, 0, row))[0])
    for index in range(0, job.width, LANES):
        store(work.mixed, index, load(work.mixed, index) * scale * load(work.factors, index))
    _write(job.floats, target, work.mixed, job.depth)


@inline
def _unpack(queue: Queue, job: CodingJob, work: Lines) -> None:
    """An item is an equal part of the `chosen` rows."""
    fill(work.factors, job.width, 1.0)
    if job.columns.given:
        _read(work.factors, job.columns, job.columns.address, job.width)
    item = take_item(queue)
    while item >= 0:
        for index in range(item * job.rows // job.parts, (item + 1) * job.rows // job.parts):
            _unpack_row(job, work, Longs(_at(job.chosen, 0, 0, index))[0], _at(job.floats, 0, index, 0))
        item = take_item(queue)


pack_weight, unpack_weight = kernel_in_arena(_lay_out, _pack), kernel_in_arena(_lay_out, _unpack)
