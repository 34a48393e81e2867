"""The kernel that summarises a mask function. An item is a row of cells, of one sample and head."""

from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.runtime.runner import call_kernel
from heedful._cpu.simd.arena import Arena, kernel_in_arena
from heedful._cpu.simd.integers import at_most
from heedful._cpu.simd.memory import Bytes, Floats, Ints
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import (
    lane_numbers,
    lane_sum,
    load,
    smaller,
    splat,
    splat_word,
    store_words,
    whole_vectors,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.calling import address_of_arguments
from heedful._ops.attention.cpu.job import BLOCK_KEYS, SummaryJob
from heedful._ops.attention.cpu.workspace import RoutineArguments

record(SummaryJob)


@record
class _Workspace(Record):
    routine: Annotated[RoutineArguments, 1]
    queries: Annotated[Ints, PANEL]
    heads: Annotated[Ints, PANEL]
    keys: Annotated[Ints, BLOCK_KEYS]
    kept: Annotated[Floats, BLOCK_KEYS * PANEL]


@inline
def _count_from(target: Ints, first: int, count: int) -> None:
    """Spare lanes repeat the last."""
    for lane in range(0, count, LANES):
        store_words(target, lane, at_most(lane_numbers() + splat_word(first + lane), splat_word(first + count - 1)))


@helper
def _summarize_keys(job: SummaryJob, work: _Workspace, flags: Bytes, first: int, end: int) -> None:
    a = work.routine
    for start in range(first, end, BLOCK_KEYS):
        if flags[0] and not flags[1]:  # it is partial, whatever else it holds
            return
        a.key_count = smaller(end - start, BLOCK_KEYS)
        _count_from(work.keys, start, a.key_count)
        call_kernel(job.routine, address_of_arguments(a))
        total = splat(0.0)
        for slot in range(a.key_count):
            row = splat(0.0)  # summed apart, so that the additions overlap
            for lane in range(0, a.width, LANES):
                row = row + load(work.kept, slot * PANEL + lane)
            total = total + row
        kept = lane_sum(total)
        flags[0], flags[1] = 1 if kept > 0 else flags[0], 0 if kept < a.key_count * a.width else flags[1]


@helper
def _summarize_row(job: SummaryJob, work: _Workspace, item: int) -> None:
    a, row = work.routine, item % job.rows
    flags, a.sample = Bytes(job.blocks.address + 2 * item * job.columns), item // (job.rows * job.heads)
    for lane in range(PANEL):
        work.heads[lane] = item // job.rows % job.heads
    for column in range(job.columns):
        flags[2 * column], flags[2 * column + 1] = 0, 1
    end = smaller((row + 1) * job.cell_queries, job.q_length)
    for first in range(row * job.cell_queries, end, PANEL):
        a.row_count = smaller(end - first, PANEL)
        a.width = whole_vectors(a.row_count)
        _count_from(work.queries, first, a.row_count)
        for column in range(job.columns):
            key = column * job.cell_keys
            _summarize_keys(job, work, flags + 2 * column, key, smaller(key + job.cell_keys, job.k_length))


@inline
def _lay_out(job: SummaryJob, work: _Workspace, arena: Arena) -> None:
    a = work.routine
    a.queries, a.heads, a.keys, a.results = work.queries, work.heads, work.keys, work.kept
    a.floats, a.float_stride, a.last_float = job.floats.address, job.floats.column_stride, job.last_float
    a.integers, a.integer_stride, a.last_integer = job.integers.address, job.integers.column_stride, job.last_integer


@inline
def _run(queue: Queue, job: SummaryJob, work: _Workspace) -> None:
    item = take_item(queue)
    while item >= 0:
        _summarize_row(job, work, item)
        item = take_item(queue)


summarize_mask = kernel_in_arena(_lay_out, _run)
