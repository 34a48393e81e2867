"""The fast path for the layers of Transformers."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._frameworks.transformers import implementation_of
from heedful._models import caches, hybrids, padding
from heedful._models.families import CACHE_KEYWORDS
from heedful._models.layer import Layer
from heedful._models.packing import CAUSAL, OWN_ATTENTION, WHOLE, Context, Encoded, Packing, Past
from heedful._models.patches import original_class
from heedful._models.steps import Step, with_fast_path
from heedful._models.vetting import Vetted, capture_refusal, input_refusal, vetted
from heedful._ops import stand_in
from heedful.hf._attend import is_causal_without_mask
from heedful.hf._implementation import NAME, code_of, stood_in_for
from heedful.hf._keywords import keyword_refusal, keywords_read_by
from heedful.hf._mask import MaskRule
from heedful.hf._takes import PACKING_KEYWORDS, replacement_refusal, wants_weights

# The arguments that the fast path obeys as a layer's own code does.
_TAKEN = frozenset({"hidden_states", "attention_mask", "is_causal", "position_embeddings", "output_attentions"})
_TAKEN |= {"use_cache", *CACHE_KEYWORDS}
_NO_KEY = "a query sees no key, and its own code then averages the hidden values"
_OF_CROSS = "encoder_hidden_states", "encoder_attention_mask", "encoder_decoder_position_bias"


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


@functools.cache
def _taken(kind: Any) -> frozenset[str]:
    return _TAKEN | {"position_bias", *_OF_CROSS}.intersection(_parameters(kind))


@functools.lru_cache(256)
def _read_by_own_code(classes: frozenset[Any], attend: Any) -> frozenset[str]:
    """Or by heedful's attention within it, which keeps packed sequences apart."""
    return PACKING_KEYWORDS.union(keywords_read_by(attend), *(keywords_read_by(kind.forward, kind) for kind in classes))


def _keyword_refusal(kind: type, state: Vetted, arguments: dict[str, Any]) -> str | None:
    attend = code_of(state.attention).function(_own_implementation(state.attention) or "eager")
    return keyword_refusal(arguments, _taken(kind), _read_by_own_code(state.classes, attend).__contains__)


def _is_t5(layer: Layer) -> bool:
    return hasattr(layer.attention, "has_relative_attention_bias")


def _ordinary(twin: Any, layer: Layer, x: Tensor, context: Context) -> Any:
    length, parameters = x.shape[1], _parameters(original_class(twin))
    mask = x.new_full((1, 1, length, length), -math.inf if context.window == CAUSAL else 0.0).triu(1)
    given = {"attention_mask": mask, "position_bias": torch.zeros_like(mask), "position_embeddings": context.rotary}
    if layer.recurrent:  # its own functions would warn that they are slow
        given["attention_mask"], layer.attention.forward = None, hybrids.forward_with_forms(layer.attention)
    given["encoder_hidden_states"] = context.encoded and context.encoded.states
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


def _structure(mask: Any, x: Tensor) -> dict[str, Any] | None:
    """Its options, if it is only padding and a window, for these queries."""
    if not isinstance(mask, MaskRule) or mask.shape[:3] != (len(x), 1, x.shape[1]) or mask.device != x.device:
        return None
    options = mask.options()
    if "window" not in options:
        return None
    real = options["key_mask"]
    is_plain = real is None or (real.dtype == torch.bool and real.shape in ((1, mask.shape[3]), mask.shape[::3]))
    return options if is_plain else None


def _masking(module: nn.Module, layer: Layer, mask: Any, x: Tensor, cache: Any) -> Context | None:
    """None if the mask is more than padding and a window."""
    (batch, length, _), options = x.shape, _structure(mask, x)
    if options is None or (cache is None and not isinstance(options["q_offset"], int)):
        return None
    rows, real, is_causal = int(options["q_offset"]), options["key_mask"], options["window"][1] == 0
    spare = mask.shape[3] - rows - length  # a static cache's, which causality hides
    if (rows and cache is None) or spare < 0 or (spare and not (is_causal and caches.is_static(cache))):
        return None
    if mask.packing is None:
        own = None if real is None or rows else real[:, :length]
        keeps = padding.kept_positions(module, own, mask.config, layer.is_decoder)
        mask.packing = Packing(batch, length, own, is_causal, keeps)
    if cache is not None and not (real is None or is_cpu_memory(real)):
        return None
    return Context(mask.packing, options["window"], past=None if cache is None else Past(cache, rows, real))


