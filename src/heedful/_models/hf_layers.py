"""The fast path for the encoder layers of Transformers."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._frameworks.transformers import implementation_of
from heedful._models import padding
from heedful._models.encoder import Step, with_fast_path
from heedful._models.families import CACHE_KEYWORDS
from heedful._models.layer import Layer
from heedful._models.packing import CAUSAL, WHOLE, Context, Packing
from heedful._models.patches import original_class
from heedful._models.vetting import Vetted, input_refusal, vetted
from heedful._ops import stand_in
from heedful.hf._attend import is_causal_without_mask
from heedful.hf._implementation import NAME, code_of, stood_in_for
from heedful.hf._mask import MaskRule
from heedful.hf._takes import UNREAD_KEYWORDS, keyword_refusal, replacement_refusal, wants_weights

_TAKEN = UNREAD_KEYWORDS | {"hidden_states", "attention_mask", "is_causal", *CACHE_KEYWORDS}
_TAKEN_WITH_BIAS = _TAKEN | {"position_bias"}


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


def _is_t5(layer: Layer) -> bool:
    return hasattr(layer.attention, "has_relative_attention_bias")


def _ordinary(twin: Any, layer: Layer, x: Tensor, context: Context) -> Any:
    length, parameters = x.shape[1], _parameters(original_class(twin))
    mask = x.new_full((1, 1, length, length), -math.inf if context.window == CAUSAL else 0.0).triu(1)
    given = {"attention_mask": mask, "position_bias": torch.zeros_like(mask), "position_embeddings": context.rotary}
    results = twin.forward(x, **{name: value for name, value in given.items() if name in parameters})
    if isinstance(results, tuple) and len(results) != (3 if _is_t5(layer) else 1):
        raise TypeError(f"it returns {len(results)} results")
    return results


def _own_implementation(attention: Any) -> str | None:
    """What it would compute as, if its own code ran. MPNet's has no config, and is eager."""
    config = vars(attention).get("config")
    if config is None:
        return "eager"
    return stood_in_for(config) or (None if implementation_of(config) == NAME else implementation_of(config))


def _attention_refusal(attention: Any) -> str | None:
    own = _own_implementation(attention)
    if own not in (None, "sdpa", "eager"):
        return f"it was given attn_implementation={own!r}"
    return None if own is None else replacement_refusal(own, attention)


def described(module: nn.Module, is_causal: bool = False) -> Layer | str:
    """The layer's description, or the reason why it takes the ordinary path whatever its input."""
    return _described(vetted(module), is_causal)


def _described(state: Vetted, is_causal: bool) -> Layer | str:
    return (state.attention is not None and _attention_refusal(state.attention)) or state.layer(_ordinary, is_causal)


def _masking(module: nn.Module, mask: Any, x: Tensor) -> Context | None:
    """None if the mask is more than padding and a window."""
    batch, length, _ = x.shape
    if not isinstance(mask, MaskRule) or mask.shape != (batch, 1, length, length) or mask.device != x.device:
        return None
    options = mask.options()
    if "window" not in options or not isinstance(options["q_offset"], int) or options["q_offset"] != 0:
        return None
    if mask.packing is None:
        keeps = padding.take_kept_positions(module, options["key_mask"], getattr(mask.config, "pad_token_id", None))
        mask.packing = Packing(batch, length, options["key_mask"], options["window"][1] == 0, keeps)
    return Context(mask.packing, options["window"])


def _is_rotary_table(table: Any, x: Tensor, head_dim: int) -> bool:
    is_dense = type(table) is Tensor and table.device == x.device and table.ndim == 3
    return is_dense and table.shape[1:] == (x.shape[1], head_dim) and table.shape[0] in (1, x.shape[0])


def _step(module: Any, *args: Any, **kwargs: Any) -> Step | str:
    """Or the reason why this call needs the ordinary path."""
    if arrays.is_compiling():
        return "it was being compiled"
    names = _parameters(original_class(module))
    arguments = dict(zip(names, args), **kwargs)  # noqa: B905
    x, mask, bias = arguments.get("hidden_states"), arguments.get("attention_mask"), arguments.get("position_bias")
    if reason := input_refusal(x) or keyword_refusal(
        arguments, _TAKEN_WITH_BIAS if "position_bias" in names else _TAKEN
    ):
        return reason
    assert x is not None
    context, state = None if mask is None else _masking(module, mask, x), vetted(module)
    if mask is not None and context is None:
        return "its mask is more than padding and a window"
    if isinstance(layer := _described(state, context is not None and context.window[1] == 0), str):
        return layer
    attention, own = layer.attention, _own_implementation(layer.attention)
    if wants_weights(attention, arguments) or (own != "sdpa" and code_of(attention).always_returns_weights):
        return "its attention weights were asked for"
    if context is None:
        if getattr(attention, "sliding_window", None) and own is None:
            return "it has a window, but no mask"
        is_causal = is_causal_without_mask(own, attention, arguments)
        context = Context(Packing(len(x), x.shape[1], None, is_causal), CAUSAL if is_causal else WHOLE)
    elif (own == "eager" or (own == "sdpa" and _is_t5(layer))) and mask.has_empty_row():  # type: ignore[union-attr]
        return "a query sees no key, and its own code then averages the hidden values"

    rotary = arguments.get("position_embeddings")
    if layer.is_rotary and not (
        isinstance(rotary, tuple)
        and len(rotary) == 2
        and all(_is_rotary_table(each, x, layer.head_dim) for each in rotary)
    ):
        return "its rotary tables are not one for each position and feature"
    if not layer.is_rotary and rotary is not None and "position_embeddings" in names:
        return "heedful does not take its argument `position_embeddings`"
    if bias is None and layer.beside:
        bias = attention.compute_bias(x.shape[1], x.shape[1], x.device).contiguous()
    step = Step(
        state,
        layer,
        x,
        Context(context.packing, context.window, bias, rotary if layer.is_rotary else None),
        module.training,
    )
    stand_in.note_call(attention, None)

    cache = arguments.get("cache", arguments.get("past_key_values"))
    if cache is not None:  # EmbeddingGemma fills one, though nothing continues it
        if not layer.is_rotary or type(cache).__name__ != "DynamicCache" or cache.get_seq_length(attention.layer_idx):
            return "it was given a cache"
        step = step._replace(keep_keys=lambda keys, values: cache.update(keys, values, attention.layer_idx))
    if layer.returns_tuple:
        return step._replace(finish=lambda out: (out, bias, None) if _is_t5(layer) else (out,))
    return step


def fast_layer(base: Any) -> dict[str, Any]:
    return with_fast_path(base, _step)
