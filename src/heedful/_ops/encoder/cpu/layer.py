"""The two kernels."""

from collections.abc import Callable

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_floats
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import larger, smaller
from heedful._cpu.target import LANES, PANEL
from heedful._ops.encoder.cpu.panels import (
    MOVED_COLUMNS,
    Block,
    add_product,
    read_tokens,
    start_with_bias,
    write_tokens,
)
from heedful._ops.encoder.cpu.plan import LayerJob
from heedful._ops.encoder.cpu.pointwise import activate, add_branch, normalize

_SLICE = 384  # hidden features at a time: the MLP's wide activations never leave the cache


@inline
def _lay_out(job: LayerJob, work: Block, arena: Arena) -> None:
    wide, narrow = (job.panels * larger(job.dim, job.inner) + LANES) * PANEL, (job.panels * _SLICE + LANES) * PANEL
    work.ones, work.rows = take_floats(arena, PANEL), take_floats(arena, PANEL * MOVED_COLUMNS)
    work.x, work.branch, work.spare = take_floats(arena, wide), take_floats(arena, wide), take_floats(arena, wide)
    work.hidden, work.gate = take_floats(arena, narrow), take_floats(arena, narrow)


@inline
def _first_token(job: LayerJob, item: int) -> int:
    """Blocks are whole panels, since a narrower register tile is slower."""
    return smaller(item * ((job.tokens + PANEL - 1) // PANEL) // job.blocks * PANEL, job.tokens)


def _kernel_over(run_block: Callable[[LayerJob, Block], None]) -> Callable[[Queue, LayerJob, Arena], None]:
    @inline
    def run(queue: Queue, job: LayerJob, work: Block) -> None:
        block = work
        fill(block.ones, PANEL, 1.0)
        item = take_item(queue)
        while item >= 0:
            block.first = _first_token(job, item)
            block.tokens = _first_token(job, item + 1) - block.first
            block.panels = (block.tokens + PANEL - 1) // PANEL
            read_tokens(job, block, block.x, job.x, job.dim, True)
            run_block(job, block)
            item = take_item(queue)

    return kernel_in_arena(_lay_out, run)


@helper
def _project(
    job: LayerJob, block: Block, target: Floats, size: int, weight: Operand, bias: Operand, first: int, source: Floats
) -> None:
    """`size` outputs of a linear layer, from the `first` on."""
    start_with_bias(block, target, size, bias, first)
    add_product(block, target, size, weight, first, 0, source, job.dim)


@helper
def _write_projection(job: LayerJob, block: Block, weight: Operand, bias: Operand, first_column: int) -> None:
    for first in range(0, job.inner, _SLICE):
        size = smaller(job.inner - first, _SLICE)
        _project(job, block, block.hidden, size, weight, bias, first, block.x)
        write_tokens(job, block, block.hidden, size, first_column + first, False)


@helper
def _head(job: LayerJob, block: Block) -> None:
    if job.pre_norm:
        normalize(job, block, block.x, job.first_norm, job.first_norm_bias, job.first_epsilon)
    _write_projection(job, block, job.q, job.q_bias, 0)
    _write_projection(job, block, job.k, job.k_bias, job.inner)
    _write_projection(job, block, job.v, job.v_bias, 2 * job.inner)


@helper
def _tail(job: LayerJob, block: Block) -> None:
    read_tokens(job, block, block.spare, job.attended, job.inner, False)
    start_with_bias(block, block.branch, job.dim, job.o_bias, 0)
    add_product(block, block.branch, job.dim, job.o, 0, 0, block.spare, job.inner)
    add_branch(job, block, job.first_gain)
    if job.pre_norm:
        normalize(job, block, block.spare, job.second_norm, job.second_norm_bias, job.second_epsilon)
    else:
        normalize(job, block, block.x, job.first_norm, job.first_norm_bias, job.first_epsilon)

    source = block.spare if job.pre_norm else block.x
    start_with_bias(block, block.branch, job.dim, job.down_bias, 0)
    for first in range(0, job.hidden, _SLICE):
        size = smaller(job.hidden - first, _SLICE)
        _project(job, block, block.hidden, size, job.up, job.up_bias, first, source)
        if job.gate.given:
            _project(job, block, block.gate, size, job.gate, job.gate_bias, first, source)
        activate(job, block, size)
        add_product(block, block.branch, job.dim, job.down, 0, first, block.hidden, size)
    add_branch(job, block, job.second_gain)
    if not job.pre_norm:
        normalize(job, block, block.x, job.second_norm, job.second_norm_bias, job.second_epsilon)
    write_tokens(job, block, block.x, job.dim, 0, True)


encoder_head, encoder_tail = _kernel_over(_head), _kernel_over(_tail)
