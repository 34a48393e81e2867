"""Splitting a sequence over the ranks, and gathering it again."""

import torch
from torch import Tensor

from heedful.distributed._agreement import Proposal, agree, check_split, check_tensor, describe
from heedful.distributed._group import Group, from_all, ranks_of
from heedful.distributed._spans import SPLITS, even_shares, in_order, spans_of


def _check_axis(x: Tensor, dim: int) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int) or not -check_tensor("x", x).ndim <= dim < x.ndim:
        raise ValueError(f"dim must be the axis of x that holds the sequence, got {dim!r} for {tuple(x.shape)}")
    return dim % x.ndim


def split_sequence(x: Tensor, dim: int = -2, *, group: Group = None, split: str = "contiguous") -> Tensor:
    """A copy of this rank's slice of a tensor that every rank holds whole. Lengths differ by at most one."""
    ranks, dim = ranks_of(group), _check_axis(check_tensor("x", x), dim)
    spans = spans_of(even_shares(x.shape[dim], ranks.size), check_split(split, SPLITS))[ranks.own]
    return torch.cat([x.narrow(dim, span.start, span.length) for span in spans], dim)


def gather_sequence(x: Tensor, dim: int = -2, *, group: Group = None, split: str = "contiguous") -> Tensor:
    """The whole sequence, in order, on every rank. A slice's gradient is the sum of what the ranks give it."""

    def propose() -> Proposal:
        axis = _check_axis(check_tensor("x", x), dim)
        return Proposal(axis, {"x": describe(x, axis), "split": check_split(split, SPLITS)}, [x.shape[axis]])

    ranks = ranks_of(group)
    axis, (lengths,) = agree(ranks, "gather_sequence", x, propose)
    return in_order(from_all(ranks, x, axis, lengths), axis, split)
