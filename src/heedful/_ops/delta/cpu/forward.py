"""The forward kernel, for any number of tokens. An item is a head of one sequence, or some of its strips."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.rows import write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import smaller
from heedful._ops.delta.cpu.job import SEGMENT, STRIP, DeltaJob
from heedful._ops.delta.cpu.tokens import advance
from heedful._ops.delta.cpu.workspace import Workspace, address_in, lay_out, read_state, select_head, write_state


@helper
def _run_item(job: DeltaJob, work: Workspace, item: int) -> None:
    select_head(job, work, item // job.parts)
    part, strips = item % job.parts, work.end_strip
    work.first_strip, work.end_strip = part * strips // job.parts, (part + 1) * strips // job.parts
    column = work.first_strip * STRIP
    columns = smaller(work.end_strip * STRIP, job.value_dim) - column
    read_state(job, work, work.state, job.state)
    for first in range(work.first_token, work.end_token, SEGMENT):
        count = smaller(work.end_token - first, SEGMENT)
        advance(job, work, first, count)
        address = address_in(job, work, job.out, work.head, first) + column * job.out.column_stride
        for row in range(count):
            write_row(
                job.out, address + row * job.out.row_stride, work.out + row * work.width + column, columns, 1.0, False
            )
    if job.new_state.given:
        write_state(job, work, job.new_state, work.state)


@inline
def _run(queue: Queue, job: DeltaJob, work: Workspace) -> None:
    item = take_item(queue)
    while item >= 0:
        _run_item(job, work, item)
        item = take_item(queue)


delta_forward = kernel_in_arena(lay_out, _run)
