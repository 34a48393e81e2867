"""The walk of a neighborhood. Dilation splits a map into lattices; a tile is a box of one, and meets its halo in boxes.

Places count a lattice's tokens along one axis. The rule is that of `spec.key_range`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._gpu.arithmetic import clamp
from heedful._gpu.operands import Lanes
from heedful._ops.attention.triton.job import AttentionJob, Block, Problem, Walk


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
    first = _others_of(axis, origin, count, owns_keys)[0]
    last = _others_of(axis, tl.minimum(origin + axis.own, count) - 1, count, owns_keys)[1]
    steps = tl.where(origin < count, tl.cdiv(last - first + 1, axis.other), 0)
    return _Reach(lattice, count, origin + tl.arange(0, job.own) // axis.own_step % axis.own, first, last, steps)


@triton.jit
def _token(axis: Axis, reach: _Reach, places: tl.tensor) -> tl.tensor:
    return (reach.lattice + places * axis.dilation) * axis.token_step


@triton.jit
def own_lanes(job: AttentionJob, problem: Problem, owns_keys: tl.constexpr) -> tuple[Lanes, Walk]:
    """A tile of queries has one head. A tile of keys meets each head of its group in turn."""
    tile, head, steps = problem.tile, problem.head, tl.cast(job.group if owns_keys else 1, tl.int32)
    if not owns_keys:
        tile, head = tile // job.group, head * job.group + tile % job.group
    token, valid = tl.zeros((job.own,), tl.int32), tl.full((job.own,), True, tl.int1)
    for index in tl.static_range(len(job.axes)):
        reach = _reach(job, job.axes[index], tile, owns_keys)
        token, valid = token + _token(job.axes[index], reach, reach.places), valid & (reach.places < reach.length)
        tile, steps = tile // job.axes[index].tiles, steps * reach.steps
    none = tl.cast(0, tl.int32)
    return Lanes(head + tl.zeros_like(token), token, token, valid), Walk(none, none, none, none, steps)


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
def meet(job: AttentionJob, problem: Problem, step: tl.tensor, owns_keys: tl.constexpr) -> Block:
    """All but the step's own terms are the same in every step, and the compiler hoists them."""
    tile, head, step = problem.tile, problem.head, tl.cast(step, tl.int32)
    if owns_keys:
        step, head = step // job.group, head * job.group + step % job.group
    else:
        tile //= job.group
    token, valid = tl.zeros((job.other,), tl.int32), tl.full((job.other,), True, tl.int1)
    visible, entries = tl.full((job.own, job.other), True, tl.int1), tl.zeros((job.own, job.other), tl.int32)
    for index in tl.static_range(len(job.axes)):
        reach = _reach(job, job.axes[index], tile, owns_keys)
        steps = tl.maximum(reach.steps, 1)
        shares = _along(job, job.axes[index], reach, step % steps, owns_keys)
        token, valid, visible, entries = token + shares[0], valid & shares[1], visible & shares[2], entries + shares[3]
        tile, step = tile // job.axes[index].tiles, step // steps
    return Block(Lanes(head + tl.zeros_like(token), token, token, valid), visible, entries)
