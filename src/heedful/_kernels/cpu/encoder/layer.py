"""The two kernels."""

from collections.abc import Callable

from heedful._kernels.cpu.encoder.panels import (
    MOVED_COLUMNS,
    Block,
    add_product,
    read_tokens,
    start_with_bias,
    write_tokens,
)
from heedful._kernels.cpu.encoder.plan import LayerJob
from heedful._kernels.cpu.encoder.pointwise import activate, add_branch, normalize
from heedful._kernels.cpu.jobs import Operand, Queue
from heedful._kernels.cpu.simd.language import helper, inline
from heedful._kernels.cpu.simd.lookahead import Lookahead
from heedful._kernels.cpu.simd.memory import CACHE_LINE, Floats, free, malloc, size_of, take_item
from heedful._kernels.cpu.simd.rows import fill
from heedful._kernels.cpu.simd.vectors import larger, smaller
from heedful._kernels.cpu.target import LANES, PANEL

_SLICE = 384  # hidden features at a time: the MLP's wide activations never leave the cache
_BLOCK_BYTES, _HEAD_BYTES = size_of(Block), size_of(Block) + size_of(Lookahead)


@helper
def _allocate(job: LayerJob) -> tuple[Block, int]:
    """A block and the address to free. That is 0 if there was no room."""
    wide, narrow = (job.panels * larger(job.dim, job.inner) + LANES) * PANEL, (job.panels * _SLICE + LANES) * PANEL
    allocation = malloc(CACHE_LINE + _HEAD_BYTES + 4 * (PANEL * (2 + MOVED_COLUMNS) + 3 * wide + 2 * narrow))
    if allocation == 0:
        return Block(0), 0
    start = (allocation + CACHE_LINE) & -CACHE_LINE
    block = Block(start)
    block.ahead, block.ones = Lookahead(start + _BLOCK_BYTES), Floats(start + _HEAD_BYTES)
    block.rows = block.ones + 2 * PANEL
    block.x = block.rows + PANEL * MOVED_COLUMNS
    block.branch, block.spare, block.hidden = block.x + wide, block.x + 2 * wide, block.x + 3 * wide
    block.gate = block.hidden + narrow
    fill(block.ones, PANEL, 1.0)
    return block, allocation


@inline
def _first_token(job: LayerJob, item: int) -> int:
    """Blocks are whole panels, since a narrower register tile is slower."""
    return smaller(item * ((job.tokens + PANEL - 1) // PANEL) // job.blocks * PANEL, job.tokens)


def _kernel_over(run_block: Callable[[LayerJob, Block], None]) -> Callable[[Queue, LayerJob], None]:
    def kernel(queue: Queue, job: LayerJob) -> None:
        block, allocation = _allocate(job)
        if allocation == 0:
            queue.out_of_memory = True
            return
        item = take_item(queue)
        while item >= 0:
            block.first = _first_token(job, item)
            block.tokens = _first_token(job, item + 1) - block.first
            block.panels = (block.tokens + PANEL - 1) // PANEL
            read_tokens(job, block, block.x, job.x, job.dim, True)
            run_block(job, block)
            item = take_item(queue)
        free(allocation)

    return kernel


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
