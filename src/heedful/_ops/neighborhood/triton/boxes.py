"""The walk of a neighborhood. Dilation splits a map into lattices; a tile is a box of one, and meets its halo in boxes.

Places count a lattice's tokens along one axis. The rule is that of `spec.key_range`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._gpu.arithmetic import clamp
from heedful._gpu.operands import Lanes
from heedful._ops.attention.triton.job import EDGE, WHOLE, AttentionJob, Block, Problem, Walk


class Axis(NamedTuple):
    length: int
    token_step: int
    tiles: int  # on this axis, in all its lattices
    kernel: tl.constexpr
    dilation: tl.constexpr
    stride: tl.constexpr
    causal: tl.constexpr
    entry_step: tl.constexpr  # in `rpb`
    own: tl.constexpr  # the tile's extent, and the lanes from one of its places to the next
    own_step: tl.constexpr
    other: tl.constexpr
    other_step: tl.constexpr


class _Reach(NamedTuple):
    """Of a tile, along one axis."""

    lattice: tl.tensor
    length: tl.tensor  # of the lattice
    places: tl.tensor  # the tile's own
    first: tl.tensor  # of the halo
    last: tl.tensor
    steps: tl.tensor
    first_whole: tl.tensor  # the steps in which each of the tile's places sees all
    whole_steps: tl.tensor


@triton.jit
def _keys_of(axis: Axis, query: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    block = query // axis.stride * axis.stride
    if axis.causal:
        first, last = clamp(block + axis.stride - axis.kernel, 0, count - axis.kernel), query
    else:
        first = clamp(block + axis.stride // 2 - axis.kernel // 2, 0, count - axis.kernel)
        last = first + axis.kernel - 1
    return first, last


@triton.jit
def _queries_of(axis: Axis, key: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `_keys_of`."""
    lead: tl.constexpr = axis.kernel - axis.stride if axis.causal else axis.kernel // 2 - axis.stride // 2
    first = key
    if not axis.causal:
        first = tl.where(key < axis.kernel, 0, tl.cdiv(key - axis.kernel + 1 + lead, axis.stride) * axis.stride)
    last = (key + lead) // axis.stride * axis.stride + axis.stride - 1
    return first, tl.where(key >= count - axis.kernel, count - 1, tl.minimum(last, count - 1))


