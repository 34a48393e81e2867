"""Importing this module lets Transformers accept `attn_implementation="heedful"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from heedful._frameworks.torch.arrays import random_seed
from heedful._ops.attention import attention, attention_weights
from heedful._spec.checks import with_rank
from heedful.hf._mask import MaskRule, describe_mask

__all__: list[str] = []


def _visibility(module: torch.nn.Module, mask: Any, queries: int, keys: int, extras: dict[str, Any]) -> dict[str, Any]:
    if isinstance(mask, MaskRule):
        return mask.options()
    if mask is not None:  # the user's own, or one that the model made
        return {"mask" if mask.dtype == torch.bool else "bias": with_rank(mask[..., :keys], 4)}
    causal = getattr(module, "is_causal", False) if extras.get("is_causal") is None else extras["is_causal"]
    reach = None if extras.get("sliding_window") is None else extras["sliding_window"] - 1
    # With no mask at all, follow "sdpa": one query stands at the end of the keys, and more start at their beginning.
    return {"causal": bool(causal), "window": (reach, reach), "q_offset": 0 if queries > 1 else None}


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    for name in "indices", "block_indices":
        if extras.get(name) is not None:
            raise ValueError(f'heedful cannot select keys by `{name}`; load this model with attn_implementation="sdpa"')
    options = _visibility(module, attention_mask, query.shape[2], key.shape[2], extras)
    if extras.get("position_bias") is not None:
        position_bias = with_rank(extras["position_bias"], 4)
        options["bias"] = options["bias"] + position_bias if "bias" in options else position_bias
    sinks = extras.get("sinks") if extras.get("s_aux") is None else extras["s_aux"]
    options.update(scale=scaling, softcap=extras.get("softcap") or None, sinks=sinks, dropout=dropout, layout="blhd")

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not extras.get("output_attentions"):
        return attention(q, k, v, **options), None
    options["seed"] = random_seed(q) if dropout else None
    return attention(q, k, v, **options), attention_weights(q, k, **options)


AttentionInterface.register("heedful", _attend)
AttentionMaskInterface.register("heedful", describe_mask)  # without it, Transformers silently drops the padding
