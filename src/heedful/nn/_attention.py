"""Multi-head attention layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from heedful._layers.attention import ExactLayer
from heedful._ops.attention import Window
from heedful._ops.cosine import cosine_attention
from heedful.nn._projections import MultiHead


class Attention(ExactLayer, MultiHead):
    """Multi-head self or cross attention on batch-first inputs.

    `load_state_dict` also takes the weights of a `torch.nn.MultiheadAttention`.

    Args:
        dim: the width of the input and the output.
        heads: the number of query heads.
        kv_heads: the number of key/value heads, if fewer; it must divide `heads`.
        head_dim: each head's size; by default dim / heads.
        context_dim: the width of `context`, if it is not `dim`.
        bias: whether the four projections have biases.
        learn_scale: learn a scale for each head, starting from `scale`. Its logarithm is the parameter `log_scale`.
        causal, window, scale, softcap, backend: as in `heedful.attention`.
        dropout: on the attention weights, in training only.
    """

    _SHOWN = "causal", "window", "softcap", "dropout", "backend"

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, heads, kv_heads, head_dim, context_dim, bias=bias, device=device, dtype=dtype)
        self._set_options(scale, learn_scale, dropout, causal, window, softcap, backend)
        self.log_scale = nn.Parameter(torch.empty(heads, device=device, dtype=dtype)) if learn_scale else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset this module's own parameter; each projection has its own such method."""
        if self.log_scale is not None:
            nn.init.constant_(self.log_scale, math.log(self.scale))

    def forward(
        self, x: Tensor, context: Tensor | None = None, *, key_mask: Tensor | None = None, **options: Any
    ) -> Any:
        """Attend from x, (*batch, Lq, dim), to `context`, (*batch, Lk, context_dim), or else to x itself.

        `key_mask` is (*batch, Lk) and True at real tokens: the opposite of PyTorch's `key_padding_mask`. Any other
        option of `heedful.attention` applies to this call, in place of the layer's own.
        """
        scale = self.scale if self.log_scale is None else self.log_scale.exp()
        own = {"key_mask": key_mask, "scale": scale, "dropout": self.dropout if self.training else 0.0}
        return self._compute(x, context, {**own, **options})


class CosineAttention(Attention):
    """`Attention` on the cosines between queries and keys, by default with a learned scale for each head."""

    def __init__(self, dim: int, heads: int, *, scale: float = 10.0, learn_scale: bool = True, **options: Any) -> None:
        super().__init__(dim, heads, scale=scale, learn_scale=learn_scale, **options)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return cosine_attention(q, k, v, **options)
