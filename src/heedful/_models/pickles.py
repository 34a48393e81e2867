"""The names in pickles. A patched module names `patches._blank` and its patches; earlier formats named much more."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

# A module's patches apply in this order, so a later one's methods call an earlier one's.
PATCHES = {
    "linear": "weights.linears:fast_linear",
    "conv1d": "weights.linears:fast_conv1d",
    "embedding": "weights.embeddings:packed_embedding",
    "experts": "transformers.experts:experts",
    "multihead": "pytorch_layers:multihead",
    "encoder layer": "pytorch_layers:encoder_layer",
    "sdpa": "sdpa_callers:sdpa_caller",
    "processor": "sdpa_callers:processor_caller",
    "recurrent": "transformers.hybrids:recurrent_layer",
    "linearized": "linearizing.attending:linear_attention",
    "tail": "running.tails:tail",
    "fused": "running.units:fused",
    "list": "running.pending:one_launch",
}
# What formats 1 and 2 name: a tuple is a module's patches, and a string is where the object now lies.
_FORMER: dict[str, dict[str, Any]] = {
    "hf_layers": {"fast_layer": ("fused",)},
    "hybrids": {"recurrent_layer": ("recurrent",)},
    "linearized": {"_linear_attention": ("linearized",), "RecurrentLayer": "linearizing.caches:RecurrentLayer"},
    "linears": {"fast_linear": ("linear",), "fast_conv1d": ("conv1d",)},
    "near_and_far": {"Keys": "linearizing.near_and_far:Keys", "Past": "linearizing.near_and_far:Past"},
    "padding": {"_note_tokens": "pickles:idle_hook"},
    "stacks": {"one_launch": ("list",)},
    "torch_layers": {
        "fast_layer": ("encoder layer",),
        "fast_block": ("fused",),
        "multihead": ("multihead",),
        "sdpa_caller": ("sdpa",),
        "processor_caller": ("processor",),
    },
}


def resolved(path: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{path}")


def idle_hook(embedding: Any, arguments: Any) -> None:
    """In place of a hook of format 2. `restore` removes it."""


def coded_layer(*saved: Any) -> Any:
    """A cache's layer in int8."""
    return resolved("transformers.caches:coded_layer")(*saved)


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        found = _FORMER[self.__name__.rpartition(".")[2]].get(name)
        if found is None:
            raise AttributeError(name)
        return resolved(found) if isinstance(found, str) else found


def offer_former_names() -> None:
    for name in _FORMER:
        sys.modules[f"{__package__}.{name}"] = _FormerModule(f"{__package__}.{name}")
