"""The kernel for all of a layer that follows its attention. The MLP's wide activations never leave the cache."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.choice import GROUP
from heedful._cpu.products.product import elements_per_word
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import larger, smaller
from heedful._ops.transformer.cpu.job import FinishJob
from heedful._ops.transformer.cpu.panels import (
    Block,
    Features,
    lay_out_block,
    read_tokens,
    select_block,
    take_features,
    write_tokens,
)
from heedful._ops.transformer.cpu.pointwise import activate, join_branch, normalized
from heedful._ops.transformer.cpu.tokens import Target
from heedful._ops.transformer.cpu.weights import add_product, pack, project, start_with_bias


@inline
def _lay_out(job: FinishJob, work: Block, arena: Arena) -> None:
    lay_out_block(job, work, arena, larger(job.dim, job.inner), GROUP)
    work.branch, work.source = take_features(arena, job, job.dim), take_features(arena, job, larger(job.dim, job.inner))
    work.packed_hidden = take_features(arena, job, GROUP if elements_per_word() > 1 else 0)


@helper
def _finish_block(job: FinishJob, block: Block) -> None:
    x, branch, attended = Features(block.x, job.dim), Features(block.branch, job.dim), Features(block.source, job.inner)
    read_tokens(job, block, attended, job.attended)
    project(block, branch, job.o, 0, pack(block, block.packed, attended))
    read_tokens(job, block, x, job.x)
    join_branch(job.first_join, block, x)

    packed = pack(block, block.packed, normalized(job.norm, block, block.source, x, job.dim))
    start_with_bias(block, branch, job.down, 0)
    for first in range(0, job.up.rows, GROUP):
        hidden = Features(block.hidden, smaller(job.up.rows - first, GROUP))
        project(block, hidden, job.up, first, packed)
        activate(job, block, hidden, first, packed)
        add_product(block, branch, job.down, 0, first, pack(block, block.packed_hidden, hidden))
    join_branch(job.second_join, block, x)
    write_tokens(job, block, x, Target(job.out, 0, 0), 0)


@inline
def _run(queue: Queue, job: FinishJob, work: Block) -> None:
    item = take_item(queue)
    while item >= 0:
        select_block(job, work, item)
        if work.tokens:
            _finish_block(job, work)
        item = take_item(queue)


finish_block = kernel_in_arena(_lay_out, _run)
