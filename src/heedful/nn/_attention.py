"""Multi-head attention layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from heedful._ops.attention import Window, attention
from heedful._ops.cosine import cosine_attention
from heedful._spec.checks import check_sizes


class Attention(nn.Module):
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
        super().__init__()
        check_sizes(dim=dim, heads=heads, kv_heads=kv_heads, head_dim=head_dim, context_dim=context_dim)
        if head_dim is None and dim % heads:
            raise ValueError(f"heads must divide dim, got {heads} and {dim}; or pass head_dim")
        if heads % (kv_heads or heads):
            raise ValueError(f"kv_heads must divide heads, got {kv_heads} and {heads}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability in [0, 1], got {dropout}")
        if learn_scale and scale is not None and not scale > 0:
            raise ValueError(f"a learned scale must start positive, got {scale}")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads or heads, head_dim or dim // heads
        self.causal, self.window, self.softcap, self.dropout, self.backend = causal, window, softcap, dropout, backend
        self.scale = self.head_dim**-0.5 if scale is None else scale

        placed: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_proj = nn.Linear(dim, heads * self.head_dim, bias, **placed)
        self.k_proj = nn.Linear(context_dim or dim, self.kv_heads * self.head_dim, bias, **placed)
        self.v_proj = nn.Linear(context_dim or dim, self.kv_heads * self.head_dim, bias, **placed)
        self.out_proj = nn.Linear(heads * self.head_dim, dim, bias, **placed)
        self.log_scale = nn.Parameter(torch.empty(heads, **placed)) if learn_scale else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset this module's own parameter; each projection has its own such method."""
        if self.log_scale is not None:
            nn.init.constant_(self.log_scale, math.log(self.scale))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return attention(q, k, v, **options)

    def forward(
        self, x: Tensor, context: Tensor | None = None, *, key_mask: Tensor | None = None, **options: Any
    ) -> Any:
        """Attend from x, (*batch, Lq, dim), to `context`, (*batch, Lk, context_dim), or else to x itself.

        `key_mask` is (*batch, Lk) and True at real tokens: the opposite of PyTorch's `key_padding_mask`. Any other
        option of `heedful.attention` applies to this call, in place of the layer's own.
        """
        source = x if context is None else context
        for name, given, projection in (
            ("x", x, self.q_proj),
            ("x" if context is None else "context", source, self.k_proj),
        ):
            if not isinstance(given, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(given).__name__}")
            if given.ndim < 2 or given.shape[-1] != projection.in_features:
                raise ValueError(f"{name} must be (*batch, length, {projection.in_features}), got {tuple(given.shape)}")
        own = {
            "causal": self.causal,
            "window": self.window,
            "scale": self.scale if self.log_scale is None else self.log_scale.exp(),
            "softcap": self.softcap,
            "dropout": self.dropout if self.training else 0.0,
            "backend": self.backend,
        }
        q = self.q_proj(x).unflatten(-1, (self.heads, self.head_dim))
        k = self.k_proj(source).unflatten(-1, (self.kv_heads, self.head_dim))
        v = self.v_proj(source).unflatten(-1, (self.kv_heads, self.head_dim))
        result = self._attend(q, k, v, key_mask=key_mask, layout="blhd", **{**own, **options})
        if isinstance(result, tuple):
            return self.out_proj(result[0].flatten(-2)), result[1]
        return self.out_proj(result.flatten(-2))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # PyTorch passes a copy of the caller's dict, and loads the projections from it afterwards.
        for kind in "weight", "bias":
            if f"{prefix}in_proj_{kind}" in state_dict:
                for name, part in zip("qkv", state_dict.pop(f"{prefix}in_proj_{kind}").chunk(3), strict=True):
                    state_dict[f"{prefix}{name}_proj.{kind}"] = part.clone()
        for name in "qkv":
            if f"{prefix}{name}_proj_weight" in state_dict:
                state_dict[f"{prefix}{name}_proj.weight"] = state_dict.pop(f"{prefix}{name}_proj_weight")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        names = "heads", "kv_heads", "head_dim", "causal", "window", "softcap", "dropout", "backend"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name))


class CosineAttention(Attention):
    """`Attention` on the cosines between queries and keys, by default with a learned scale for each head."""

    def __init__(self, dim: int, heads: int, *, scale: float = 10.0, learn_scale: bool = True, **options: Any) -> None:
        super().__init__(dim, heads, scale=scale, learn_scale=learn_scale, **options)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return cosine_attention(q, k, v, **options)
