"""The kernel, forward and backward."""

import math

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_floats
from heedful._cpu.simd.functions import INFINITY
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.records import Record, record, start_of_sample
from heedful._cpu.simd.rows import dot, fill, read_row, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import (
    absolute,
    first_lane,
    fma,
    lane_maximum,
    load,
    maximum,
    splat,
    square_root,
    store,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.cosine.cpu.plan import RowsJob

record(RowsJob)
_SAFE_SQUARES = 2.0**60  # between this and its inverse, a sum of squares has lost nothing to the exponent's range


@record
class Workspace(Record):
    row: Floats
    gradient: Floats


@inline
def _lay_out(job: RowsJob, work: Workspace, arena: Arena) -> None:
    work.row, work.gradient = take_floats(arena, whole_vectors(job.dim)), take_floats(arena, whole_vectors(job.dim))


@helper
def _divide_by_largest(row: Floats, dim: int) -> float:
    """It returns that element's size, and leaves a row of zeros alone."""
    sizes = splat(0.0)
    for column in range(0, dim, LANES):
        sizes = maximum(absolute(load(row, column)), sizes)
    largest = lane_maximum(sizes)
    for column in range(0, dim if largest > 0 else 0, LANES):
        store(row, column, load(row, column) / splat(largest))
    return largest


@inline
def _measure(row: Floats, dim: int) -> tuple[float, float]:
    """The row's sum of squares, and what it first had to be divided by to keep that in range."""
    squares = dot(row, row, dim)
    if 1 / _SAFE_SQUARES < squares < _SAFE_SQUARES:
        return squares, 1.0
    divisor = _divide_by_largest(row, dim)
    return dot(row, row, dim), divisor


@inline
def _inverse_root(x: float) -> float:
    return 1.0 / first_lane(square_root(splat(x)))


@inline
def _head_of(job: RowsJob, operand: Operand, head: int) -> int:
    sample = start_of_sample(operand, job.batch_shape, job.batch_axes, head // job.heads)
    return sample + head % job.heads * operand.head_stride


@helper
def _normalize(job: RowsJob, work: Workspace, head: int, first: int, end: int) -> None:
    rows, out, row = _head_of(job, job.rows, head), _head_of(job, job.out, head), work.row
    for token in range(first, end):
        read_row(row, job.rows, rows + token * job.rows.row_stride, job.dim, 1.0)
        squares = _measure(row, job.dim)[0]
        factor = 0.0 if squares == 0 else _inverse_root(squares) if squares < INFINITY else math.nan
        write_row(job.out, out + token * job.out.row_stride, row, job.dim, factor, False)


@helper
def _differentiate(job: RowsJob, work: Workspace, head: int, first: int, end: int) -> None:
    """The gradient loses its part along the row, and is divided by the row's length."""
    rows, d_out, d_rows = _head_of(job, job.rows, head), _head_of(job, job.d_out, head), _head_of(job, job.d_rows, head)
    row, gradient = work.row, work.gradient
    for token in range(first, end):
        read_row(row, job.rows, rows + token * job.rows.row_stride, job.dim, 1.0)
        read_row(gradient, job.d_out, d_out + token * job.d_out.row_stride, job.dim, 1.0)
        (squares, divisor), factor = _measure(row, job.dim), 0.0
        if 0 < squares < INFINITY:
            along, factor = splat(-dot(row, gradient, job.dim) / squares), _inverse_root(squares) / divisor
            for column in range(0, job.dim, LANES):
                store(gradient, column, fma(load(row, column), along, load(gradient, column)))
        else:
            fill(gradient, job.dim, 0.0)
        write_row(job.d_rows, d_rows + token * job.d_rows.row_stride, gradient, job.dim, factor, False)


@inline
def _run(queue: Queue, job: RowsJob, work: Workspace) -> None:
    item = take_item(queue)
    while item >= 0:
        head, part = item // job.parts, item % job.parts
        first, end = part * job.tokens // job.parts, (part + 1) * job.tokens // job.parts
        if job.d_rows.given:
            _differentiate(job, work, head, first, end)
        else:
            _normalize(job, work, head, first, end)
        item = take_item(queue)


unit_rows = kernel_in_arena(_lay_out, _run)
