"""The blocks that a tile meets, and which of their pairs are visible."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import any_of, clamp
from heedful._gpu.operands import Lanes, Tile, address, element, load_rows, load_tile, unpadded
from heedful._ops.attention.triton import ranges
from heedful._ops.attention.triton.job import EDGE, EXTRA, WHOLE, AttentionJob, Block, Problem, Walk
from heedful._ops.attention.triton.scores import pair_element
from heedful._ops.neighborhood.triton import boxes


@triton.jit
def start(job: AttentionJob, program: tl.tensor, owns_keys: tl.constexpr) -> tuple[Problem, Lanes, Walk]:
    problem = ranges.locate(job, program, owns_keys)
    if job.axes is None:
        own, walk = ranges.own_lanes(job, problem, owns_keys)
    else:
        own, walk = boxes.own_lanes(job, problem, owns_keys)
    return problem, own, walk


@triton.jit
def steps(job: AttentionJob, walk: Walk, phase: tl.constexpr) -> tl.tensor:
    if phase == EXTRA:
        count = tl.cdiv(tl.cast(job.extra_count, tl.int32), job.other)
    else:
        count = walk.whole_steps if phase == WHOLE else walk.edge_steps
    return count


@triton.jit
def meet(
    job: AttentionJob,
    problem: Problem,
    own: Lanes,
    walk: Walk,
    step: tl.tensor,
    phase: tl.constexpr,
    owns_keys: tl.constexpr,
) -> Block:
    if phase == EXTRA:
        index = step * job.other + tl.arange(0, job.other)
        other = Lanes(problem.head + tl.zeros_like(index), index, job.k_length + index, index < job.extra_count)
        visible = tl.broadcast_to(other.valid[None, :], (job.own, job.other))
        entries = tl.zeros(visible.shape, tl.int32)
    else:
        if job.axes is None:
            other, visible, entries = ranges.meet(job, problem, own, walk, step, phase, owns_keys)
        else:
            other, visible, entries = boxes.meet(job, problem, walk, step, phase, owns_keys)
        if job.key_mask is not None and not owns_keys:
            other = unpadded(job.key_mask, problem.sample, other)
            visible &= other.valid[None, :]
        if job.mask is not None:
            inside = own.valid[:, None] & other.valid[None, :]
            visible &= tl.load(pair_element(job.mask, problem, own, other, owns_keys), inside, 0) != 0
    return Block(other, visible, entries)


@triton.jit
def is_seen(block: Block) -> tl.tensor:
    """Only for a `mask`: a branch around its loads keeps a loop from being pipelined."""
    return any_of(block.visible)


@triton.jit
def _in_pages(job: AttentionJob, problem: Problem, keys: Lanes) -> tuple[Tile, Tile]:
    """Whatever the table holds, the rows lie inside the cache."""
    pages = job.pages
    entries = element(pages.table, problem.sample, 0, problem.sequence, keys.place // pages.size)
    page, place = clamp(tl.load(entries, keys.valid, 0), 0, pages.total - 1).to(tl.int64), keys.place % pages.size
    k_rows = address(job.k, problem.sample, keys.head, place) + page * pages.k_stride
    v_rows = address(job.v, problem.sample, keys.head, place) + page * pages.v_stride
    k = load_rows(job.k, k_rows, keys.valid, job.dim, problem.part)
    return k, load_rows(job.v, v_rows, keys.valid, job.value_dim, problem.part)


@triton.jit
def keys_and_values(job: AttentionJob, problem: Problem, keys: Lanes, phase: tl.constexpr = EDGE) -> tuple[Tile, Tile]:
    if job.pages is None:
        k = load_tile(job.extra_keys if phase == EXTRA else job.k, problem.sample, keys, job.dim, problem.part)
        v = load_tile(job.extra_values if phase == EXTRA else job.v, problem.sample, keys, job.value_dim, problem.part)
    else:
        k, v = _in_pages(job, problem, keys)
    return k, v
