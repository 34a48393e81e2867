"""The names whose arguments depend on the release, as 0.14 has them. Its modules have an rpb, and pad small maps."""

from torch import Tensor
from torch.nn.functional import pad

from heedful._ops.neighborhood import PerAxis
from heedful.compat.natten._modules import NeighborhoodAttention
from heedful.compat.natten._v0_17 import na1d, na2d, na3d

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D", "na1d", "na2d", "na3d"]


class _Module(NeighborhoodAttention):
    def __init__(
        self, dim: int, num_heads: int, kernel_size: PerAxis, dilation: PerAxis | None = 1, bias: bool = True,
        qkv_bias: bool = True, qk_scale: float | None = None, attn_drop: float = 0.0, proj_drop: float = 0.0,
    ) -> None:  # fmt: skip
        shared = dim, num_heads, kernel_size, 1, dilation, False, qkv_bias, qk_scale, proj_drop
        super().__init__(*shared, rel_pos_bias=bias, attn_drop=attn_drop)

    def forward(self, x: Tensor) -> Tensor:
        """The zeros that fill a window are attended to, as its weights have learned."""
        lengths = x.shape[1:-1]
        axes = zip(lengths, self.kernel_size, self.dilation, strict=False)
        spare = [max(kernel * step - length, 0) for length, kernel, step in axes]
        if not any(spare):
            return super().forward(x)
        padded = pad(x, [side for count in (0, *reversed(spare)) for side in (0, count)])
        return super().forward(padded)[:, *map(slice, lengths)]


class NeighborhoodAttention1D(_Module):
    na_dim = 1


class NeighborhoodAttention2D(_Module):
    na_dim = 2


class NeighborhoodAttention3D(_Module):
    na_dim = 3
