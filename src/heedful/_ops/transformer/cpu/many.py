"""The kernel for many tokens. A block of them stays in panels through every product and routine of the stage."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.target import PANEL
from heedful._ops.transformer.cpu.job import (
    ADD_PRODUCT,
    PACK,
    PROJECT,
    READ,
    READ_ENTRIES,
    READ_TRANSPOSED,
    ROUTINE,
    RowsJob,
    StepJob,
)
from heedful._ops.transformer.cpu.panels import (
    Block,
    Features,
    lay_out_block,
    read_tokens,
    read_transposed,
    row_of,
    select_block,
    width_of,
    write_tokens,
)
from heedful._ops.transformer.cpu.tokens import UNITS, WIDTH, call_routine, read_entries, taking_passes
from heedful._ops.transformer.cpu.weights import add_product, pack, start_with_bias


@helper
def _take_step(job: RowsJob, work: Block, step: StepJob, first: int, units: int) -> None:
    kind, size, column = step.kind, units * step.size, first * step.size
    source = Features(step.source + first * step.source_shift, size)
    target = Features(step.target + first * step.target_shift, size)
    if kind == READ:
        read_tokens(job, work, target, step.operand)
    elif kind == READ_TRANSPOSED:
        read_transposed(work, target, step.operand)
    elif kind == READ_ENTRIES:
        read_entries(work.entries + step.target, step.operand, 0, 0, size, 0.0)
    elif kind == ROUTINE:
        for panel in range(work.panels):
            Longs(work.argument)[UNITS], Longs(work.argument)[WIDTH] = units, width_of(work, panel)
            call_routine(step, work.argument, row_of(work, panel, 0), work.entries, first, PANEL)
    elif kind == PACK:
        pack(work, step, source, column)
    elif kind == PROJECT:
        start_with_bias(work, target, step, column)
        add_product(work, target, step, column, 0, Features(step.source, step.depth))
    elif kind == ADD_PRODUCT:
        add_product(work, Features(step.target, step.rows), step, 0, column, source)
    else:
        write_tokens(job, work, source, step, column)


_take_passes = taking_passes(_take_step)


@inline
def _run(queue: Queue, job: RowsJob, work: Block) -> None:
    item, current = take_item(queue), -1
    while item >= 0:
        select_block(job, work, item // job.parts)
        if work.tokens:  # items come in order, so a first part is always of a new block
            _take_passes(job, work, item % job.parts, item // job.parts != current)
        item, current = take_item(queue), item // job.parts


many_tokens = kernel_in_arena(lay_out_block, _run)
