"""A group of ranks, and a differentiable exchange of tensors among them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from heedful._core.checks import type_name

Group = dist.ProcessGroup | DeviceMesh | None


class Ranks(NamedTuple):
    group: dist.ProcessGroup
    own: int
    size: int


def ranks_of(group: Any) -> Ranks:
    if not dist.is_initialized():
        raise RuntimeError("heedful.distributed needs a process group; call torch.distributed.init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be one dimension of a DeviceMesh, got {group.ndim}; pass mesh['name']")
        group = group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        kinds = "a ProcessGroup that this rank belongs to, or a DeviceMesh"
        raise TypeError(f"group must be {kinds}, got {type_name(group)}")
    return Ranks(group, dist.get_rank(group), dist.get_world_size(group))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.reverse, result, size = (received, sent, group), flat.new_empty(sum(received)), flat.element_size()
        taken, given = ([count * size for count in side] for side in (received, sent))
        # As bytes, since a backend may lack the dtype.
        dist.all_to_all_single(result.view(torch.uint8), flat.contiguous().view(torch.uint8), taken, given, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def exchange(ranks: Ranks, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Send each rank its part, and get one of the given shape from each.

    The backward pass is an exchange too, so every rank's loss must depend on some of what it got.
    """
    sent, received = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
    flat = _AllToAll.apply(torch.cat([part.flatten() for part in parts]), sent, received, ranks.group)
    return [part.view(*shape) for part, shape in zip(flat.split(received), shapes, strict=True)]


def resized(shape: Sequence[int], axis: int, length: int) -> list[int]:
    sizes = list(shape)
    sizes[axis] = length
    return sizes


def from_all(ranks: Ranks, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    """Each rank's `x`, which has its length along the axis."""
    return exchange(ranks, [x] * ranks.size, [resized(x.shape, axis, length) for length in lengths])
