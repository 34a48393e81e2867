"""The fast path for the encoder layers of Transformers."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from heedful._frameworks.transformers import implementation_of
from heedful._models import padding
from heedful._models.encoder import run_layer
from heedful._models.families import Layer
from heedful._models.packing import Packing
from heedful._models.patches import original_class
from heedful._models.vetting import described, input_refusal, trial_refusal
from heedful._ops import stand_in
from heedful.hf._attend import is_causal_without_mask
from heedful.hf._implementation import NAME, stood_in_for
from heedful.hf._mask import MaskRule
from heedful.hf._takes import UNREAD_KEYWORDS, keyword_refusal, replacement_refusal, wants_weights

_TAKEN = UNREAD_KEYWORDS | {"hidden_states", "attention_mask", "is_causal"}
_TAKE_A_BIAS = "T5Block", "MPNetLayer"


def _ordinary(module: Any, x: Tensor, causal: bool) -> Tensor:
    kind, length = original_class(module), x.shape[1]
    arguments = []
    if "attention_mask" in inspect.signature(kind.forward).parameters:  # type: ignore[attr-defined]
        mask = x.new_full((1, 1, length, length), float("-inf") if causal else 0.0).triu(1)
        arguments = [mask, x.new_zeros(mask.shape)] if kind.__name__ == "T5Block" else [mask]
    found = module.forward(x, *arguments)
    return found[0] if isinstance(found, tuple) else found


def _own_implementation(layer: Layer) -> str | None:
    """What the layer's attention would compute as, if its own code ran. MPNet's has no config, and is eager."""
    if not hasattr(layer.attention, "config"):
        return "eager"
    config = layer.attention.config
    return stood_in_for(config) or (None if implementation_of(config) == NAME else implementation_of(config))


def _attention_refusal(layer: Layer) -> str | None:
    own = _own_implementation(layer)
    if own not in (None, "sdpa", "eager"):
        return f"it was given attn_implementation={own!r}"
    return None if own is None else replacement_refusal(own, layer.attention)


def vetted(module: nn.Module, causal: bool = False) -> Layer | str:
    """The layer's description, or the reason why it takes the ordinary path whatever its input."""
    layer = described(module)
    if isinstance(layer, str):
        return layer
    return _attention_refusal(layer) or trial_refusal(module, layer, _ordinary, causal) or layer


def _packing(module: nn.Module, mask: Any, x: Tensor) -> Packing | None:
    """None if the mask is more than padding and causality."""
    batch, length, _ = x.shape
    if not isinstance(mask, MaskRule) or mask.shape != (batch, 1, length, length) or mask.device != x.device:
        return None
    options = mask.options()
    if options.get("window") not in ((None, None), (None, 0)):
        return None
    if not isinstance(options["q_offset"], int) or options["q_offset"] != 0:
        return None
    if mask.packing is None:
        keeps = padding.take_kept_positions(module, options["key_mask"], getattr(mask.config, "pad_token_id", None))
        mask.packing = Packing(batch, length, options["key_mask"], options["window"] == (None, 0), keeps)
    return mask.packing


def _fast_forward(module: Any, arguments: dict[str, Any]) -> Any:
    """The layer's result, or the reason why this call needs the ordinary path."""
    x, mask, bias = (arguments.get(name) for name in ("hidden_states", "attention_mask", "position_bias"))
    family = type(module).__name__
    taken = _TAKEN | {"position_bias"} if family in _TAKE_A_BIAS else _TAKEN
    if reason := input_refusal(x) or keyword_refusal(arguments, taken):
        return reason
    assert x is not None
    packing = None if mask is None else _packing(module, mask, x)
    if mask is not None and packing is None:
        return "its mask is more than padding and causality"
    if isinstance(layer := vetted(module, packing is not None and packing.causal), str):
        return layer
    if wants_weights(layer.attention, arguments):
        return "its attention weights were asked for"
    own = _own_implementation(layer)
    if packing is None:
        packing = Packing(len(x), x.shape[1], None, is_causal_without_mask(own, layer.attention, arguments))
    elif (own == "eager" or (own == "sdpa" and family == "T5Block")) and mask.has_empty_row():  # type: ignore[union-attr]
        return "a query sees no key, and its own code then averages the hidden values"
    if family == "T5Block" and bias is None and layer.attention.has_relative_attention_bias:
        bias = layer.attention.compute_bias(packing.length, packing.length, x.device).contiguous()
    stand_in.note_call(layer.attention, None)
    out = run_layer(layer, x, packing, bias, module.training)
    return (out, bias, None) if family == "T5Block" else (out,) if family == "MPNetLayer" else out


def fast_layer(base: Any) -> dict[str, Any]:
    names = list(inspect.signature(base.forward).parameters)[1:]

    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found = _fast_forward(module, {**dict(zip(names, args, strict=False)), **kwargs})
        stand_in.note_call(module, found if isinstance(found, str) else None)
        return base.forward(module, *args, **kwargs) if isinstance(found, str) else found

    return {"forward": forward}
