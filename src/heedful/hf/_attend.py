"""The function that Transformers calls for attention.

`own` is the implementation that the model had before `accelerate`, "sdpa" or "eager", or None if the user chose heedful
by name.
"""

from typing import Any

import torch
from torch import Tensor

from heedful._core.checks import with_rank
from heedful._frameworks.torch.arrays import is_compiling, random_seed
from heedful._frameworks.torch.private import SDPA
from heedful._frameworks.transformers import has_t5_buckets, is_continuous_batch
from heedful._gpu import devices
from heedful._ops import stand_in
from heedful._ops.attention import attention, attention_weights, varlen_attention
from heedful._ops.sparse import sparse_attention
from heedful.hf import _batching as batching
from heedful.hf import _chosen_keys as chosen_keys
from heedful.hf import _packed as packed
from heedful.hf._implementation import code_of, stood_in_for
from heedful.hf._mask import MaskRule
from heedful.hf._takes import refusal, sinks_in, wants_weights

_SHORT_CACHE = 1 << 18  # elements; reading so few takes less time than checking the call does
_BEYOND_SDPA = "softcap", "s_aux", "sinks", "sliding_window", "cu_seq_lens_q"


def is_causal_without_mask(own: str | None, module: Any, keywords: dict[str, Any]) -> bool:
    """Given no mask, "sdpa" obeys the `is_causal` flags and "eager" ignores them."""
    if own == "eager" or (own is None and not code_of(module).supports_sdpa):
        return False
    flag = keywords.get("is_causal")
    return bool(getattr(module, "is_causal", own == "sdpa") if flag is None else flag)


def _is_short_step(query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]) -> bool:
    """One new token that sees all of a short cache: PyTorch's own kernel serves that exactly, and sooner."""
    if is_compiling() or query.shape[-2] != 1 or query.requires_grad or key.shape != value.shape:
        return False
    if key.numel() > _SHORT_CACHE or any(keywords.get(name) is not None for name in _BEYOND_SDPA):
        return False
    return mask is None or (isinstance(mask, MaskRule) and mask.hides_nothing())


def _visibility(own: str | None, module: Any, mask: Any, queries: int, keywords: dict[str, Any]) -> dict[str, Any]:
    if isinstance(mask, MaskRule):
        # Where a query sees no key, "eager" averages the values, as only its additive mask makes heedful do.
        return {"bias": mask.dense()} if own == "eager" and mask.has_empty_row() else mask.options()
    if mask is not None:  # the user's own, or one that the model made
        return {"mask" if mask.dtype == torch.bool else "bias": with_rank(mask, 4)}
    window = keywords.get("sliding_window") if own is None else None  # "sdpa" and "eager" leave that to the mask
    reach = None if window is None else window - 1
    # As in "sdpa", one query stands at the end of the keys, and more start at their beginning.
    offset = 0 if queries > 1 else None
    return {"causal": is_causal_without_mask(own, module, keywords), "window": (reach, reach), "q_offset": offset}


def _packs_as_it_is(bounds: packed.Bounds, options: dict[str, Any]) -> bool:
    """Beside the boundaries, only causality and a window hide anything."""
    if not devices.can_read(bounds[0]) or "window" not in options or not torch.equal(*bounds):
        return False
    padding, offset = options.get("key_mask"), options["q_offset"]
    return (offset is None or bool(offset == 0)) and (padding is None or bool(padding.all()))


def _by_own_code(
    own: str | None, module: Any, inputs: tuple[Tensor, Tensor, Tensor], mask: Any, keywords: dict[str, Any]
) -> Any:
    if own is None:
        if keywords.get("block_indices") is not None:  # the model builds a mask for them under its own names only
            raise ValueError(
                "heedful cannot select keys by `block_indices`; load this model without attn_implementation, and call "
                "heedful.accelerate on it"
            )
        own = "sdpa" if mask is None and is_causal_without_mask(None, module, keywords) else "eager"
        if own == "eager" and type(mask) is Tensor and mask.dtype == torch.bool:
            mask = torch.where(mask, inputs[0].new_zeros(()), torch.finfo(inputs[0].dtype).min)
    mask = mask.dense() if isinstance(mask, MaskRule) else mask
    return code_of(module).function(own)(module, *inputs, mask, **keywords)


