"""The forward kernel, for any number of tokens. An item is a head of one sequence, or some of its strips."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.rows import write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import smaller
from heedful._ops.delta.cpu.job import SEGMENT, STRIP, DeltaJob
from heedful._ops.delta.cpu.step import is_step, take_step
from heedful._ops.delta.cpu.tokens import advance
from heedful._ops.delta.cpu.workspace import Workspace, address_in, lay_out, read_state, select_head, write_state


@helper
def _write_outputs(job: DeltaJob, work: Workspace, first: int, count: int, column: int, columns: int) -> None:
    address = address_in(job, work, job.out, work.head, first) + column * job.out.column_stride
    for row in range(count):
        source = work.out + row * work.width + column
        write_row(job.out, address + row * job.out.row_stride, source, columns, 1.0, False)


@helper
def _run_item(job: DeltaJob, work: Workspace, item: int) -> None:
    select_head(job, work, item // job.parts)
    part, strips = item % job.parts, work.end_strip
    work.first_strip, work.end_strip = part * strips // job.parts, (part + 1) * strips // job.parts
    column = work.first_strip * STRIP
    columns = smaller(work.end_strip * STRIP, job.value_dim) - column
    if is_step(job, work):
        take_step(job, work, column, column + columns)
        _write_outputs(job, work, work.first_token, 1, column, columns)
        return
    read_state(job, work, work.state, job.state)
    for first in range(work.first_token, work.end_token, SEGMENT):
        count = smaller(work.end_token - first, SEGMENT)
        advance(job, work, first, count)
        _write_outputs(job, work, first, count, column, columns)
    if job.new_state.given:
        write_state(job, work, job.new_state, work.state)


@inline
def _run(queue: Queue, job: DeltaJob, work: Workspace) -> None:
    item = take_item(queue)
    while item >= 0:
        _run_item(job, work, item)
        item = take_item(queue)


delta_forward = kernel_in_arena(lay_out, _run)
