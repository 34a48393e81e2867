"""The dense and packed functions. Results are always deterministic, and no longest length is needed."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._ops.attention import attention, varlen_attention
from heedful._ops.paged import paged_attention
from heedful.compat._autocast import without_autocast


def translated(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """flash-attn's options under heedful's names. It writes -1 and 0.0 where heedful has None."""
    left, right = map(int, window_size)  # they may be a tensor
    window = None if left < 0 else left, None if right < 0 else right
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": window,
        "softcap": softcap or None,
        "alibi": alibi_slopes,
    }


def with_flash_lse(results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """For a query that sees no key, flash-attn's lse is +inf where heedful's is -inf."""
    out, lse = results
    return out, lse.masked_fill(lse.isneginf(), math.inf)


def _unpacked(name: str, packed: Tensor, parts: int) -> tuple[Tensor, ...]:
    if packed.ndim < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} must have shape (..., {parts}, heads, dim), got {tuple(packed.shape)}")
    return packed.unbind(-3)


def _gathered(pages: Tensor, table: Tensor, bounds: Tensor) -> Tensor:
    """Packed keys or values. Paged attention has no gradients."""
    size, room = pages.shape[1], table.shape[1] * pages.shape[1]
    total = len(table) * room  # on a device, whose lengths are not read
    if arrays.has_values(bounds):
        total, lengths = int(bounds[-1]), bounds.diff()
        if (lengths > room).any():
            raise ValueError(f"block_table has room for {room} keys, got lengths {lengths.tolist()}")
    rows = torch.arange(total, device=table.device)
    rows = rows.where(rows < bounds[-1], 0)
    samples = torch.bucketize(rows, bounds[1:-1].long(), right=True)
    places = rows - bounds[samples]
    return pages[table[samples, places // size], places % size]


@without_autocast
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, the result is (out, lse, None)."""
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attention(q, k, v, dropout=dropout_p, layout="blhd", return_lse=return_attn_probs, **options)
    return (*with_flash_lse(result), None) if return_attn_probs else result


@without_autocast
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """With `return_attn_probs`, the result is (out, lse, None). With `block_table`, k and v are pages."""
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = return_attn_probs
    if block_table is None:
        result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout=dropout_p, **options)
    elif dropout_p or any(map(arrays.requires_gradient, (q, k, v))):
        k, v = (_gathered(pages, block_table, cu_seqlens_k) for pages in (k, v))
        result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout=dropout_p, **options)
    else:
        result = paged_attention(q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q=cu_seqlens_q, **options)
    return (*with_flash_lse(result), None) if return_attn_probs else result


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on (batch, length, 3, heads, dim), with its other arguments."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with keys and values as (batch, length, 2, heads, dim), and its other arguments."""
    k, v = _unpacked("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on (total, 3, heads, dim), with its other arguments."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` with keys and values as (total, 2, heads, dim), and its other arguments."""
    k, v = _unpacked("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)
