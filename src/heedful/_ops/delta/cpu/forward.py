"""The forward kernel, for any number of tokens. An item is a head of one sequence, or some of its strips."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import smaller
from heedful._ops.delta.cpu.job import SEGMENT, DeltaJob
from heedful._ops.delta.cpu.step import is_step, take_step
from heedful._ops.delta.cpu.tokens import advance
from heedful._ops.delta.cpu.workspace import (
    Workspace,
    lay_out,
    read_state,
    select_head,
    write_columns,
    write_state,
)


@helper
def _run_item(job: DeltaJob, work: Workspace, item: int) -> None:
    select_head(job, work, item // job.parts, item % job.parts)
    if is_step(job, work):
        take_step(job, work, work.first_column, work.first_column + work.columns)
        write_columns(job, work, job.out, work.first_token, work.out, 1.0)
        return
    read_state(job, work, work.state, job.state)
    for first in range(work.first_token, work.end_token, SEGMENT):
        count = smaller(work.end_token - first, SEGMENT)
        advance(job, work, first, count)
        for row in range(count):
            write_columns(job, work, job.out, first + row, work.out + row * work.width, 1.0)
    if job.new_state.given:
        write_state(job, work, job.new_state, work.state)


@inline
def _run(queue: Queue, job: DeltaJob, work: Workspace) -> None:
    item = take_item(queue)
    while item >= 0:
        _run_item(job, work, item)
        item = take_item(queue)


delta_forward = kernel_in_arena(lay_out, _run)
