"""The function that Transformers calls for attention."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import output_capturing

from heedful._frameworks.torch.arrays import random_seed
from heedful._ops.attention import attention, attention_weights
from heedful._spec.checks import with_rank
from heedful.hf._mask import MaskRule

_SHORT_CACHE = 1 << 18  # elements; reading so few takes less time than a call of heedful does in Python
_BEYOND_SDPA = "softcap", "s_aux", "sinks", "sliding_window"
_sdpa = torch._C._nn.scaled_dot_product_attention


def wants_weights(keywords: dict[str, Any]) -> bool:
    """Some models keep `output_attentions` to themselves, and a config may ask for them too."""
    if keywords.get("output_attentions"):
        return True
    return any(key.endswith("attentions") for key in output_capturing._active_collector.get() or ())


def _is_short_step(query: Tensor, key: Tensor, value: Tensor, mask: Any, extras: dict[str, Any]) -> bool:
    """One new token that sees all of a short cache: PyTorch's own kernel serves that exactly, and sooner."""
    if query.shape[2] != 1 or torch.compiler.is_compiling() or query.requires_grad or key.shape != value.shape:
        return False
    if not 0 < key.numel() <= _SHORT_CACHE or any(extras.get(name) is not None for name in _BEYOND_SDPA):
        return False
    return mask is None or (isinstance(mask, MaskRule) and mask.hides_nothing())


def _visibility(module: torch.nn.Module, mask: Any, queries: int, keys: int, extras: dict[str, Any]) -> dict[str, Any]:
    if isinstance(mask, MaskRule):
        return mask.options()
    if mask is not None:  # the user's own, or one that the model made
        return {"mask" if mask.dtype == torch.bool else "bias": with_rank(mask[..., :keys], 4)}
    causal = getattr(module, "is_causal", False) if extras.get("is_causal") is None else extras["is_causal"]
    reach = None if extras.get("sliding_window") is None else extras["sliding_window"] - 1
    # With no mask at all, follow "sdpa": one query stands at the end of the keys, and more start at their beginning.
    return {"causal": bool(causal), "window": (reach, reach), "q_offset": 0 if queries > 1 else None}


def attend(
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
    bias, with_weights = extras.get("position_bias"), wants_weights(extras)
    if "heedful_attend" in extras:  # a linearized layer
        rows = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return extras["heedful_attend"](*rows, attention_mask, scale=scale, dropout=dropout, biases=bias), None
    if not (dropout or with_weights) and _is_short_step(query, key, value, attention_mask, extras):
        grouped = query.shape[1] != key.shape[1]
        bias = None if bias is None else bias.to(query.dtype)
        return _sdpa(query, key, value, bias, scale=scaling, enable_gqa=grouped).transpose(1, 2), None

    options = _visibility(module, attention_mask, query.shape[2], key.shape[2], extras)
    if bias is not None:
        position_bias = with_rank(bias, 4)
        options["bias"] = options["bias"] + position_bias if "bias" in options else position_bias
    sinks = extras.get("sinks") if extras.get("s_aux") is None else extras["s_aux"]
    options.update(scale=scaling, softcap=extras.get("softcap") or None, sinks=sinks, dropout=dropout, layout="blhd")

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not with_weights:
        return attention(q, k, v, **options), None
    options["seed"] = random_seed(q) if dropout else None
    return attention(q, k, v, **options), attention_weights(q, k, **options)
