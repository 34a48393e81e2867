"""The kernel for linear layers: a block of tokens times some of their rows, with what comes just before and after."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import larger, smaller
from heedful._ops.transformer.cpu.job import ProjectJob
from heedful._ops.transformer.cpu.panels import (
    Block,
    Features,
    lay_out_block,
    read_tokens,
    read_transposed,
    select_block,
    take_features,
    write_tokens,
)
from heedful._ops.transformer.cpu.pointwise import activate, join_branch, normalized, rotate_heads
from heedful._ops.transformer.cpu.tokens import Target, linear_at, target_of
from heedful._ops.transformer.cpu.weights import pack, project


@inline
def _lay_out(job: ProjectJob, work: Block, arena: Arena) -> None:
    lay_out_block(job, work, arena, job.dim, job.slice_rows)
    work.branch = take_features(arena, job, job.dim if job.branch.given else 0)
    work.cos, work.sin = take_features(arena, job, job.rotary_dim), take_features(arena, job, job.rotary_dim)


@helper
def _read_block(job: ProjectJob, block: Block, writes_joined: bool) -> Features:
    """The products' input, packed."""
    x = Features(block.x, job.dim)
    if job.x_is_transposed:
        read_transposed(block, x, job.x)
    else:
        read_tokens(job, block, x, job.x)
    if job.branch.given:
        read_tokens(job, block, Features(block.branch, job.dim), job.branch)
        join_branch(job.join, block, x)
        if writes_joined:
            write_tokens(job, block, x, Target(job.joined, 0, 0), 0)
    if job.cos.given:
        read_tokens(job, block, Features(block.cos, job.rotary_dim), job.cos)
        read_tokens(job, block, Features(block.sin, job.rotary_dim), job.sin)
    return pack(block, block.packed, normalized(job.norm, block, block.x, x, job.dim)) if job.first.rows else x


@helper
def _write_rows(job: ProjectJob, block: Block, index: int, first: int, end: int, packed: Features) -> None:
    """Those of the rows from `first` to `end` that the linear layer with this index has."""
    weights = linear_at(job, index)
    end = smaller(end, weights.rows)
    for row in range(larger(first, 0), end, job.slice_rows):
        rows = Features(block.hidden, smaller(end - row, job.slice_rows))
        project(block, rows, weights, row * weights.spacing, packed)
        activate(job, block, rows, row, packed)
        if index < 2:
            normalized(job.k_norm if index else job.q_norm, block, block.hidden, rows, job.head_dim)
            if job.cos.given:
                rotate_heads(block, rows, job.head_dim, job.rotary_dim)
        write_tokens(job, block, rows, target_of(job, weights), row)


@inline
def _run(queue: Queue, job: ProjectJob, work: Block) -> None:
    item, current, packed = take_item(queue), -1, Features(work.x, 0)
    while item >= 0:
        if item // job.parts != current:
            current = item // job.parts
            select_block(job, work, current)
            packed = _read_block(job, work, item % job.parts == 0)  # items come in order, so a first part is new
        first = item % job.parts * job.part_rows  # among the rows of all three
        for index in range(3 if work.tokens else 0):
            _write_rows(job, work, index, first, first + job.part_rows, packed)
            first -= linear_at(job, index).rows
        item = take_item(queue)


project_block = kernel_in_arena(_lay_out, _run)
