"""Whether anything can read what the running stack of layers computes at its padding.

The *reader* is the nearest caller of a kind that is listed here. Padding is unread only if the reader is known to
ignore it, and if nothing but library code, with no hook on it, stands between the two.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from heedful._frameworks.torch import private
from heedful._frameworks.transformers import collected_outputs
from heedful._models.patches import has_hooks, original_class
from heedful._models.transformers.stock import is_stock_class

_PASSING_THROUGH = "heedful.", "torch.", "transformers.", "sentence_transformers.", "peft.", "kernels.", "contextlib"
_UNKNOWN = "heedful does not know that its caller ignores the padding"
_RETURNED = "its states are returned or collected"

# The sequence classifiers that read only position 0 or a masked mean, by the module that picks it, if any does.
_CLASSIFIERS = {
    **dict.fromkeys(("bert", "ernie", "roc_bert"), "Pooler"),
    **dict.fromkeys(("camembert", "data2vec-text", "electra", "esm", "mpnet"), "ClassificationHead"),
    **dict.fromkeys(("roberta", "xlm-roberta"), "ClassificationHead"),
    **dict.fromkeys(("albert", "distilbert", "modernbert"), ""),
}
# In these, nothing mixes positions after the layers.
_TEXT_ENCODERS = {*_CLASSIFIERS, "t5", "mt5", "gemma3_text"}
# Their encoders feed only cross attention, under the same mask.
_TRANSLATORS = {"bart", "blenderbot", "blenderbot-small", "encoder-decoder", "m2m_100", "marian", "mbart", "pegasus"}
_TRANSLATORS |= {"plbart", "t5", "mt5"}
_LANGUAGE_MODELS = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "MTModel"
_MASKED_POOLINGS = {"Pooling", "SpladePooling"}
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize", "SparseAutoEncoder"}

# Given the reader's local variables, the stack's config and whether it is a decoder: why padding may be read, or None.
Reader = Callable[[dict[str, Any], Any, bool], str | None]


def _classifier(variables: dict[str, Any], config: Any, is_decoder: bool) -> str | None:
    model, picker = variables["self"], None if is_decoder else _CLASSIFIERS.get(config.model_type)
    if picker is None or model.config is not config:
        return _UNKNOWN
    holder = getattr(model.base_model, "pooler", None) if picker == "Pooler" else model.classifier
    is_picked = holder is not None and any(type(part).__name__.endswith(picker) for part in holder.modules())
    return None if is_picked else _UNKNOWN


def _is_pooled(sequence: list[nn.Module]) -> bool:
    pooling, *rest = [type(module).__name__ for module in sequence][1:] or [""]
    return pooling in _MASKED_POOLINGS and _AFTER_POOLING.issuperset(rest)


def _embedder(variables: dict[str, Any], config: Any, is_decoder: bool) -> str | None:
    if variables.get("output_value", "sentence_embedding") != "sentence_embedding":
        return _RETURNED
    first, *rest = variables["self"]  # the first may be a Router, which holds sequences of modules
    routes = [[*route, *rest] for route in getattr(first, "sub_modules", {}).values()] or [[first, *rest]]
    ours = [route for route in routes if hasattr(route[0], "auto_model") and route[0].auto_model.config is config]
    is_known = ours and (is_decoder or config.model_type in _TEXT_ENCODERS) and all(map(_is_pooled, ours))
    return None if is_known else _UNKNOWN


def _generator(variables: dict[str, Any], config: Any, is_decoder: bool) -> str | None:
    from transformers import Cache

    kind: Any = original_class(variables["self"])
    is_known = kind.__name__.endswith(_LANGUAGE_MODELS) if is_decoder else kind.config_class.model_type in _TRANSLATORS
    if not (is_known and kind.__module__.startswith("transformers.")):
        return _UNKNOWN
    if is_decoder and getattr(variables["self"].get_decoder(), "config", None) is not config:  # a causal encoder's
        return _UNKNOWN
    returns_cache = getattr(variables.get("generation_config"), "return_dict_in_generate", True)
    has_callers_cache = any(isinstance(value, Cache) for value in variables["kwargs"].values())
    return "the caller of generate can read its cache" if returns_cache or has_callers_cache else None


def _reader_in(frame: FrameType, home: str) -> Reader | None:
    name = frame.f_code.co_qualname
    if home.startswith("sentence_transformers."):
        return _embedder if name in ("SentenceTransformer.encode", "SparseEncoder.encode") else None
    if home.startswith("transformers.models.") and name.endswith("ForSequenceClassification.forward"):
        return _classifier
    return _generator if home.startswith("transformers.") and name == "GenerationMixin.generate" else None


def _parts(model: nn.Module) -> list[nn.Module]:
    """As `modules`, without the model itself, and in a tenth of the time."""
    parts = [model]
    for part in parts:
        parts += [child for child in private.children_of(part).values() if child is not None and child is not model]
    return parts[1:]


def _observer(model: nn.Module, layer: nn.Module) -> str | None:
    """Hooks on an embedding, such as checkpointing adds, run before the layers."""
    parts = _parts(model)
    if private.has_global_hooks() or any(has_hooks(x) for x in parts if not isinstance(x, nn.Embedding)):
        return "a hook may read them"
    is_all_stock = all(map(is_stock_class, set(map(type, parts)))) and not any("forward" in vars(x) for x in parts)
    return None if is_all_stock and _is_among_its_like(layer, parts) else _UNKNOWN


def _is_among_its_like(layer: nn.Module, parts: list[nn.Module]) -> bool:
    """Its recording shows that it keeps the padding away from the real tokens. A layer of another build may not."""
    siblings = next((x for x in (private.children_of(part).values() for part in parts) if layer in x), ())
    return len({frozenset(map(type, _parts(each))) - {nn.Embedding} for each in siblings if each is not None}) == 1


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def why_padding_is_read(layer: nn.Module, config: Any, is_decoder: bool) -> str | None:
    """In the call of a Transformers model that is running this layer; None if nothing reads it."""
    if collected_outputs():
        return _RETURNED
    for frame in _callers():
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(_PASSING_THROUGH):
            break
        if reader := _reader_in(frame, home):
            variables = frame.f_locals
            return reader(variables, config, is_decoder) or _observer(variables["self"], layer)
        gathers = [name for name in ("output_hidden_states", "output_attentions") if name in frame.f_code.co_varnames]
        if any(frame.f_locals.get(name) for name in gathers):  # as models do that have no collector
            return _RETURNED
    return _UNKNOWN
