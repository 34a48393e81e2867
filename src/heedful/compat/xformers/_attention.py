"""`memory_efficient_attention` and its kin. Inputs are (B, M, H, K), (B, M, K) or, with grouped heads, (B, M, G, H, K).

An lse is (B, H, M), or (B, G, H, M). Under a block-diagonal bias, B is 1.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._ops.attention import attention
from heedful._ops.merge import merge_attention
from heedful.compat._autocast import without_autocast
from heedful.compat._gradients import gradients_of_part
from heedful.compat.xformers._ops import check_op, is_split_k
from heedful.compat.xformers.attn_bias import AttentionBias, LowerTriangularMaskWithTensorBias

__all__ = [
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
]
Bias = Tensor | AttentionBias | None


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


def _widened(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """So that a result in `dtype` has all its digits."""
    return [x.to(torch.promote_types(x.dtype, dtype)) for x in tensors]


@without_autocast
def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias, dtype: torch.dtype | None = None, **options: Any
) -> Any:
    """Its output has four axes, whatever the inputs have, and is at least as wide as `dtype`."""
    q, k, v = _four_axes(query, key, value)
    if dtype is not None and q.dtype == k.dtype == v.dtype:
        q, k, v = _widened((q, k, v), dtype)
    if attn_bias is None or isinstance(attn_bias, Tensor):
        bias = None if attn_bias is None else _per_head(attn_bias, query)
        return attention(q, k, v, bias=bias, layout="blhd", **options)
    if isinstance(attn_bias, LowerTriangularMaskWithTensorBias):
        attn_bias = LowerTriangularMaskWithTensorBias(_per_head(attn_bias._bias, query))
    if not isinstance(attn_bias, AttentionBias):
        raise TypeError(
            f"attn_bias must be a tensor or a bias from {__package__}, got {type(attn_bias)}; import it from here"
        )
    return attn_bias._attend(q, k, v, **options)


def _like(query: Tensor, out: Tensor, dtype: torch.dtype | None) -> Tensor:
    out = out if query.ndim == 4 else out.reshape(*query.shape[:-1], out.shape[-1])
    return out if dtype is None else out.to(dtype)


def _check_no_dropout(p: float) -> None:
    if p:
        raise ValueError(f"p must be 0 when the passes are called apart, as in xformers, got {p}")


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, p: float = 0.0, scale: float | None = None, *,
    op: Any = None, output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    if op is not None:
        check_op(op)
    return _like(query, _attend(query, key, value, attn_bias, output_dtype, dropout=p, scale=scale), output_dtype)


def memory_efficient_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, p: float = 0.0, scale: float | None = None, *,
    op: Any = None, output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`memory_efficient_attention` without gradients."""
    with torch.no_grad():
        return memory_efficient_attention(query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype)


def _with_lse(
    qkv: tuple[Tensor, Tensor, Tensor], attn_bias: Bias, p: float, scale: float | None, op: Any,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    check_op(op)
    _check_no_dropout(p)
    out, lse = _attend(*qkv, attn_bias, dtype, scale=scale, return_lse=True)
    out, lse = _like(qkv[0], out, dtype), lse.unflatten(1, qkv[0].shape[2:4]) if qkv[0].ndim == 5 else lse
    return out, lse.double() if is_split_k(op) and out.itemsize >= 4 else lse


def memory_efficient_attention_partial(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, p: float = 0.0, scale: float | None = None, *,
    op: Any = None, output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and its lse, for `merge_attentions`. Both are differentiable. Split-K's output is float32."""
    if output_dtype is None and is_split_k(op):
        output_dtype = torch.promote_types(query.dtype, torch.float32)
    return _with_lse((query, key, value), attn_bias, p, scale, op, output_dtype)


def memory_efficient_attention_forward_requires_grad(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None, p: float = 0.0, scale: float | None = None, *,
    op: Any = None, output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and its lse, for `memory_efficient_attention_backward`."""
    with torch.no_grad():
        return _with_lse((query, key, value), attn_bias, p, scale, op, output_dtype)


def _with_one_head_axis(out: Tensor) -> Tensor:
    return out[:, :, None] if out.ndim == 3 else out.flatten(2, -2)


@without_autocast
def memory_efficient_attention_backward(
    grad: Tensor, output: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, attn_bias: Bias = None,
    p: float = 0.0, scale: float | None = None, *, op: Any = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of the query, key and value."""
    check_op(op)
    _check_no_dropout(p)
    return gradients_of_part(
        lambda q, k, v: _attend(q, k, v, attn_bias, scale=scale, return_lse=True),
        (query, key.contiguous(), value.contiguous()) if query.ndim == 5 else (query, key, value),
        _with_one_head_axis(output),
        lse.flatten(1, -2),
        _with_one_head_axis(grad),
    )


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor], lse_split: Tensor | Sequence[Tensor], write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The parts come in lists, or stacked along a first axis."""
    outputs, lses = [_with_one_head_axis(x) for x in attn_split], [x.flatten(1, -2) for x in lse_split]
    widest = functools.reduce(torch.promote_types, [x.dtype for x in outputs], output_dtype or torch.bool)
    out, lse = merge_attention(_widened(outputs, widest), lses, layout="blhd")
    out = _like(attn_split[0], out, output_dtype or attn_split[0].dtype)
    return out, lse.reshape(lse_split[0].shape) if write_lse else None