def _for_each_pair(biases: Tensor, queries: int, keys: int) -> Tensor:
    """A linearized layer of T5 hands on its biases by offset, to exact layers too."""
    reach, device = biases.shape[1] // 2, biases.device
    offsets = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] - (keys - queries)
    return biases[:, offsets.clamp(-reach, reach) + reach][None]


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """A module that is linearized, or being fitted, has a `heedful_attend`."""
    call = (query, key, value), attention_mask, dropout, scaling, keywords
    if (own := getattr(module, "heedful_attend", None)) is not None:
        return own(_exactly, *call)
    if (bias := keywords.get("position_bias")) is not None and bias.ndim == 2 and has_t5_buckets(module):
        keywords["position_bias"] = _for_each_pair(bias, query.shape[2], key.shape[2])
    return _exactly(module, *call)


def _exactly(
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Any,
    dropout: float,
    scaling: float | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    (query, key, value), bias = inputs, keywords.get("position_bias")
    if hasattr(type(query), "attend_for_transformers"):  # its layer is being recorded
        return query.attend_for_transformers(module, inputs, mask, dropout, scaling, keywords)  # type: ignore[attr-defined]
    if on_packed_tokens := stand_in.own_attention():
        rows = [x.transpose(1, 2) for x in inputs]
        return on_packed_tokens(*rows, scale=scaling, dropout=dropout, softcap=keywords.get("softcap")), None
    own = stood_in_for(getattr(module, "config", None))
    if is_continuous_batch(keywords):
        keywords.update(dropout=dropout, scaling=scaling)
        return batching.attend(own, module, inputs, mask, keywords, _by_own_code)
    with_weights = wants_weights(module, keywords) or (own is None and code_of(module).always_returns_weights)
    if own == "sdpa" and mask is None and not with_weights and _is_short_step(*inputs, mask, keywords):
        # Its own function runs the kernel that heedful would choose, and this spares each token the checks below.
        stand_in.note_call(module, None)
        return code_of(module).function(own)(module, *inputs, None, dropout=dropout, scaling=scaling, **keywords)
    if own is None and type(mask) is Tensor and mask.shape[-1] > key.shape[-2]:
        mask = mask[..., : key.shape[-2]]  # made for the whole of a cache
    indices = keywords.get("indices")
    if own is None and indices is not None:
        mask = chosen_keys.folded_into(mask, keywords.pop("indices"), query, key)
    reason = refusal(own, module, inputs, mask, dropout, scaling, keywords)
    stand_in.note_call(module, reason)
    bounds = packed.bounds_in(keywords, query, key, mask)
    if bounds is not None and own is not None and stand_in.observer_refusal():
        bounds = None  # a tracer sees exactly the model's own code
    if bounds is not None and (
        reason
        or with_weights
        or bias is not None
        or not _packs_as_it_is(bounds, _visibility(own, module, mask, query.shape[2], keywords))
    ):
        mask, bounds = packed.as_mask(bounds, query, key, mask, is_causal_without_mask(own, module, keywords)), None
    if reason:
        return _by_own_code(own, module, inputs, mask, {"dropout": dropout, "scaling": scaling, **keywords})

    if own == "eager" and not module.training:
        dropout = 0.0
    if not (dropout or with_weights) and _is_short_step(*inputs, mask, keywords):
        grouped = query.shape[1] != key.shape[1]
        bias = None if bias is None else bias.to(query.dtype)
        return SDPA(*inputs, bias, scale=scaling, enable_gqa=grouped).transpose(1, 2), None

    options = _visibility(own, module, mask, query.shape[2], keywords)
    scores = {"scale": scaling, "softcap": keywords.get("softcap"), "sinks": sinks_in(keywords), "dropout": dropout}
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if bounds is not None:
        rule = {
            "causal": options.get("causal", False),
            "window": options["window"],
            "precision": stand_in.precision_for(module),
        }
        out = varlen_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), bounds[0], **rule, **scores)
        return out.unflatten(0, q.shape[:2]), None
    is_plain = indices is not None and bias is None and not (dropout or with_weights)
    if is_plain and (listed := chosen_keys.listed_for(mask, indices, query, key)) is not None:
        return sparse_attention(
            q, k, v, listed, scale=scaling, softcap=scores["softcap"], sinks=scores["sinks"], layout="blhd"
        ), None
    if bias is not None:
        options["bias"] = options["bias"] + with_rank(bias, 4) if "bias" in options else with_rank(bias, 4)
    options.update(scores, layout="blhd")
    offset = options.get("q_offset")
    if not is_compiling() and isinstance(offset, int) and offset == key.shape[2] - query.shape[2]:
        options["q_offset"] = None  # the default, under which one bound call serves a growing cache
    if not with_weights:
        return attention(q, k, v, **options, precision=stand_in.precision_for(module)), None
    options["seed"] = random_seed(q) if dropout else None
    return attention(q, k, v, **options), attention_weights(q, k, **options)
