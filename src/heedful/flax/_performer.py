"""The Performer layer for NNX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from heedful._core.arrays import Array
from heedful._frameworks.jax import arrays
from heedful._layers.performer import PerformerLayer
from heedful._ops.attention import Window
from heedful._ops.linear import FeatureMap, random_projection
from heedful.flax._base import MultiHead


def draw(key: Array, features: int, dim: int) -> Array:
    """A projection with the distribution of `random_projection`'s, from a key that may be traced."""
    for_bases, for_lengths = jax.random.split(key)
    bases = jax.random.orthogonal(for_bases, dim, (-(-features // dim),), jnp.float32)
    lengths = jnp.linalg.norm(jax.random.normal(for_lengths, (features, dim), jnp.float32), axis=-1, keepdims=True)
    return bases.reshape((-1, dim))[:features] * lengths


class PerformerAttention(PerformerLayer, MultiHead):
    """`heedful.nn.PerformerAttention` for NNX. `projection` and `calls` are variables, but not parameters."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        context_dim: int | None = None,
        bias: bool = True,
        feature_map: FeatureMap = "favor",
        num_features: int | None = None,
        causal: bool = False,
        normalize: bool = True,
        redraw_interval: int | None = 1000,
        seed: int | None = None,
        local_heads: int = 0,
        window: Window | None = None,
        rotary: bool = False,
        rotary_base: float = 10000.0,
        backend: str | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = dim, heads, kv_heads, head_dim, context_dim
        super().__init__(sizes, bias, False, rngs, dtype=dtype, param_dtype=param_dtype)
        features = feature_map, num_features, causal, normalize, redraw_interval, seed
        self._set_options(arrays, *features, local_heads, window, rotary, rotary_base, backend)
        self.redraw_interval = redraw_interval and int(redraw_interval)
        if self.num_features:
            shape = self.num_features, self.head_dim
            first = draw(rngs.params(), *shape) if seed is None else random_projection(*shape, seed=seed)
            self.projection, self.calls = nnx.Variable(jnp.asarray(first)), nnx.Variable(jnp.zeros((), jnp.int32))

    def _successor(self) -> Array:
        """Seeded by the projection itself, so that resumed runs and data-parallel devices all draw the same."""
        old = self.projection[...]
        seed = jax.lax.bitcast_convert_type(old.astype(jnp.float32), jnp.uint32).sum(dtype=jnp.uint32)
        return draw(jax.random.key(seed), *old.shape).astype(old.dtype)

    def redraw(self) -> None:
        """Draw a new projection now. States made with the old one no longer fit."""
        if self.num_features:
            self.projection[...] = self._successor()

    def _projection_for_call(self, counts: bool) -> Array:
        if counts and self.redraw_interval and not self.deterministic:
            due = self.calls[...] >= self.redraw_interval
            self.projection[...] = jax.lax.cond(due, self._successor, lambda: self.projection[...])
            self.calls[...] = jnp.where(due, 0, self.calls[...]) + 1
        return self.projection[...]

    def _cos_and_sin(self, positions: Array, like: Array) -> tuple[Array, Array]:
        # In float32, an angle at position 100,000 would be off by a hundredth of a radian. So turns are counted in
        # units of 2**-32, whose overflow drops the whole ones exactly.
        rates = self.rotary_base ** -(np.arange(0, self.head_dim, 2) / self.head_dim) / (2 * np.pi) % 1 * 2**32
        whole = positions[..., None].astype(jnp.uint32) * rates.astype(np.uint32)
        dtype = jnp.promote_types(like.dtype, jnp.float32)
        units = whole.astype(jnp.int32).astype(dtype) + positions[..., None] * jnp.asarray(rates % 1, dtype)
        angles = units * (2 * np.pi / 2**32)
        return jnp.cos(angles), jnp.sin(angles)

    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        key_mask: Array | None = None,
        log_decay: Array | None = None,
        state: Mapping[str, Array] | None = None,
        return_state: bool = False,
    ) -> Any:
        """Attend from x, (*batch, Lq, dim), to `context`, or else to x itself. `key_mask` is True at real tokens.

        To generate, call a causal layer in eval mode with `return_state=True`, then pass each new token with the last
        `state`, which can be a scan's carry.
        """
        return self._compute(x, context, key_mask, log_decay, state, return_state)
