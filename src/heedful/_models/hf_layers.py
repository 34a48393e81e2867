"""The fast path for the encoder layers of Transformers."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from heedful._models.encoder import run_layer
from heedful._models.packing import Packing
from heedful._models.patches import original_class
from heedful._models.vetting import described, is_plain_input
from heedful.hf._attend import wants_weights
from heedful.hf._mask import MaskRule

# Keywords that change what attention computes; layers pass the others along unread.
_UNDERSTOOD_IF_NONE = "encoder_hidden_states", "cache", "past_key_values", "sliding_window", "softcap", "s_aux", "sinks"


def ordinary(module: nn.Module, x: Tensor) -> Tensor:
    kind: Any = original_class(module)
    no_bias = [x.new_zeros(1, 1, x.shape[1], x.shape[1])] if kind.__name__ == "T5Block" else []
    no_mask = [None] if "attention_mask" in inspect.signature(kind.forward).parameters else []
    found = kind.forward(module, x, *no_mask, *no_bias)
    return found[0] if isinstance(found, tuple) else found


def _packing(mask: Any, x: Tensor, is_causal: Any) -> Packing | None:
    """None if the mask is more than padding and causality."""
    batch, length, _ = x.shape
    if mask is None:
        return Packing(batch, length, None, bool(is_causal))
    if not isinstance(mask, MaskRule) or mask.shape != (batch, 1, length, length):
        return None
    options = mask.options()
    if options.get("window") not in ((None, None), (None, 0)) or not isinstance(options["q_offset"], int):
        return None
    if mask.packing is None:
        mask.packing = Packing(batch, length, options["key_mask"], options["window"] == (None, 0))
    return mask.packing if options["q_offset"] == 0 else None


def _fast_forward(module: Any, arguments: dict[str, Any]) -> Any:
    """The layer's result, or None if this call needs the ordinary path."""
    x, bias, family = arguments.get("hidden_states"), arguments.get("position_bias"), type(module).__name__
    if x is None or not is_plain_input(x) or wants_weights(arguments):
        return None
    if any(arguments.get(name) is not None for name in _UNDERSTOOD_IF_NONE):
        return None
    packing = _packing(arguments.get("attention_mask"), x, arguments.get("is_causal"))
    if packing is None or isinstance(layer := described(module, ordinary), str):
        return None
    if family == "T5Block" and bias is None and module.layer[0].SelfAttention.has_relative_attention_bias:
        bias = module.layer[0].SelfAttention.compute_bias(packing.length, packing.length, x.device).contiguous()
    out = run_layer(layer, x, packing, bias, module.training)
    return (out, bias, None) if family == "T5Block" else (out,) if family == "MPNetLayer" else out


def fast_layer(base: Any) -> dict[str, Any]:
    names = list(inspect.signature(base.forward).parameters)[1:]

    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found = _fast_forward(module, {**dict(zip(names, args, strict=False)), **kwargs})
        return base.forward(module, *args, **kwargs) if found is None else found

    return {"forward": forward}
