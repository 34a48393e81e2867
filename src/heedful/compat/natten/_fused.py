"""The fused functions, with the positional arguments of 0.21. Inputs are (batch, *spatial, heads, dim)."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._frameworks.torch import arrays, private
from heedful._ops import attention as exact
from heedful._ops.merge import merge_attention
from heedful._ops.neighborhood import PerAxis, neighborhood_attention
from heedful.compat._autocast import without_autocast

_TUNING = frozenset(
    {
        *(
            "backend",
            "attention_kwargs",
            "xformers_kwargs",
            "run_persistent_kernel",
            "kernel_schedule",
            "torch_compile",
        ),
        *(f"{side}_tile_{unit}" for side in ("q", "kv", "backward_q", "backward_kv") for unit in ("shape", "size")),
        *("backward_kv_splits", "backward_use_pt_reduction"),
    }
)
# Its kernels ignore autocast. On a CPU it runs PyTorch's FlexAttention, which does not.
_autocast_as_in_0_21 = functools.partial(without_autocast, except_on_cpu=True)


def _check_tuning(function: str, keywords: Collection[str]) -> None:
    for name in keywords:
        if name not in _TUNING:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def warning_of_stride(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """For when nobody has said which release the caller was written for. `position` is the stride's."""

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > position and not torch.compiler.is_compiling():
            warnings.warn(
                "the argument after kernel_size is taken as the stride, as in NATTEN 0.21; up to 0.17 it was the "
                "dilation. Pass it by keyword, or give heedful.compat.install a natten_version",
                stacklevel=2,
            )
        return function(*arguments, **keywords)

    return checked


def fused_function(axes: int) -> Callable[..., Any]:
    @_autocast_as_in_0_21
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        dilation: PerAxis | None = 1,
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
        _check_tuning(f"na{axes}d", tuning)
        if query.ndim != axes + 3:
            raise ValueError(f"query must be (batch, {axes} spatial axes, heads, dim), got {tuple(query.shape)}")
        options: dict[str, Any] = {"dilation": 1 if dilation is None else dilation, "stride": stride, "scale": scale}
        options |= {"causal": is_causal or False, "extra_keys": additional_keys, "extra_values": additional_values}
        return neighborhood_attention(query, key, value, kernel_size, rpb=rpb, return_lse=return_lse, **options)

    attend.__name__ = attend.__qualname__ = f"na{axes}d"
    return attend


def _check_square(query_bounds: Tensor, key_bounds: Tensor) -> None:
    message = "with is_causal, heedful needs each packed sequence to have as many keys as queries"
    if query_bounds.shape != key_bounds.shape:
        raise ValueError(message)
    are_equal = (query_bounds == key_bounds).all()
    if not arrays.has_values(are_equal):
        private.assert_async(are_equal, message)
    elif not are_equal:
        raise ValueError(message)


@_autocast_as_in_0_21
def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, scale: float | None = None,
    seqlens_Q: Tensor | None = None, seqlens_KV: Tensor | None = None, cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None, max_seqlen_Q: int | None = None, max_seqlen_KV: int | None = None, *,
    return_lse: bool = False, **tuning: Any,
) -> Any:  # fmt: skip
    """Exact attention. Its lse is (batch, length, heads). With lengths, the batch is one packed row."""
    _check_tuning("attention", tuning)
    bounds = [
        given if lengths is None else pad(lengths.cumsum(0), (1, 0))
        for lengths, given in ((seqlens_Q, cumulative_seqlen_Q), (seqlens_KV, cumulative_seqlen_KV))
    ]
    options: dict[str, Any] = {"causal": is_causal, "scale": scale, "return_lse": return_lse}
    if bounds[0] is None and bounds[1] is None:
        found = exact.attention(query, key, value, q_offset=0 if is_causal else None, layout="blhd", **options)
        return (found[0], found[1].mT.contiguous()) if return_lse else found
    if bounds[0] is None or bounds[1] is None or not len(query) == len(key) == len(value) == 1:
        raise ValueError("packed sequences need the lengths of both the queries and the keys, and a batch of 1")
    if is_causal:
        _check_square(bounds[0], bounds[1])
    found = exact.varlen_attention(query[0], key[0], value[0], bounds[0], bounds[1], **options)
    return (found[0][None], found[1].mT.contiguous()[None]) if return_lse else found[None]


def merge_attentions(
    outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor], torch_compile: bool = True, use_autograd_fix: bool = True
) -> tuple[Tensor, Tensor]:
    out, lse = merge_attention(outputs, [x.mT for x in lse_tensors], layout="blhd")
    return out, lse.mT.contiguous()
