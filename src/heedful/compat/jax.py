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


def _within(name: str, lengths: Array, rows: Array) -> Array:
    """(B, L): whether each row comes before its sample's length."""
    lengths = as_jax(lengths)
    if lengths.shape != rows.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers of shape {rows.shape[:1]}, got {lengths.dtype} {lengths.shape}")
    longest = min(rows.shape[1], jnp.iinfo(lengths.dtype).max)  # so that unsigned lengths fit in int32
    return jnp.arange(rows.shape[1], dtype=jnp.int32)[None] < jnp.clip(lengths, 0, longest).astype(jnp.int32)[:, None]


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
        return_lse=return_residual,
        backend="native" if implementation == "cudnn" else None,
    )
    out = found[0] if return_residual else found
    if query_seq_lengths is not None:
        out = jnp.where(_within("query_seq_lengths", query_seq_lengths, q)[..., None, None], out, 0)
    if not return_residual:
        return out[0] if rank == 3 else out
    residual = jax.lax.stop_gradient(found[1].swapaxes(-1, -2)).astype(out.dtype)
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
