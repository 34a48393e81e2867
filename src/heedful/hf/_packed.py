"""Sequences laid end to end, whose boundaries come as `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any

import torch
from torch import Tensor

from heedful._gpu import devices
from heedful.hf._mask import MaskRule

Bounds = tuple[Tensor, Tensor]


def bounds_in(keywords: dict[str, Any], query: Tensor, key: Tensor, mask: Any) -> Bounds | None:
    """The boundaries, if they are this call's: a model hands them to all its layers, whatever those attend to.

    A 4-D mask says all that is to be hidden, so boundaries add nothing to it.
    """
    bounds = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if bounds[0] is None or not (mask is None or isinstance(mask, MaskRule)):
        return None
    for ends, rows in zip(bounds, (query, key), strict=True):
        if not (isinstance(ends, Tensor) and ends.ndim == 1 and len(ends) > 1 and rows.ndim == 4):
            return None
        if devices.can_read(ends) and ends[-1] != rows.shape[0] * rows.shape[2]:
            return None
    q_bounds, k_bounds = (ends.to(query.device) for ends in bounds)  # type: ignore[union-attr]
    return (q_bounds, k_bounds) if len(q_bounds) == len(k_bounds) else None


def as_mask(bounds: Bounds, query: Tensor, key: Tensor, mask: MaskRule | None, is_causal: bool) -> Tensor:
    """An additive 4-D mask that hides what `mask` or causality does, and other sequences' keys."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    q_sequence, k_sequence = (
        torch.bucketize(torch.arange(batch * length, device=ends.device), ends, right=True).view(batch, 1, length)
        for ends, length in zip(bounds, (queries, keys), strict=True)
    )
    # `bounds_in` may not have been able to look at the values.
    are_ours = (bounds[0][-1] == batch * queries) & (bounds[1][-1] == batch * keys)
    hidden = (q_sequence[..., None] != k_sequence[..., None, :]) & are_ours
    additive = query.new_zeros(())
    if mask is None and is_causal:
        hidden = hidden | hidden.new_ones(queries, keys).triu(1)
    elif mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask.dense()
    elif mask is not None:
        additive = mask.dense()
    return torch.where(hidden, torch.finfo(additive.dtype).min, additive)
