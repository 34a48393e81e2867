"""The delta rule's layer for NNX."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from heedful._core.arrays import Array
from heedful._frameworks.jax.arrays import as_jax
from heedful._layers.delta import DeltaLayer
from heedful.flax._base import MultiHead


class DeltaAttention(DeltaLayer, MultiHead):
    """`heedful.nn.DeltaAttention` for NNX."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        head_dim: int | None = None,
        bias: bool = True,
        decay: str | None = "token",
        negative_eigenvalues: bool = False,
        backend: str | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__((dim, heads, None, head_dim, None), bias, False, rngs, dtype=dtype, param_dtype=param_dtype)
        linear = functools.partial(nnx.Linear, use_bias=bias, rngs=rngs, dtype=dtype, param_dtype=param_dtype)
        self._set_options(linear, decay, negative_eigenvalues, backend)

    def __call__(
        self,
        x: Array,
        *,
        key_mask: Array | None = None,
        cu_seqlens: Array | None = None,
        state: Mapping[str, Array] | None = None,
        return_state: bool = False,
    ) -> Any:
        """x is (*batch, L, dim). The state can be a scan's carry."""
        self._check_input("x", x)
        return self._compute(as_jax(x), key_mask, cu_seqlens, state, return_state)
