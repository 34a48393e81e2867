"""NATTEN's modules. They take the arguments of 0.21, and by keyword those of older versions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from heedful._core.checks import check_sizes
from heedful._frameworks.torch import arrays
from heedful._ops.neighborhood import PerAxis, neighborhood_attention
from heedful._ops.neighborhood.options import check_windows
from heedful.compat.natten._fused import warning_of_stride


class NeighborhoodAttention(nn.Module):
    na_dim: int
    rpb: nn.Parameter | None

    def __init__(
        self,
        embed_dim: int | None = None,
        num_heads: int = 0,
        kernel_size: PerAxis = 0,
        stride: PerAxis = 1,
        dilation: PerAxis | None = 1,
        is_causal: bool | Sequence[bool] | None = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
        *,
        dim: int | None = None,
        rel_pos_bias: bool = False,
        bias: bool = False,
        attn_drop: float = 0.0,
    ) -> None:
        """`dim` is the old name of `embed_dim`, and `bias` the oldest of `rel_pos_bias`."""
        super().__init__()
        if (embed_dim is None) == (dim is None):
            raise TypeError("give the width once, as embed_dim or as dim")
        width = embed_dim or dim or 0
        check_sizes(embed_dim=width, num_heads=num_heads)
        if width % num_heads:
            raise ValueError(f"num_heads must divide embed_dim, got {num_heads} and {width}")
        windows = check_windows(
            arrays, self.na_dim, kernel_size, 1 if dilation is None else dilation, stride, is_causal or False
        )
        self.kernel_size, self.dilation, self.stride = windows[:3]
        self.is_causal = tuple(map(bool, windows[3]))
        self.embed_dim, self.num_heads, self.head_dim = width, num_heads, width // num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.qkv, self.proj = nn.Linear(width, 3 * width, qkv_bias), nn.Linear(width, width)
        self.register_parameter("rpb", self._new_rpb() if rel_pos_bias or bias else None)
        self.attn_drop, self.proj_drop = nn.Dropout(attn_drop), nn.Dropout(proj_drop)

    def _new_rpb(self) -> nn.Parameter:
        table = self.qkv.weight.new_empty(self.num_heads, *(2 * kernel - 1 for kernel in self.kernel_size))
        return nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.rpb is None and f"{prefix}rpb" in state_dict:  # old versions had it by default
            self.rpb = self._new_rpb()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != self.na_dim + 2 or x.shape[-1] != self.embed_dim:
            raise ValueError(f"x must be (batch, {self.na_dim} spatial axes, {self.embed_dim}), got {tuple(x.shape)}")
        q, k, v = torch.unbind(self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)), -3)
        options: dict[str, Any] = {"dilation": self.dilation, "stride": self.stride, "causal": self.is_causal}
        options |= {"rpb": self.rpb, "scale": self.scale, "dropout": self.attn_drop.p if self.training else 0.0}
        return self.proj_drop(self.proj(neighborhood_attention(q, k, v, self.kernel_size, **options).flatten(-2)))

    def extra_repr(self) -> str:
        names = "head_dim", "num_heads", "kernel_size", "stride", "dilation", "is_causal"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class _OfAnyRelease(NeighborhoodAttention):
    __init__ = warning_of_stride(NeighborhoodAttention.__init__, position=4)


class NeighborhoodAttention1D(_OfAnyRelease):
    na_dim = 1


class NeighborhoodAttention2D(_OfAnyRelease):
    na_dim = 2


class NeighborhoodAttention3D(_OfAnyRelease):
    na_dim = 3