def _without_mask(layer: Layer, x: Tensor, cache: Any, arguments: dict[str, Any]) -> Context | str:
    (batch, length, _), attention, own = x.shape, layer.attention, _own_implementation(layer.attention)
    if getattr(attention, "sliding_window", None) and own is None:
        return "it has a window, but no mask"
    is_causal = is_causal_without_mask(own, attention, arguments)
    context = Context(Packing(batch, length, None, is_causal), CAUSAL if is_causal else WHOLE)
    if cache is None:
        return context
    rows, aligns_starts = int(cache.get_seq_length(attention.layer_idx)), is_causal and length > 1
    if (rows and aligns_starts) or (caches.is_static(cache) and not aligns_starts):
        return "it has no mask to tell which of its cache's keys it sees"
    return context._replace(past=Past(cache, rows, None))


def _averages_hidden_values(layer: Layer, mask: MaskRule | None) -> bool:
    own = _own_implementation(layer.attention)
    return mask is not None and (own == "eager" or (own == "sdpa" and _is_t5(layer))) and mask.has_empty_row()


def _encoded(layer: Layer, x: Tensor, cache: Any, arguments: dict[str, Any]) -> Encoded | str | None:
    states, mask, bias = map(arguments.get, _OF_CROSS)
    if layer.cross is None:
        return None if states is None else "it was given an encoder's states"
    if not isinstance(states, Tensor) or input_refusal(states) or states.dtype != x.dtype:
        return "it was not given an encoder's states like its own"
    if cache is not None and caches.own_part(cache) is cache:
        return "its cache has no part for the encoder's keys"
    if mask is None:
        is_causal = is_causal_without_mask(_own_implementation(layer.attention), layer.cross.attention, arguments)
        return "its cross attention is causal" if is_causal else Encoded(states, None, bias, cache)
    options = _structure(mask, x)
    if options is None or options["window"] != WHOLE or mask.shape[3] != states.shape[1]:
        return "its encoder's mask is more than padding"
    return _NO_KEY if _averages_hidden_values(layer, mask) else Encoded(states, options["key_mask"], bias, cache)


def _rotary_refusal(layer: Layer, x: Tensor, tables: Any) -> str | None:
    def fits(table: Any) -> bool:
        if not (type(table) is Tensor and table.device == x.device and table.ndim == 3):
            return False
        batch, length, width = table.shape
        is_whole = width == layer.head_dim or (layer.may_turn_part and 0 < width < layer.head_dim and width % 2 == 0)
        return batch in (1, len(x)) and length == x.shape[1] and is_whole

    if isinstance(tables, tuple) and len(tables) == 2 and all(map(fits, tables)) and tables[0].shape == tables[1].shape:
        return None
    return "its rotary tables are not one for each position and feature"


def _softmax(module: Any, layer: Layer, x: Tensor, cache: Any, arguments: dict[str, Any]) -> tuple[Context, Any] | str:
    """How a layer attends to its own tokens, and the position bias that it hands on."""
    mask: Any = arguments.get("attention_mask")
    bias = arguments.get("position_bias")
    if _is_t5(layer) and caches.is_static(cache):
        return "its position bias spans a static cache"
    context = _without_mask(layer, x, cache, arguments) if mask is None else _masking(module, layer, mask, x, cache)
    if context is None or isinstance(context, str):
        return context or "its mask is more than padding and a window"
    if _averages_hidden_values(layer, mask) and not (layer.is_decoder and context.packing.skips_all_padding):
        if _is_t5(layer) or bias is not None:
            return _NO_KEY
        # With the additive mask in place of all else, the kernel averages them too.
        past = context.past and context.past._replace(key_mask=None)
        return Context(Packing(len(x), x.shape[1], None, False), WHOLE, mask.dense(), past=past), None
    if bias is None and layer.beside:
        rows, length = context.past.rows if context.past else 0, x.shape[1]
        bias = layer.attention.compute_bias(length, rows + length, x.device, rows).contiguous()
    return context._replace(bias=bias), bias


