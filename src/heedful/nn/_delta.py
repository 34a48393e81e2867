"""The delta rule's layer."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from heedful._layers.delta import DeltaLayer
from heedful.nn._projections import MultiHead


class DeltaAttention(DeltaLayer, MultiHead):
    """Multi-head `delta_attention` on batch-first inputs, with normalised queries and keys, and gates from the input.

    Args:
        dim, heads, head_dim, bias: as in `Attention`.
        decay: "token" for one decay for each head, as in Gated DeltaNet; "channel" as in Kimi's; or None.
        negative_eigenvalues: let beta reach 2, so that a token can reflect the state and not only erase from it.
    """

    _SHOWN = "decay", "negative_eigenvalues", "backend"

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        settings: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        super().__init__(dim, heads, None, head_dim, None, **settings)
        self._set_options(functools.partial(nn.Linear, **settings), decay, negative_eigenvalues, backend)

    def forward(
        self,
        x: Tensor,
        *,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: Mapping[str, Tensor] | None = None,
        return_state: bool = False,
    ) -> Any:
        """x is (*batch, L, dim). To generate, pass each new token with the `state` that the last call returned."""
        return self._compute(x, key_mask, cu_seqlens, state, return_state)
