"""The patch of a linearized attention module. Transformers' attention interface hands its calls back to it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.transformers import has_t5_buckets, implementation_of
from heedful._models.linearizing import caches, fitted, layers, near_and_far, rotary
from heedful._models.linearizing.near_and_far import Keys, Rule
from heedful._models.recording.lengths import THREAD, is_recording
from heedful._models.recording.watch import followed
from heedful._ops.transformer.spec import FeatureMaps
from heedful.hf._mask import MaskRule
from heedful.hf._takes import PACKING_KEYWORDS, keywords_refusal, sinks_in

MAP_NAMES = [f"far_{name}" for name in FeatureMaps._fields]  # of a fitted module's parameters
CONTEXT = "heedful_context"  # the keyword that takes a module's cache and rotary tables to its attention
_CACHE_NAMES = "cache", "past_key_values", "layer_past"


def fit_of(module: Any) -> dict[str, Any] | None:
    """What `fitting` has found out; None for FAVOR+."""
    return vars(module).get("favor_settings", {}).get("fit")


def maps_of(module: Any) -> fitted.Maps:
    return FeatureMaps(*(getattr(module, name) for name in MAP_NAMES))


def refusal(module: Any, q: Tensor, k: Tensor, mask: Any, keywords: dict[str, Any]) -> str | None:
    """Why this call cannot be linear, as the end of "a linearized layer ..."."""
    if q.shape[2] != k.shape[2]:
        return "must attend to its own tokens"
    is_packed = any(keywords.get(name) is not None for name in PACKING_KEYWORDS)
    if is_packed or not (mask is None or (isinstance(mask, MaskRule) and "window" in mask.options())):
        return "takes only a padding mask of shape (batch, length), and no packed sequences"
    if keywords.get("position_bias") is not None and not has_t5_buckets(module):
        return "takes no position bias but T5's"
    reason = keywords_refusal(None, module, keywords)
    return reason and f"cannot serve a call in which {reason}"


def is_causal(module: Any, mask: Any) -> bool:
    return getattr(module, "is_causal", False) if mask is None else mask.options()["window"][1] == 0


def _by_offset(dense: Tensor, window: int) -> Tensor:
    """A `Rule`'s biases, from the one for each pair that an exact layer of T5 has made."""
    (queries, keys), steps = dense.shape[2:], torch.arange(window + 2, device=dense.device)
    earlier, later = (keys - 1 - steps[1:].flip(0)).clamp(min=0), (keys - queries + steps).clamp(max=keys - 1)
    return torch.cat([dense[0, :, -1, earlier], dense[0, :, 0, later]], -1)


def rule_for(window: int, q: Tensor, dropout: float, scaling: float | None, keywords: dict[str, Any]) -> Rule:
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    biases = keywords.get("position_bias")
    biases = _by_offset(biases, window) if biases is not None and biases.ndim == 4 else biases
    return Rule(window, scale, dropout, biases, keywords.get("softcap"), sinks_in(keywords))


def unturned(inputs: Sequence[Tensor], tables: Any, layout: str | None) -> list[Tensor]:
    """The q and k among these."""
    return [x if layout is None else rotary.turned(x, tables, layout, is_backwards=True) for x in inputs[:2]]


def tokens_of(inputs: Sequence[Tensor], mask: Any, tables: Any, layout: str | None) -> fitted.Tokens:
    q, k, v, far_q, far_k = (x.transpose(1, 2) for x in (*inputs, *unturned(inputs, tables, layout)))
    real = None if mask is None else mask.options()["key_mask"]
    real = k.new_ones(k.shape[:2], dtype=torch.bool) if real is None else real[:, -k.shape[1] :] != 0
    return fitted.Tokens(q, Keys(k, v, real.expand(k.shape[:2])), far_q, far_k)


def attend(
    module: Any, inputs: Sequence[Tensor], mask: Any, dropout: float, scaling: float | None, keywords: dict[str, Any]
) -> Tensor:
    """From (batch, heads, length, size) to (batch, length, heads, size)."""
    if reason := refusal(module, inputs[0], inputs[1], mask, keywords):
        raise ValueError(f"a linearized layer {reason}")
    (cache, tables), fit = keywords.get(CONTEXT, (None, None)), fit_of(module)
    layer = None if cache is None else caches.layer_in(cache, module.layer_idx)
    rule, past = rule_for(module.favor_window, inputs[0], dropout, scaling, keywords), layer and layer.past
    tokens = tokens_of(inputs, mask, tables, fit["rotary"] if fit else None)
    if fit:
        if layer and not past:
            past = fitted.empty_past(maps_of(module), len(tokens.q), rule.window, inputs[2].shape[3])
        out, past = fitted.attend(rule, maps_of(module), tokens, is_causal(module, mask), past)
    elif is_causal(module, mask):
        out, past = near_and_far.attend_causally(rule, module.favor_projection, tokens.q, tokens.keys, past)
    else:
        out = near_and_far.attend_both_ways(rule, module.favor_projection, tokens.q, tokens.keys)
    if layer:
        layer.past = past
    return out


def linear_attention(base: Any) -> dict[str, Any]:
    importlib.import_module(f"{__package__}.checkpoints")  # so that an unpickled model is saved rightly too
    recorded = importlib.import_module(f"{__package__}.recorded")
    names = list(inspect.signature(base.forward).parameters)[1:]

    @functools.wraps(base.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if implementation_of(module.config) != "heedful":
            raise ValueError('a linearized model needs attn_implementation="heedful"; to undo it, call heedful.restore')
        arguments, fit = {**dict(zip(names, args, strict=False)), **kwargs}, fit_of(module)
        cache_name = next((name for name in _CACHE_NAMES if arguments.get(name) is not None), "")
        cache, tables = arguments.get(cache_name), arguments["position_embeddings"] if fit and fit["rotary"] else None
        if cache is not None or tables is not None:
            arguments[CONTEXT] = cache, tables
        if has_t5_buckets(module) and arguments.get("position_bias") is None:
            arguments["position_bias"] = layers.position_biases(module, module.favor_window)
        if is_recording():
            THREAD.recorder.watch.reads.names.update(["weight", "favor_settings"])
            return followed(base.forward, module, **arguments | ({cache_name: None} if cache_name else {}))
        if cache is None:
            return base.forward(module, **arguments)
        layer = caches.layer_in(cache, module.layer_idx)
        before, found = layer.past, base.forward(module, **arguments)
        if layer.past is before:
            raise ValueError(f"{type(module).__name__} hides its cache from its attention; pass use_cache=False")
        return found

    def heedful_attend(module: Any, exact: Callable[..., Any], *call: Any) -> tuple[Tensor, None]:
        return (recorded.attend if is_recording() else attend)(module, *call), None

    return {"forward": forward, "heedful_attend": heedful_attend}
