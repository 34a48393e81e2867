"""The names whose arguments depend on the release, as 0.17 has them: the dilation follows the kernel's size."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from heedful._ops.neighborhood import PerAxis
from heedful.compat._autocast import without_autocast
from heedful.compat.natten._fused import fused_function
from heedful.compat.natten._modules import NeighborhoodAttention

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D", "na1d", "na2d", "na3d"]


def _function(axes: int) -> Callable[..., Tensor]:
    newer = fused_function(axes)

    @without_autocast
    def attend(
        query: Tensor, key: Tensor, value: Tensor, kernel_size: PerAxis, dilation: PerAxis | None = 1,
        is_causal: Any = False, rpb: Tensor | None = None, scale: float | None = None,
        additional_keys: Tensor | None = None, additional_values: Tensor | None = None, xformers_kwargs: Any = None,
    ) -> Tensor:  # fmt: skip
        return newer(
            query, key, value, kernel_size, 1, dilation, is_causal, scale, additional_keys, additional_values, rpb=rpb
        )

    attend.__name__ = attend.__qualname__ = newer.__name__
    return attend


na1d, na2d, na3d = map(_function, (1, 2, 3))


class _Module(NeighborhoodAttention):
    def __init__(
        self, dim: int, num_heads: int, kernel_size: PerAxis, dilation: PerAxis | None = 1, is_causal: Any = False,
        rel_pos_bias: bool = False, qkv_bias: bool = True, qk_scale: float | None = None, attn_drop: float = 0.0,
        proj_drop: float = 0.0, use_experimental_ops: bool = False,
    ) -> None:  # fmt: skip
        shared = dim, num_heads, kernel_size, 1, dilation, is_causal, qkv_bias, qk_scale, proj_drop
        super().__init__(*shared, rel_pos_bias=rel_pos_bias, attn_drop=attn_drop)


class NeighborhoodAttention1D(_Module):
    na_dim = 1


class NeighborhoodAttention2D(_Module):
    na_dim = 2


class NeighborhoodAttention3D(_Module):
    na_dim = 3
