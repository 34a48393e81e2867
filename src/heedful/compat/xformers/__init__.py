"""`xformers.ops.memory_efficient_attention` and its biases on heedful."""

import torch
from torch import Tensor

from heedful._ops.attention import attention
from heedful.compat.xformers import attn_bias as _biases
from heedful.compat.xformers.attn_bias import *  # noqa: F403
from heedful.compat.xformers.attn_bias import AttentionBias, LowerTriangularMaskWithTensorBias

__all__ = ["memory_efficient_attention", "memory_efficient_attention_forward", *_biases.__all__]


def _four_axes(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not query.ndim == key.ndim == value.ndim or query.ndim not in (3, 4, 5):
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ValueError(f"query, key and value must all be (B, M, K), (B, M, H, K) or (B, M, G, H, K), got {shapes}")
    if query.ndim == 3:
        return query[:, :, None], key[:, :, None], value[:, :, None]
    if query.ndim == 5:
        if key.stride(3) == value.stride(3) == 0:  # expanded over each group's heads: read them once
            key, value = key[:, :, :, :1], value[:, :, :, :1]
        return query.flatten(2, 3), key.flatten(2, 3), value.flatten(2, 3)
    return query, key, value


def _per_head(bias: Tensor, query: Tensor) -> Tensor:
    """A tensor bias has as many axes as the query; bring it to four as well."""
    if bias.ndim == query.ndim == 5:
        return bias[:, 0] if bias.shape[1:3] == (1, 1) else bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    return bias[:, None] if bias.ndim == query.ndim == 3 else bias


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """As xformers': inputs are (B, M, H, K), (B, M, K) or, with grouped heads, (B, M, G, H, K)."""
    if op is not None:
        raise ValueError(f"op must be None, since heedful picks its own kernel, got {op!r}; leave it out")
    q, k, v = _four_axes(query, key, value)
    if isinstance(attn_bias, LowerTriangularMaskWithTensorBias):
        attn_bias = LowerTriangularMaskWithTensorBias(_per_head(attn_bias._bias, query))
    if isinstance(attn_bias, AttentionBias):
        out = attn_bias._attend(q, k, v, dropout=p, scale=scale)
    elif attn_bias is None or isinstance(attn_bias, Tensor):
        bias = None if attn_bias is None else _per_head(attn_bias, query)
        out = attention(q, k, v, bias=bias, dropout=p, scale=scale, layout="blhd")
    else:
        raise TypeError(
            f"attn_bias must be a tensor or a bias from {__name__}, got {type(attn_bias)}; import it from here"
        )
    return out.reshape(*query.shape[:-1], value.shape[-1]).to(output_dtype or out.dtype)


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`memory_efficient_attention` without gradients."""
    with torch.no_grad():
        return memory_efficient_attention(query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype)
