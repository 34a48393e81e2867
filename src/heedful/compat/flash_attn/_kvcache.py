"""Attention against a cache that is extended in place."""

from typing import Any

import torch
from torch import Tensor

from heedful._core.values import checked
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import check_has_values
from heedful._ops.attention import attention, explain
from heedful._ops.paged import paged_attention
from heedful._ops.paged.options import from_zero_to
from heedful.compat._autocast import without_autocast
from heedful.compat.flash_attn._functions import translated, with_flash_lse
from heedful.compat.flash_attn.layers.rotary import apply_rotary_emb_torch


def _in_range(name: str, values: Tensor, shape: tuple[int, ...], highest: int, meaning: str) -> Tensor:
    if values.is_floating_point() or values.shape[: len(shape)] != shape:
        raise ValueError(
            f"{name} must be integers, one row per sample of {shape[0]}, got {values.dtype} {tuple(values.shape)}"
        )
    demand = f"{name} must be from 0 to {{}}, {meaning}"
    return checked(arrays, values, from_zero_to, demand, values, sizes=(highest,))


def _check_new_rows(name: str, rows: Tensor, cache: Tensor, batch: int, count: int) -> None:
    expected = (batch, count, *cache.shape[2:])
    if rows.shape != expected or rows.dtype != cache.dtype or rows.device != cache.device:
        raise ValueError(
            f"{name} must be {cache.dtype} {expected} on {cache.device} to fit its cache, "
            f"got {rows.dtype} {tuple(rows.shape)} on {rows.device}"
        )


def _can_read_in_place(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    """Paged attention has no gradients."""
    if arrays.under_transform() or any(map(arrays.requires_gradient, (q, k_cache, v_cache))):
        return False
    return k_cache.dtype == v_cache.dtype and k_cache.shape[1] > 0


def _filled(cache_seqlens: Any, q: Tensor, highest: int, meaning: str) -> Tensor:
    """One count for each sample. A number is checked as a number, and is not copied to the device."""
    if arrays.is_integer(cache_seqlens):
        if not 0 <= cache_seqlens <= highest:
            raise ValueError(f"cache_seqlens must be from 0 to {highest}, {meaning}, got {cache_seqlens}")
        return torch.full(q.shape[:1], cache_seqlens, device=q.device)
    filled = torch.as_tensor(cache_seqlens, device=q.device)
    filled = filled.expand(len(q)) if filled.ndim == 0 else filled
    return _in_range("cache_seqlens", filled, q.shape[:1], highest, meaning)


@without_autocast
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches after `cache_seqlens` rows, then attend to all that the caches hold.

    A call that raises leaves the caches as they were. heedful splits the keys over threads by itself, so `num_splits`
    has no effect. With `cache_batch_idx` or `block_table` the caches are read in place, unless the call has
    `cache_leftpad` or needs gradients: then their rows are gathered into a copy.
    """
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k, v and cache_seqlens must be given together, to say what is appended and where")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, and only with new k and v")
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("pass cache_batch_idx or block_table, not both")
    if not q.ndim == k_cache.ndim == v_cache.ndim == 4 or k_cache.shape[:2] != v_cache.shape[:2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k_cache, v_cache))
        raise ValueError(f"q and two caches of one size must be (batch, length, heads, dim), got {shapes}")
    check_has_values("k_cache", k_cache)
    check_has_values("v_cache", v_cache)

    # A cache that is not paged is one page for each sample.
    (batch, queries), (pages, page_size), new = q.shape[:2], k_cache.shape[:2], 0 if k is None else k.shape[1]
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None and pages < batch:
        raise ValueError(f"the caches must hold q's {batch} samples, got {pages}; or pass cache_batch_idx")
    room = page_size * (1 if table is None else table.shape[-1])
    filled = _filled(
        room if cache_seqlens is None else cache_seqlens, q, room - new, f"leaving room for {new} new rows"
    )
    lengths = filled + new
    if table is not None:
        in_use = torch.arange(table.shape[-1], device=q.device) * page_size < lengths[:, None]
        table = torch.where(in_use, table, 0) if len(table) == batch else table  # spare entries are junk
        table = _in_range(
            "block_table" if cache_batch_idx is None else "cache_batch_idx", table, (batch,), pages - 1, "in the cache"
        )
    if cache_leftpad is not None:
        cache_leftpad = _in_range("cache_leftpad", cache_leftpad, (batch,), room, "in the cache")
    options = translated(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = return_softmax_lse

    if k is not None and v is not None:
        _check_new_rows("k", k, k_cache, batch, new)
        _check_new_rows("v", v, v_cache, batch, new)
        explain(q, k, v, layout="blhd", **options)  # raises for what attention would refuse, before the caches change
        positions = filled[:, None] + torch.arange(new, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            span = queries if causal or options["window"] != (None, None) else 1  # or all queries share the first
            filled = _in_range("cache_seqlens", filled, (batch,), len(rotary_cos) - max(new, span), "within rotary_cos")
            q, k = (
                apply_rotary_emb_torch(x, rotary_cos[at], rotary_sin[at], rotary_interleaved).to(x.dtype)
                for x, at in ((q, filled[:, None] + torch.arange(span, device=q.device)), (k, positions))
            )
        samples = torch.arange(batch, device=q.device)[:, None]
        places = (
            (samples, positions) if table is None else (table[samples, positions // page_size], positions % page_size)
        )
        with torch.no_grad():
            k_cache[places], v_cache[places] = k, v
    if table is not None and cache_leftpad is None and _can_read_in_place(q, k_cache, v_cache):
        result = paged_attention(q, k_cache, v_cache, table, lengths, **options)
    else:
        index = torch.arange(room, device=q.device)
        key_mask = index < lengths[:, None]
        if cache_leftpad is not None:
            key_mask &= index >= cache_leftpad[:, None]
        keys, values = (cache[:batch] if table is None else cache[table].flatten(1, 2) for cache in (k_cache, v_cache))
        result = attention(q, keys, values, key_mask=key_mask, q_offset=lengths - queries, layout="blhd", **options)
    return with_flash_lse(result) if return_softmax_lse else result
