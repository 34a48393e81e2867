"""NNX layers of exact, cosine and neighborhood attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from heedful._core.arrays import Array
from heedful._frameworks.jax import arrays
from heedful._layers.attention import ExactLayer, NeighborhoodLayer
from heedful._ops.attention import Window
from heedful._ops.cosine import cosine_attention
from heedful._ops.neighborhood import PerAxis
from heedful.flax._base import MultiHead


class Attention(ExactLayer, MultiHead):
    """`heedful.nn.Attention` for NNX. `dtype`, `param_dtype` and `rngs` are as in Flax's own layers."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        context_dim: int | None = None,
        bias: bool = True,
        causal: bool = False,
        window: Window | None = None,
        scale: float | None = None,
        learn_scale: bool = False,
        softcap: float | None = None,
        dropout: float = 0.0,
        backend: str | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = dim, heads, kv_heads, head_dim, context_dim
        super().__init__(sizes, bias, bool(dropout), rngs, dtype=dtype, param_dtype=param_dtype)
        self._set_options(scale, learn_scale, dropout, causal, window and tuple(window), softcap, backend)
        self.log_scale = nnx.Param(jnp.full(heads, math.log(self.scale), param_dtype)) if learn_scale else None

    def __call__(self, x: Array, context: Array | None = None, *, key_mask: Array | None = None, **options: Any) -> Any:
        """Attend from x, (*batch, Lq, dim), to `context`, or else to x itself. `key_mask` is True at real tokens.

        Any other option of `heedful.attention` applies to this call, in place of the layer's own.
        """
        scale = self.scale if self.log_scale is None else jnp.exp(self.log_scale[...])
        options = self._with_dropout(self.dropout, {"key_mask": key_mask, "scale": scale, **options})
        return self._compute(x, context, options)


class CosineAttention(Attention):
    """`Attention` on the cosines between queries and keys, by default with a learned scale for each head."""

    def __init__(self, dim: int, heads: int, *, scale: float = 10.0, learn_scale: bool = True, **options: Any) -> None:
        super().__init__(dim, heads, scale=scale, learn_scale=learn_scale, **options)

    def _attend(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        return cosine_attention(q, k, v, **options)


class NeighborhoodAttention(NeighborhoodLayer, MultiHead):
    """`heedful.nn.NeighborhoodAttention` for NNX, on maps of shape (batch, *spatial, dim)."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kernel_size: PerAxis,
        dilation: PerAxis = 1,
        stride: PerAxis = 1,
        causal: bool | Sequence[bool] = False,
        rpb: bool = False,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        context_dim: int | None = None,
        bias: bool = True,
        scale: float | None = None,
        dropout: float = 0.0,
        backend: str | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = dim, heads, kv_heads, head_dim, context_dim
        super().__init__(sizes, bias, bool(dropout), rngs, dtype=dtype, param_dtype=param_dtype)
        shape = self._set_options(arrays, (kernel_size, dilation, stride, causal), rpb, scale, dropout, backend)
        self.rpb = None if shape is None else nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, param_dtype))

    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        key_mask: Array | None = None,
        extra_tokens: Array | None = None,
        **options: Any,
    ) -> Any:
        """Attend from x to its own neighborhoods, or to those of `context`, and to all `extra_tokens`."""
        own = {"key_mask": key_mask, "rpb": None if self.rpb is None else self.rpb[...]}
        return self._compute(x, context, extra_tokens, self._with_dropout(self.dropout, own | options))
