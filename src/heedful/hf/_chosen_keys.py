"""Models whose queries each choose some keys, as DeepSeek-V3.2's do. They pass `indices`, mostly beside a mask."""

from typing import Any

import torch
from torch import Tensor

from heedful._core.checks import with_rank
from heedful._gpu import devices
from heedful.hf._mask import MaskRule

# Of the keys. With more of them chosen, the tiles under the mask are faster, unless there is only one query.
_MOST_SHARE, _MOST_SHARE_UNGROUPED = 1 / 4, 1 / 8


def _by_heads(indices: Any, query: Tensor, key: Tensor) -> Tensor | None:
    if type(indices) is not Tensor or indices.dtype not in (torch.int32, torch.int64) or indices.ndim not in (3, 4):
        return None
    indices = indices if indices.ndim == 4 else indices[:, None]
    fits = indices.shape[::2] == query.shape[::2] and indices.shape[1] in (1, key.shape[1])
    return indices if fits else None


def _selection(indices: Tensor, keys: int) -> Tensor:
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return places.new_zeros((*places.shape[:3], keys + 1), dtype=torch.bool).scatter_(-1, places, True)[..., :keys]


def folded_into(mask: Any, indices: Any, query: Tensor, key: Tensor) -> Tensor:
    """The mask, hiding what has not been chosen too. Some releases do that only for the names of their own."""
    if (by_heads := _by_heads(indices, query, key)) is None:
        raise ValueError(
            "heedful cannot read this model's `indices`; load it without attn_implementation, and call "
            "heedful.accelerate on it"
        )
    chosen = _selection(by_heads, key.shape[2])
    chosen = chosen.repeat_interleave(query.shape[1] // key.shape[1], 1) if chosen.shape[1] > 1 else chosen
    mask = mask.dense() if isinstance(mask, MaskRule) else mask
    if mask is None or mask.dtype == torch.bool:
        return chosen if mask is None else chosen & mask
    return torch.where(chosen, mask, torch.finfo(mask.dtype).min)


def listed_for(mask: Any, indices: Any, query: Tensor, key: Tensor) -> Tensor | None:
    """Indices that mean just what the mask does, if they would be faster. The model's own code obeys the mask."""
    indices, keys = _by_heads(indices, query, key), key.shape[2]
    if (
        indices is None
        or type(mask) is not Tensor
        or not (mask.is_cpu and devices.can_read(mask))
        or mask.requires_grad
    ):
        return None
    share = 1 if query.shape[2] == 1 else _MOST_SHARE if query.shape[1] > key.shape[1] else _MOST_SHARE_UNGROUPED
    if indices.shape[3] > share * keys or with_rank(mask, 4).shape[1:] != (1, query.shape[2], keys):
        return None
    kept = with_rank(mask if mask.dtype == torch.bool else mask == 0, 4).expand(*indices.shape[:3], keys)
    # Under an additive mask, a query that sees no key averages the values.
    if mask.is_floating_point() and not (
        kept.any(-1).all() and ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all()
    ):
        return None
    is_used = (indices >= 0) & (indices < keys) & kept.gather(-1, indices.clamp(0, keys - 1).long())
    indices = torch.where(is_used, indices, -1)
    is_same = is_used.count_nonzero() == kept.count_nonzero() and torch.equal(_selection(indices, keys), kept)
    return indices if is_same else None
