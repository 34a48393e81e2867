"""`torch.nn.functional.scaled_dot_product_attention` on heedful."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._ops.attention import attention
from heedful._spec.checks import with_rank


def _mask_option(attn_mask: Tensor | None, rank: int, keys: int) -> dict[str, Any]:
    if attn_mask is None:
        return {}
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, got {type(attn_mask).__name__}")
    if attn_mask.ndim > rank:
        raise ValueError(f"attn_mask must have at most the inputs' {rank} axes, got {tuple(attn_mask.shape)}")
    attn_mask = with_rank(attn_mask, rank)
    if attn_mask.dtype != torch.bool:
        return {"bias": attn_mask}
    shared = all(attn_mask.shape[axis] == 1 or attn_mask.stride(axis) == 0 for axis in (-3, -2))
    if shared and attn_mask.shape[-1] == keys and attn_mask.numel() > 0:
        return {"key_mask": attn_mask[..., 0, 0, :]}  # padding, which then costs nothing
    return {"mask": attn_mask}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As PyTorch's: causality is aligned top-left, and a bool mask is True where a query attends."""
    for name, given in ("query", query), ("key", key), ("value", value):
        if not isinstance(given, Tensor) or given.ndim < 2:
            raise TypeError(f"{name} must be a tensor of shape (..., length, dim)")
    given_rank = max(query.ndim, key.ndim, value.ndim)
    rank = max(given_rank, 3)
    q, k, v = (with_rank(x, rank) for x in (query, key, value))
    q_heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if not q_heads == k_heads == v_heads:
        heads = max(q_heads, k_heads, v_heads)
        if not enable_gqa and any(count not in (1, heads) for count in (q_heads, k_heads, v_heads)):
            raise ValueError(
                f"query, key and value must have the same number of heads, got {q_heads}, {k_heads} and {v_heads}; "
                "pass enable_gqa=True for grouped heads"
            )
        if q_heads == 1:
            q = q.expand(*q.shape[:-3], heads, -1, -1)
        if k_heads != v_heads:
            k, v = (x.repeat_interleave(math.lcm(k_heads, v_heads) // x.shape[-3], -3) for x in (k, v))

    options = _mask_option(attn_mask, rank, k.shape[-2])
    options.update(causal=is_causal, q_offset=0, scale=scale, dropout=dropout_p)
    if q.stride(-3) < q.stride(-2):  # lay the output out as the query is, so that merging the heads copies nothing
        out = attention(q.swapaxes(-2, -3), k.swapaxes(-2, -3), v.swapaxes(-2, -3), layout="blhd", **options)
        out = out.swapaxes(-2, -3)
    else:
        out = attention(q, k, v, **options)
    return out[0] if given_rank == 2 else out
