"""heedful inside `linen.MultiHeadDotProductAttention` and `nnx.MultiHeadAttention`."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from heedful._core.arrays import Array
from heedful._core.checks import with_rank
from heedful._frameworks.jax.arrays import as_jax
from heedful._ops.attention import attention, attention_weights

_NEED_POSITIONS = "causal", "window", "alibi"


def _restrictions(mask: Array, query: Array, key: Array, positional: bool) -> dict[str, Any]:
    """Flax's masks may be numbers, and broadcast from any rank. One that is the same for all queries is padding."""
    if mask is None:
        return {}
    mask = with_rank(as_jax(mask).astype(bool), query.ndim)
    found = {"key_mask": mask[..., 0, 0, :]} if mask.shape[-3:] == (1, 1, key.shape[-3]) else {"mask": mask}
    if positional and query.shape[-3] == 1:  # Flax's cache tells where the new token stands only through the mask
        found["q_offset"] = jnp.where(mask, jnp.arange(key.shape[-3]), 0).max((-3, -2, -1), initial=0)
    return found


def _products_at(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, tuple):
        precision = max(map(jax.lax.Precision, precision), key=lambda level: level.value)
    name = precision.name.lower() if isinstance(precision, jax.lax.Precision) else getattr(precision, "name", precision)
    return jax.default_matmul_precision(name)


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
    **options: Any,
) -> Array:
    """Flax's `dot_product_attention`, fused. Pass it to either of Flax's attention layers as `attention_fn`.

    Linen passes only the keywords that are named here. Bind any other option of `heedful.attention`, such as `causal`
    or `window`, with `functools.partial`. The softmax is always in float32 or wider. With
    `force_fp32_for_softmax`, sown weights stay so.
    """
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError("qk_attn_weights_einsum and attn_weights_value_einsum cannot be fused; leave them at None")
    inputs = [as_jax(rows) for rows in (query, key, value)]
    query, key, value = (rows.astype(dtype or jnp.result_type(*inputs, float)) for rows in inputs)
    if is_causal:
        options["causal"] = True
    positional = any(options.get(name) is not None and options[name] is not False for name in _NEED_POSITIONS)
    options = {"q_offset": 0, **_restrictions(mask, query, key, positional), **options, "layout": "blhd"}
    if bias is not None:
        options["bias"] = with_rank(as_jax(bias), query.ndim)

    if module is not None:
        wide = jnp.promote_types(query.dtype, jnp.float32) if force_fp32_for_softmax else query.dtype
        weights = attention_weights(query.astype(wide), key.astype(wide), **{**options, "backend": None})
        module.sow(
            nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates", "attention_weights", weights
        )
    if dropout_rate and not deterministic:
        if dropout_rng is None:
            raise ValueError("dropout_rng must be a key when dropout is on, got None; or pass deterministic=True")
        # One value that broadcasts gives every sample and head the same mask; a scalar gives each its own.
        seed = jax.random.bits(dropout_rng, (1,) if broadcast_dropout else (), jnp.uint32)
        options |= {"dropout": dropout_rate, "seed": seed}
    with _products_at(precision):
        return attention(query, key, value, **options)
