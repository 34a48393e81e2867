"""The neighborhood attention layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._ops.neighborhood import PerAxis, neighborhood_attention
from heedful._spec.checks import check_flag
from heedful._spec.neighborhood import check_windows
from heedful.nn._projections import MultiHead, check_dropout


class NeighborhoodAttention(MultiHead):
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
        windows = kernel_size, dilation, stride, causal
        axes = next((len(value) for value in windows if isinstance(value, tuple | list)), None)
        kernels = check_windows(arrays, 1 if axes is None else axes, *windows)[0]
        if check_flag("rpb", rpb) and axes is None:
            raise ValueError(f"rpb needs the number of axes, got none; pass kernel_size={kernels * 2} for a 2-D map")
        self.kernel_size, self.dilation, self.stride, self.causal = windows
        self.scale, self.dropout, self.backend = scale, check_dropout(dropout), backend
        shape = heads, *(2 * kernel - 1 for kernel in kernels)
        self.rpb = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if rpb else None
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
        names = "kernel_size", "dilation", "stride", "causal", "rpb", "scale", "backend"
        own: dict[str, Any] = {name: getattr(self, name) for name in names}
        own["dropout"] = self.dropout if self.training else 0.0
        if extra_tokens is not None:
            own["extra_keys"] = self._heads_of("extra_tokens", extra_tokens, self.k_proj)
            own["extra_values"] = self._heads_of("extra_tokens", extra_tokens, self.v_proj)
        return self._join_heads(neighborhood_attention(*self._project(x, context), key_mask=key_mask, **own | options))
