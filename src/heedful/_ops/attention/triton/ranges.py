"""Causality, windows, padding and packing, as the range of keys or queries that a tile can reach.

As on the CPU, a key head's *rows* are all its (query, head) pairs, so grouped heads share each read of the keys.
"""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import clamp
from heedful._gpu.operands import Lanes, Operand, element
from heedful._ops.attention import spec as call
from heedful._ops.attention.triton.job import EDGE, WHOLE, AttentionJob, Block, Problem, Walk

_FARTHEST = tl.constexpr(call.FARTHEST)
_SCAN = tl.constexpr(1024)


@triton.jit
def _bound(bounds: Operand, sample: tl.tensor, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return clamp(tl.load(element(bounds, sample, 0, 0, index)), 0, total).to(tl.int32)


@triton.jit
def _span(bounds: Operand, sample: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start, length = tl.cast(0, tl.int32), tl.cast(total, tl.int32)
    if bounds is not None:
        start = _bound(bounds, sample, sequence, total)
        length = tl.maximum(_bound(bounds, sample, sequence + 1, total) - start, 0)
    return start, length


@triton.jit
def _first_tile(job: AttentionJob, sample: tl.tensor, sequence: tl.tensor, owns_keys: tl.constexpr) -> tl.tensor:
    """With one spare tile for each sequence, its first follows from its start, and the host need not read that."""
    if owns_keys:
        start = _bound(job.k_bounds, sample, sequence, job.k_length)
    else:
        start = _bound(job.q_bounds, sample, sequence, job.q_length) * job.group
    return start // job.own + sequence


@triton.jit
def locate(job: AttentionJob, program: tl.tensor, owns_keys: tl.constexpr) -> Problem:
    part, program = (program % job.parts).to(tl.int32), program // job.parts
    split, sequence = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if job.splits is not None:
        split, program = (program % job.splits).to(tl.int32), program // job.splits
    tile, program = (program % job.tiles).to(tl.int32), program // job.tiles
    head, sample = (program % job.kv_heads).to(tl.int32), program // job.kv_heads
    if not owns_keys:
        tile = job.tiles - 1 - tile  # under causality the longest go first
    if job.q_bounds is not None:
        beyond = tl.cast(job.sequences, tl.int32)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            has_begun = _first_tile(job, sample, middle, owns_keys) <= tile
            sequence, beyond = tl.where(has_begun, middle, sequence), tl.where(has_begun, beyond, middle)
        tile = tl.maximum(tile - _first_tile(job, sample, sequence, owns_keys), 0)

    q_start, queries = _span(job.q_bounds, sample, sequence, job.q_length)
    k_start, keys = _span(job.k_bounds, sample, sequence, job.k_length)
    if job.pages is not None:
        keys = clamp(tl.load(element(job.pages.lengths, sample, 0, sequence, 0)), 0, keys).to(tl.int32)
    offset, lowest, highest = (keys - queries).to(tl.int64), -queries, keys
    if job.offsets is not None:
        offset = clamp(tl.load(element(job.offsets, sample, 0, 0, 0)), -_FARTHEST, _FARTHEST)
    elif job.q_offset is not None:
        offset = tl.cast(job.q_offset, tl.int64)
    if job.left is not None:
        lowest = clamp(offset - tl.cast(job.left, tl.int64), -queries, keys).to(tl.int32)
    if job.right is not None:
        highest = clamp(offset + tl.cast(job.right, tl.int64), -queries, keys).to(tl.int32)
    return Problem(sample, head, sequence, tile, split, part, q_start, queries, k_start, keys, offset, lowest, highest)


@triton.jit
def _lanes(job: AttentionJob, problem: Problem, index: tl.tensor, valid: tl.tensor, are_keys: tl.constexpr) -> Lanes:
    if are_keys:
        lanes = Lanes(problem.head + tl.zeros_like(index), problem.k_start + index, index, valid)
    else:
        place = index // job.group
        lanes = Lanes(problem.head * job.group + index % job.group, problem.q_start + place, place, valid)
    return lanes


@triton.jit
def _trimmed(job: AttentionJob, problem: Problem, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Without the padding at either end."""
    lowest, beyond = end, first
    for start in range(first, end, _SCAN):
        key = start + tl.arange(0, _SCAN)
        real = tl.load(element(job.key_mask, problem.sample, 0, 0, key), key < end, 0) != 0
        lowest = tl.minimum(lowest, tl.min(tl.where(real, key, end)))
        beyond = tl.maximum(beyond, tl.max(tl.where(real, key + 1, first)))
    return lowest, beyond


@triton.jit
def own_lanes(job: AttentionJob, problem: Problem, owns_keys: tl.constexpr) -> tuple[Lanes, Walk]:
    own_group: tl.constexpr = 1 if owns_keys else job.group
    other_group: tl.constexpr = job.group if owns_keys else 1
    if owns_keys:
        count, others, lowest, highest = problem.k_length, problem.q_length, -problem.highest, -problem.lowest
    else:
        count, others, lowest, highest = problem.q_length * job.group, problem.k_length, problem.lowest, problem.highest
    start = tl.minimum(problem.tile, tl.cdiv(count, job.own)) * job.own
    index = start + tl.arange(0, job.own)
    top, bottom = start // own_group, (tl.minimum(start + job.own, count) - 1) // own_group

    first = clamp(top + lowest, 0, others) * other_group
    end = tl.where(start < count, clamp(bottom + highest + 1, 0, others), 0) * other_group
    if job.splits is not None:
        share = tl.cdiv(tl.maximum(end - first, 0), job.splits * job.other) * job.other
        first, end = first + problem.split * share, tl.minimum(first + (problem.split + 1) * share, end)
    if job.key_mask is not None and not owns_keys:
        first, end = _trimmed(job, problem, first, tl.maximum(first, end))
    steps = tl.where(first < end, tl.cdiv(end, job.other) - first // job.other, 0)

    first_whole = tl.cdiv(tl.maximum(clamp(bottom + lowest, 0, others) * other_group, first), job.other)
    end_whole = tl.minimum(clamp(top + highest + 1, 0, others) * other_group, end) // job.other
    whole = tl.maximum(end_whole - first_whole, 0) * (1 if job.first_phase == WHOLE else 0)
    return _lanes(job, problem, index, index < count, owns_keys), Walk(first, end, first_whole, whole, steps - whole)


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
    if phase == EDGE:
        block = walk.first // job.other + step
        index = tl.where(block < walk.first_whole, block, block + walk.whole_steps) * job.other + tl.arange(
            0, job.other
        )
        other = _lanes(job, problem, index, (index >= walk.first) & (index < walk.end), not owns_keys)
    else:
        index = (walk.first_whole + step) * job.other + tl.arange(0, job.other)
        other = _lanes(job, problem, index, tl.full((job.other,), True, tl.int1), not owns_keys)
    visible = tl.broadcast_to(other.valid[None, :], (job.own, job.other))
    if phase == EDGE:
        query = other.place[None, :] if owns_keys else own.place[:, None]
        key = own.place[:, None] if owns_keys else other.place[None, :]
        if job.left is not None:
            visible &= key >= query + problem.lowest
        if job.right is not None:
            visible &= key <= query + problem.highest
    return Block(other, visible, tl.zeros(visible.shape, tl.int32))
