"""From q . k to the final scores. The forward pass and both backward kernels run these same lines."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, clamp, tanh, widen
from heedful._gpu.operands import Lanes, Operand, address, element
from heedful._ops.attention.triton.job import EXTRA, AttentionJob, Block, Problem

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def by_query(x: tl.tensor, owns_keys: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, 0 if owns_keys else 1)


@triton.jit
def by_key(x: tl.tensor, owns_keys: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, 1 if owns_keys else 0)


@triton.jit
def pair_element(array: Operand, problem: Problem, own: Lanes, other: Lanes, owns_keys: tl.constexpr) -> tl.tensor:
    rows, keys = (other, own) if owns_keys else (own, other)
    head, query, key = by_query(rows.head, owns_keys), by_query(rows.token, owns_keys), by_key(keys.token, owns_keys)
    return element(array, problem.sample, head, query, key)


@triton.jit
def per_head(array: Operand, problem: Problem, rows: Lanes) -> tl.tensor:
    return tl.load(address(array, problem.sample, rows.head, problem.sequence))


@triton.jit
def weight_of(job: AttentionJob, below_peak: tl.tensor) -> tl.tensor:
    """The maximum is subtracted before any scaling, which could overflow, or round the two differently."""
    return tl.exp2(below_peak * (job.score_unit * LOG2_E))


@triton.jit
def final_scores(
    job: AttentionJob,
    problem: Problem,
    own: Lanes,
    block: Block,
    scores: tl.tensor,
    phase: tl.constexpr,
    owns_keys: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Those scores, -inf where hidden; which are visible; and the softcap's slope."""
    rows, keys = (block.lanes, own) if owns_keys else (own, block.lanes)
    visible, slopes = block.visible, tl.full(scores.shape, 1.0, tl.float32)
    inside = own.valid[:, None] & block.lanes.valid[None, :]
    if job.scales is not None:
        scores *= by_query(per_head(job.scales, problem, rows), owns_keys)
    elif not job.scales_late:
        scores *= job.scale
    if job.softcap is not None:
        squashed = tanh(scores * (1 / job.softcap))
        scores, slopes = squashed * job.softcap, 1 - squashed * squashed
    if job.alibi is not None:
        near = clamp(problem.offset, -(2**30), 2**30)  # the part that integers can add exactly
        behind = by_query(rows.place + near.to(tl.int32), owns_keys) - by_key(keys.place, owns_keys)
        distance = tl.abs(behind.to(tl.float32) + (problem.offset - near).to(tl.float32))
        scores -= by_query(per_head(job.alibi, problem, rows), owns_keys) * distance
    if job.bias is not None:
        bias = widen(tl.load(pair_element(job.bias, problem, own, block.lanes, owns_keys), inside, 0.0))
        scores, visible = scores + bias, visible & (bias != -INFINITY)
    if job.rpb is not None and phase != EXTRA:
        entries = element(job.rpb, problem.sample, by_query(rows.head, owns_keys), 0, block.entries)
        bias = tl.load(entries, visible & inside, 0.0)
        scores, visible = scores + bias, visible & (bias != -INFINITY)
    return tl.where(visible, scores, -INFINITY), visible, slopes
