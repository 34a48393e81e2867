"""The neighborhood attention layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._layers.attention import NeighborhoodLayer
from heedful._ops.neighborhood import PerAxis
from heedful.nn._projections import MultiHead


class NeighborhoodAttention(NeighborhoodLayer, MultiHead):
    """Multi-head neighborhood attention on maps of shape (batch, *spatial, dim).

    Args:
        dim, heads, kv_heads, head_dim, context_dim, bias: as in `Attention`.
        kernel_size, dilation, stride, causal, scale, backend: as in `heedful.neighborhood_attention`.
        rpb: learn a relative position bias, the parameter `rpb`. Its shape needs a `kernel_size` for each axis.
        dropout: on the attention weights, in training only.
    """

    _SHOWN = "kernel_size", "dilation", "stride", "causal", "dropout", "backend"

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, heads, kv_heads, head_dim, context_dim, bias=bias, device=device, dtype=dtype)
        shape = self._set_options(arrays, (kernel_size, dilation, stride, causal), rpb, scale, dropout, backend)
        self.rpb = None if shape is None else nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset this module's own parameter; each projection has its own such method."""
        if self.rpb is not None:
            nn.init.normal_(self.rpb, std=0.02)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        key_mask: Tensor | None = None,
        extra_tokens: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Attend from x to its own neighborhoods, or to those of `context`, a map of the same size.

        `key_mask` is (batch, *spatial) and True at real tokens. Every query also sees `extra_tokens`,
        (batch, n, context_dim). Any other option of the function applies to this call, in place of the layer's own.
        """
        own = {"key_mask": key_mask, "rpb": self.rpb, "dropout": self.dropout if self.training else 0.0}
        return self._compute(x, context, extra_tokens, own | options)