@triton.jit
def _others_of(axis: Axis, place: tl.tensor, count: tl.tensor, owns_keys: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _queries_of(axis, place, count) if owns_keys else _keys_of(axis, place, count)


@triton.jit
def _reach(job: AttentionJob, axis: Axis, tile: tl.tensor, owns_keys: tl.constexpr) -> _Reach:
    lattice, origin = tile % axis.tiles % axis.dilation, tile % axis.tiles // axis.dilation * axis.own
    count = tl.cdiv(axis.length - lattice, axis.dilation)
    first, last_shared = _others_of(axis, origin, count, owns_keys)
    first_shared, last = _others_of(axis, tl.minimum(origin + axis.own, count) - 1, count, owns_keys)
    steps = tl.where(origin < count, tl.cdiv(last - first + 1, axis.other), 0)
    first_whole = tl.cdiv(first_shared - first, axis.other)
    whole_steps = clamp((last_shared + 1 - first) // axis.other - first_whole, 0, steps)
    places = origin + tl.arange(0, job.own) // axis.own_step % axis.own
    return _Reach(lattice, count, places, first, last, steps, first_whole, whole_steps)


@triton.jit
def _token(axis: Axis, reach: _Reach, places: tl.tensor) -> tl.tensor:
    return (reach.lattice + places * axis.dilation) * axis.token_step


@triton.jit
def own_lanes(job: AttentionJob, problem: Problem, owns_keys: tl.constexpr) -> tuple[Lanes, Walk]:
    """A tile of queries has one head. A tile of keys meets each head of its group in turn."""
    tile, head, steps = problem.tile, problem.head, tl.cast(job.group if owns_keys else 1, tl.int32)
    whole = steps * (1 if job.first_phase == WHOLE else 0)
    if not owns_keys:
        tile, head = tile // job.group, head * job.group + tile % job.group
    token, valid = tl.zeros((job.own,), tl.int32), tl.full((job.own,), True, tl.int1)
    for index in tl.static_range(len(job.axes)):
        reach = _reach(job, job.axes[index], tile, owns_keys)
        token, valid = token + _token(job.axes[index], reach, reach.places), valid & (reach.places < reach.length)
        tile, steps, whole = tile // job.axes[index].tiles, steps * reach.steps, whole * reach.whole_steps
    none = tl.cast(0, tl.int32)
    return Lanes(head + tl.zeros_like(token), token, token, valid), Walk(none, none, none, whole, steps - whole)


@triton.jit
def _along(
    job: AttentionJob, axis: Axis, reach: _Reach, step: tl.tensor, owns_keys: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One axis's share of a block's tokens, validity, visibility and entries."""
    places = reach.first + step * axis.other + tl.arange(0, job.other) // axis.other_step % axis.other
    first, last = _others_of(axis, reach.places, reach.length, owns_keys)
    visible = (places[None, :] >= first[:, None]) & (places[None, :] <= last[:, None])
    ahead = (places[None, :] - reach.places[:, None]) * (-1 if owns_keys else 1)
    return _token(axis, reach, places), places <= reach.last, visible, (ahead + axis.kernel - 1) * axis.entry_step


@triton.jit
def _edge_step(
    reach: _Reach, step: tl.tensor, later_steps: tl.tensor, is_outside: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Counts the blocks around the box of whole ones: this axis's step, what is left for later axes, and `is_outside`.

    First come those that leave the box on this axis, with every step of the later ones. Once a block `is_outside`,
    any step will do.
    """
    edges = reach.steps - reach.whole_steps
    leaves = ~is_outside & (step < edges * later_steps)
    stays = ~is_outside & ~leaves
    step -= tl.where(stays, edges * later_steps, 0)
    choices = tl.maximum(tl.where(stays, reach.whole_steps, tl.where(leaves, edges, reach.steps)), 1)
    own = step % choices
    own += tl.where(stays, reach.first_whole, tl.where(leaves & (own >= reach.first_whole), reach.whole_steps, 0))
    return own, step // choices, ~stays


@triton.jit
def meet(
    job: AttentionJob, problem: Problem, walk: Walk, step: tl.tensor, phase: tl.constexpr, owns_keys: tl.constexpr
) -> Block:
    """All but the step's own terms are the same in every step, and the compiler hoists them."""
    tile, head, step = problem.tile, problem.head, tl.cast(step, tl.int32)
    later_steps, is_outside = walk.whole_steps + walk.edge_steps, tl.cast(0, tl.int1)
    if owns_keys:
        step, head, later_steps = step // job.group, head * job.group + step % job.group, later_steps // job.group
    else:
        tile //= job.group
    token, valid = tl.zeros((job.other,), tl.int32), tl.full((job.other,), True, tl.int1)
    visible, entries = tl.full((job.own, job.other), True, tl.int1), tl.zeros((job.own, job.other), tl.int32)
    for index in tl.static_range(len(job.axes)):
        reach = _reach(job, job.axes[index], tile, owns_keys)
        if phase == EDGE and job.first_phase == WHOLE:
            later_steps //= tl.maximum(reach.steps, 1)
            own, step, is_outside = _edge_step(reach, step, later_steps, is_outside)
        else:
            own, steps = step, tl.maximum(reach.whole_steps if phase == WHOLE else reach.steps, 1)
            if index < len(job.axes) - 1:  # the last takes what is left, which saves a division
                own, step = step % steps, step // steps
            if phase == WHOLE:
                own += reach.first_whole
        shares = _along(job, job.axes[index], reach, own, owns_keys)
        token, entries, tile = token + shares[0], entries + shares[3], tile // job.axes[index].tiles
        if phase == EDGE:
            valid, visible = valid & shares[1], visible & shares[2]
    return Block(Lanes(head + tl.zeros_like(token), token, token, valid), visible, entries)
