"""Telling a library's own code from what someone has put in its place."""

import functools
import sys
from typing import Any

from torch import nn

from heedful._frameworks.transformers import implementation_of, release_refusal

# Transformers marks some classes through `kernels`
_LIBRARIES = "torch.nn.", "transformers.", "sentence_transformers.", "kernels.", "timm.", "peft."


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def other_attention_of(module: nn.Module) -> str | None:
    """The name of the attention that it gets from Transformers' interface, unless that is heedful."""
    if (name := implementation_of(vars(module).get("config"))) is None or name == "heedful":
        return None
    if release_refusal():
        return name
    from heedful.hf._implementation import code_of

    return name if code_of(module).uses_interface else None


def is_stock(function: Any) -> bool:
    """Its code says so, whatever `functools.wraps` has copied onto it."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


@functools.cache
def are_stock(*functions: Any) -> bool:
    return all(map(is_stock, functions))


def is_stock_class(kind: Any) -> bool:
    """Its `forward` too, as it is now."""
    return kind.__module__.startswith(_LIBRARIES) and is_stock(vars(kind).get("_heedful_base", kind).forward)
