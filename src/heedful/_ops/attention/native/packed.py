"""PyTorch's own flash kernel for packed sequences. It trusts their boundaries, so it gets only those that we made."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays

WIDEST_HEAD = 256
MOST_IN_A_GRID_AXIS = 65535  # where PyTorch's GPU kernels put the batch and the heads


@functools.cache
def _is_built_for(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return False
    from torch.nn.attention.varlen import varlen_attn

    has_options = {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys()  # the API is young
    return has_options and torch.cuda.get_device_capability(device)[0] >= 8


def flash_takes(q: Tensor, k: Tensor, v: Tensor, sequences: int, options: Mapping[str, Any]) -> bool:
    """Inference in half precision on (tokens, heads, dim), with none of `attention`'s options but a positive scale."""
    scale, rows = options.get("scale"), (q, k, v)
    return (
        arrays.is_plain_eager()
        and _is_built_for(q.device)
        and torch.backends.cuda.flash_sdp_enabled()
        and all(value is None or name == "scale" or (name, value) == ("dropout", 0) for name, value in options.items())
        and (scale is None or (isinstance(scale, float) and scale > 0))
        and q.dtype == k.dtype == v.dtype
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape == k.shape == v.shape
        and q.shape[-1] % 8 == 0
        and q.shape[-1] <= WIDEST_HEAD
        and sequences <= MOST_IN_A_GRID_AXIS
        and all(x.stride(-1) == 1 and is_aligned(x) and not arrays.requires_gradient(x) for x in rows)
        and not arrays.has_tangents(rows)
    )


def is_aligned(x: Tensor) -> bool:
    """PyTorch's GPU kernels load 16 bytes at a time."""
    offset = 0 if arrays.is_compiling() else x.storage_offset()  # the compiler aligns what it passes to SDPA
    return all(step * x.element_size() % 16 == 0 for step in (offset, *x.stride()[:-1]))


def attend_by_flash(
    q: Tensor, k: Tensor, v: Tensor, bounds: tuple[Tensor, Tensor], longest: int, causal: bool, scale: float | None
) -> Any:
    """`bounds` are the queries' and the keys', as int32. No sequence is empty, or longer than `longest`."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(q, k, v, *bounds, longest, longest, scale=scale, window_size=(-1, 0 if causal else -1))
