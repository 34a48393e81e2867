"""The exact and the neighborhood attention layer."""

from typing import Any

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import Shape, check_flag
from heedful._layers.heads import Heads, check_dropout
from heedful._ops.attention import attention
from heedful._ops.neighborhood import neighborhood_attention
from heedful._ops.neighborhood.options import check_windows


class ExactLayer(Heads):
    def _set_options(self, scale: float | None, learn_scale: bool, dropout: float, *others: Any) -> None:
        if learn_scale and scale is not None and not scale > 0:
            raise ValueError(f"a learned scale must start positive, got {scale}")
        self.causal, self.window, self.softcap, self.backend = others
        self.scale, self.dropout = self.head_dim**-0.5 if scale is None else scale, check_dropout(dropout)

    def _attend(self, q: Array, k: Array, v: Array, **options: Any) -> Any:
        return attention(q, k, v, **options)

    def _compute(self, x: Array, context: Array | None, options: dict[str, Any]) -> Any:
        own = {"causal": self.causal, "window": self.window, "softcap": self.softcap, "backend": self.backend}
        return self._join_heads(self._attend(*self._project(x, context), layout="blhd", **{**own, **options}))


class NeighborhoodLayer(Heads):
    def _set_options(self, arrays: Arrays, windows: tuple[Any, ...], rpb: bool, *others: Any) -> Shape | None:
        """Returns the shape of `rpb`, if there is one."""
        axes = next((len(value) for value in windows if isinstance(value, tuple | list)), None)
        kernels = check_windows(arrays, 1 if axes is None else axes, *windows)[0]
        if check_flag("rpb", rpb) and axes is None:
            raise ValueError(f"rpb needs the number of axes, got none; pass kernel_size={kernels * 2} for a 2-D map")
        self.kernel_size, self.dilation, self.stride, self.causal = (
            tuple(value) if isinstance(value, list) else value for value in windows
        )
        self.scale, self.dropout, self.backend = others[0], check_dropout(others[1]), others[2]
        return (self.heads, *(2 * kernel - 1 for kernel in kernels)) if rpb else None

    def _compute(self, x: Array, context: Array | None, extra_tokens: Array | None, options: dict[str, Any]) -> Any:
        names = "kernel_size", "dilation", "stride", "causal", "scale", "backend"
        own: dict[str, Any] = {name: getattr(self, name) for name in names}
        if extra_tokens is not None:
            own["extra_keys"] = self._heads_of("extra_tokens", extra_tokens, self.k_proj)
            own["extra_values"] = self._heads_of("extra_tokens", extra_tokens, self.v_proj)
        return self._join_heads(neighborhood_attention(*self._project(x, context), **own | options))
