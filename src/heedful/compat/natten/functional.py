"""Stands for `natten.functional`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from heedful._ops.neighborhood import PerAxis, neighborhood_attention
from heedful.compat.natten._unfused import scores, weigh

__all__ = ["na1d", "na2d", "na3d", "natten1dav", "natten1dqkrpb", "natten2dav", "natten2dqkrpb"]
_TUNING = frozenset(
    [
        "attention_kwargs",
        "backend",
        "q_tile_shape",
        "kv_tile_shape",
        "backward_q_tile_shape",
        "backward_kv_tile_shape",
        "backward_kv_splits",
        "backward_use_pt_reduction",
        "run_persistent_kernel",
        "kernel_schedule",
        "torch_compile",
    ]
)


def _fused(axes: int) -> Callable[..., Any]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_causal: bool | Sequence[bool] | None = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        *,
        rpb: Tensor | None = None,
        return_lse: bool = False,
        **tuning: Any,
    ) -> Any:
        """Neighborhood attention on (batch, *spatial, heads, dim). NATTEN's tuning keywords have no effect."""
        for name in tuning:
            if name not in _TUNING:
                raise TypeError(f"na{axes}d() got an unexpected keyword argument {name!r}")
        if query.ndim != axes + 3:
            raise ValueError(f"query must be (batch, {axes} spatial axes, heads, dim), got {tuple(query.shape)}")
        options: dict[str, Any] = {"dilation": dilation, "stride": stride, "causal": is_causal or False, "scale": scale}
        options |= {"rpb": rpb, "extra_keys": additional_keys, "extra_values": additional_values}
        return neighborhood_attention(query, key, value, kernel_size, return_lse=return_lse, **options)

    attend.__name__ = attend.__qualname__ = f"na{axes}d"
    return attend


na1d, na2d, na3d = _fused(1), _fused(2), _fused(3)


def natten1dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: PerAxis, dilation: PerAxis = 1
) -> Tensor:
    """Unscaled scores, (batch, heads, length, kernel_size), from inputs of shape (batch, heads, length, dim)."""
    return scores(1, query, key, rpb, kernel_size, dilation)


def natten2dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: PerAxis, dilation: PerAxis = 1
) -> Tensor:
    """Unscaled scores, (batch, heads, height, width, window), from inputs of (batch, heads, height, width, dim)."""
    return scores(2, query, key, rpb, kernel_size, dilation)


def natten1dav(attn: Tensor, value: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1) -> Tensor:
    """Each window's values, weighted by `attn`."""
    return weigh(1, attn, value, kernel_size, dilation)


def natten2dav(attn: Tensor, value: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1) -> Tensor:
    """Each window's values, weighted by `attn`."""
    return weigh(2, attn, value, kernel_size, dilation)
