"""`jax.nn.dot_product_attention`, and the three functions of flash-attention-jax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful._core.arrays import Array
from heedful._core.checks import with_rank
from heedful._frameworks.jax.arrays import as_jax
from heedful._ops.attention import attention
from heedful._ops.cosine import cosine_attention

__all__ = ["causal_flash_attention", "cosine_sim_flash_attention", "dot_product_attention", "flash_attention"]
_HIDDEN_SCORE = -0.7 * float(np.finfo(np.float32).max)  # what JAX gives a pair that is masked


def _within(name: str, lengths: Array, rows: Array) -> Array:
    """(B, L): whether each row comes before its sample's length."""
    lengths = as_jax(lengths)
    if lengths.shape != rows.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers of shape {rows.shape[:1]}, got {lengths.dtype} {lengths.shape}")
    longest = min(rows.shape[1], jnp.iinfo(lengths.dtype).max)  # so that unsigned lengths fit in int32
    return jnp.arange(rows.shape[1], dtype=jnp.int32)[None] < jnp.clip(lengths, 0, longest).astype(jnp.int32)[:, None]


def _with_empty_rows_averaged(out: Array, lse: Array, v: Array) -> Array:
    """JAX hides a pair with a finite score, so a query that sees no key weighs all the values alike."""
    mean = v.mean(1, keepdims=True)
    mean = jnp.repeat(mean, out.shape[2] // v.shape[2], axis=2)
    return jnp.where(jnp.isneginf(lse)[..., None], mean, out)


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """On (B, L, H, D) or (L, H, D), with top-left causality. Only `implementation="cudnn"` forces a backend."""
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', got {implementation!r}")
    rank = jnp.ndim(query)
    if rank not in (3, 4):
        raise ValueError(f"query must be (B, L, H, D) or (L, H, D), got {jnp.shape(query)}")
    q, k, v, bias, mask = (x if x is None else with_rank(as_jax(x), 4) for x in (query, key, value, bias, mask))
    key_mask = None if key_value_seq_lengths is None else _within("key_value_seq_lengths", key_value_seq_lengths, k)
    may_be_empty = mask is not None or key_mask is not None or local_window_size is not None
    averages = may_be_empty and implementation != "cudnn" and jnp.size(value) > 0
    found = attention(
        q,
        k,
        v,
        bias=bias,
        mask=mask,
        key_mask=key_mask,
        causal=is_causal,
        window=(local_window_size,) * 2 if isinstance(local_window_size, int | np.integer) else local_window_size,
        q_offset=0,
        scale=scale,
        layout="blhd",
        return_lse=return_residual or averages,
        backend="native" if implementation == "cudnn" else None,
    )
    out, lse = (found[0], jax.lax.stop_gradient(found[1].mT)) if return_residual or averages else (found, -jnp.inf)
    if averages:
        out = _with_empty_rows_averaged(out, lse, v)
    if query_seq_lengths is not None:
        is_real = _within("query_seq_lengths", query_seq_lengths, q)[..., None]
        out, lse = jnp.where(is_real[..., None], out, 0), jnp.where(is_real, lse, -jnp.inf)
    if not return_residual:
        return out[0] if rank == 3 else out
    residual = jnp.maximum(lse, _HIDDEN_SCORE).astype(out.dtype)
    return (out[0], residual[0]) if rank == 3 else (out, residual)


def _padding(key_mask: Array | None) -> Array | None:
    return None if key_mask is None else as_jax(key_mask).astype(bool)


def flash_attention(q: Array, k: Array, v: Array, key_mask: Array | None = None) -> Array:
    """On (B, H, L, D), with a (B, Lk) mask that is true or nonzero at real keys."""
    return attention(*map(as_jax, (q, k, v)), key_mask=_padding(key_mask))


def causal_flash_attention(q: Array, k: Array, v: Array) -> Array:
    """On (B, H, L, D). The last query sees all the keys."""
    return attention(*map(as_jax, (q, k, v)), causal=True)


def cosine_sim_flash_attention(q: Array, k: Array, v: Array, key_mask: Array | None = None) -> Array:
    """On (L, D), as the original is, or on (B, H, L, D). The scale is 10."""
    out = cosine_attention(*(with_rank(as_jax(x), max(jnp.ndim(x), 3)) for x in (q, k, v)), key_mask=_padding(key_mask))
    return out[0] if jnp.ndim(q) == 2 else out
