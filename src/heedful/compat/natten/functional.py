"""Stands for `natten.functional`. The unfused functions are heads-first, (batch, heads, *spatial, dim)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._ops.neighborhood import PerAxis
from heedful.compat.natten._fused import attention, fused_function, merge_attentions, warning_of_stride
from heedful.compat.natten._unfused import scores, weigh

__all__ = [
    "attention",
    "merge_attentions",
    "na1d",
    "na1d_av",
    "na1d_qk",
    "na2d",
    "na2d_av",
    "na2d_qk",
    "na3d",
    "na3d_av",
    "na3d_qk",
    "natten1dav",
    "natten1dqk",
    "natten1dqkrpb",
    "natten2dav",
    "natten2dqk",
    "natten2dqkrpb",
]
Causal = bool | Sequence[bool] | None


def _qk(axes: int) -> Callable[..., Tensor]:
    def qk(
        query: Tensor, key: Tensor, kernel_size: PerAxis, dilation: PerAxis | None = 1,
        additional_keys: Tensor | None = None, is_causal: Causal = False, rpb: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Unscaled scores, (batch, heads, *spatial, window). Those of the additional keys follow."""
        return scores(axes, query, key, rpb, (kernel_size, dilation, is_causal), additional_keys)

    qk.__name__ = qk.__qualname__ = f"na{axes}d_qk"
    return qk


def _av(axes: int) -> Callable[..., Tensor]:
    def av(
        attn: Tensor, value: Tensor, kernel_size: PerAxis, dilation: PerAxis | None = 1,
        additional_values: Tensor | None = None, is_causal: Causal = False,
    ) -> Tensor:  # fmt: skip
        """Each window's values, and the additional ones, weighted by `attn`."""
        return weigh(axes, attn, value, (kernel_size, dilation, is_causal), additional_values)

    av.__name__ = av.__qualname__ = f"na{axes}d_av"
    return av


def _autocasting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The functions of 0.14 run in half precision under autocast. Their successors keep their inputs' dtype."""

    def cast(x: Any) -> Any:
        return arrays.autocast(x, x, x)[0] if isinstance(x, Tensor) else x

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        return function(*map(cast, arguments), **{name: cast(x) for name, x in keywords.items()})

    return call


na1d, na2d, na3d = (warning_of_stride(fused_function(axes), position=4) for axes in (1, 2, 3))
na1d_qk, na2d_qk, na3d_qk = map(_qk, (1, 2, 3))
na1d_av, na2d_av, na3d_av = map(_av, (1, 2, 3))
natten1dqk, natten2dqk, natten1dav, natten2dav = map(_autocasting, (na1d_qk, na2d_qk, na1d_av, na2d_av))


def natten1dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: PerAxis, dilation: PerAxis = 1
) -> Tensor:
    return natten1dqk(query, key, kernel_size, dilation, rpb=rpb)


def natten2dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: PerAxis, dilation: PerAxis = 1
) -> Tensor:
    return natten2dqk(query, key, kernel_size, dilation, rpb=rpb)
