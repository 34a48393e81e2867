"""A model's self-attention modules, and what can be told of them without running them."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.transformers import has_t5_buckets, shares_keys, t5_buckets
from heedful._models.patches import original_class
from heedful.hf._implementation import code_of

_CROSS = re.compile(r"(cross_?att\w*|encoder_attn|EncDecAttention)(\.|$)", re.IGNORECASE)
_HEAD_SIZES = "qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim"


def _is_self_attention(name: str, module: nn.Module) -> bool:
    is_cross = _CROSS.search(name) or "Cross" in original_class(module).__name__
    is_cross = is_cross or getattr(module, "is_cross_attention", False)
    return code_of(module).uses_interface and hasattr(module, "config") and not (is_cross or shares_keys(module))


def self_attentions(model: nn.Module) -> dict[str, Any]:
    """Those that call Transformers' attention interface."""
    return {name: module for name, module in model.named_modules() if _is_self_attention(name, module)}


def number_in(name: str) -> int:
    """Of the layer that holds the module with this name."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def has_own_window(module: Any) -> bool:
    return bool(getattr(module, "sliding_window", None))


def head_size(module: Any) -> int:
    for name in _HEAD_SIZES:
        if isinstance(size := getattr(module, name, None), int):
            return size
    raise ValueError(f"heedful cannot tell the size of a head in {type(module).__name__}; pass data to linearize")


def _buckets(module: Any, reach: int, device: Any) -> Tensor:
    """For the keys from `reach` before a query to `reach` after it."""
    return t5_buckets(module, torch.arange(-reach, reach + 1, device=device))


def least_window(module: Any) -> int:
    """Beyond it, the position bias is constant on each side."""
    if not has_t5_buckets(module):
        if hasattr(module, "relative_attention_num_buckets"):
            name = original_class(module).__name__
            raise RuntimeError(f"linearize takes no position bias but T5's _relative_position_bucket; {name} lacks it")
        return 0
    reach = module.relative_attention_max_distance + module.relative_attention_num_buckets
    buckets, offsets = _buckets(module, reach, "cpu"), torch.arange(-reach, reach + 1, device="cpu")
    return int(offsets[buckets != torch.where(offsets < 0, buckets[0], buckets[-1])].abs().max())


def position_biases(module: Any, window: int) -> Tensor:
    """T5's, as a `Rule` takes them. Its stack hands them on to the other layers, as it would the dense bias."""
    table = module.relative_attention_bias
    return table(_buckets(module, window + 1, table.weight.device)).T