def _linearized(
    module: Any, layer: Layer, x: Tensor, cache: Any, arguments: dict[str, Any]
) -> tuple[Context, Any] | str:
    if torch.is_grad_enabled() or implementation_of(layer.attention.config) != NAME:
        return "it is linearized, and gradients were enabled or its attention was set to another"
    mask, bias = arguments.get("attention_mask"), arguments.get("position_bias")
    attend, bias = getattr(layer.attention, OWN_ATTENTION)(layer.attention, cache, mask, bias, layer.scale)
    return Context(Packing(len(x), x.shape[1], None, False), attend=attend), bias


def _recurrent_step(module: Any, state: Vetted, layer: Layer, x: Tensor, mask: Any, cache: Any) -> Step | str:
    """Its own code multiplies its input by the mask."""
    if reason := None if cache is None else caches.refusal(cache):
        return reason
    if not hybrids.calls_stock_functions(original_class(layer.attention)):
        return "a function of its module has been replaced"
    is_plain = mask is None or (is_cpu_memory(mask) and mask.shape == x.shape[:2] and (mask == (mask != 0)).all())
    if not is_plain:
        return "its mask is not a 0 or a 1 for each token"
    real = None if mask is None else mask != 0
    packing = Packing(len(x), x.shape[1], real, True, padding.kept_positions(module, real, None, is_decoder=True))
    stand_in.note_call(layer.attention, None)
    context = Context(packing, past=None if cache is None else Past(cache, 0, None))
    return Step(state, layer, x, context, module.training, extras=() if layer.returns_tuple else None)


def _step(module: Any, *args: Any, **kwargs: Any) -> Step | str:
    """Or the reason why this call needs the ordinary path."""
    if arrays.is_compiling():
        return "it was being compiled"
    kind = original_class(module)
    arguments = dict(zip(_parameters(kind), args), **kwargs)  # noqa: B905
    x: Any = arguments.get("hidden_states")
    mask = arguments.get("attention_mask")
    if reason := input_refusal(x) or capture_refusal(x, mask, arguments.get("encoder_attention_mask")):
        return reason
    state, is_causal = vetted(module), isinstance(mask, MaskRule) and mask.options().get("window", WHOLE)[1] == 0
    if isinstance(layer := _described(state, is_causal), str):
        return layer
    if reason := _keyword_refusal(kind, state, arguments):
        return reason
    cache = arguments.get("past_key_values") if arguments.get("cache") is None else arguments["cache"]
    if layer.recurrent:
        return _recurrent_step(module, state, layer, x, mask, cache)
    attention, own = layer.attention, _own_implementation(layer.attention)
    if wants_weights(attention, arguments) or (own != "sdpa" and code_of(attention).always_returns_weights):
        return "its attention weights were asked for"

    if cache is not None:
        if not (layer.is_decoder or layer.is_rotary):  # EmbeddingGemma fills one, though nothing continues it
            return "it was given a cache"
        if reason := caches.refusal(cache):
            return reason
    self_attention = _linearized if hasattr(attention, OWN_ATTENTION) else _softmax
    if isinstance(found := self_attention(module, layer, x, caches.own_part(cache), arguments), str):
        return found
    context, bias = found
    if isinstance(encoded := _encoded(layer, x, cache, arguments), str):
        return encoded

    rotary = arguments.get("position_embeddings")
    if layer.is_rotary and (reason := _rotary_refusal(layer, x, rotary)):
        return reason
    if not layer.is_rotary and rotary is not None and "position_embeddings" in _parameters(kind):
        return "heedful does not take its argument `position_embeddings`"
    stand_in.note_call(attention, None)
    context = context._replace(rotary=rotary if layer.is_rotary else None, encoded=encoded)
    extras = (bias, encoded and encoded.bias) if _is_t5(layer) else ()
    return Step(state, layer, x, context, module.training, extras=extras if layer.returns_tuple else None)


def fast_layer(base: Any) -> dict[str, Any]:
    return with_fast_path(base, _step)
