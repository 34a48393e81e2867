"""Patches for modules that call PyTorch's SDPA, for the calls in which they do not run fused."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from heedful._frameworks.torch.private import SDPA
from heedful._models.recording.lengths import is_recording
from heedful._models.recording.watch import followed
from heedful._ops import stand_in

_SDPA_NAMES = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})  # the second is diffusers' way to it


def _calls_sdpa(function: Any, depth: int = 2) -> bool:
    """By name, itself or through the plain functions that it names."""
    if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__", "").startswith("torch."):
        return False
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names.update(code.co_names)
    named = [getattr(function, "__wrapped__", None), *(function.__globals__.get(name) for name in names)]
    if not _SDPA_NAMES.isdisjoint(names) or any(value is SDPA for value in named):
        return True
    return depth > 0 and any(_calls_sdpa(value, depth - 1) for value in named)


@functools.cache
def sdpa_methods(kind: type) -> list[str]:
    members = {name: value for ancestor in reversed(kind.__mro__) for name, value in vars(ancestor).items()}
    unbound = {name for name, value in members.items() if _calls_sdpa(getattr(value, "__func__", None))}
    return [
        name
        for name, value in members.items()
        if name != "__init__"
        and isinstance(value, types.FunctionType)
        # A static method has no module to speak for, so its callers are watched.
        and (_calls_sdpa(value) or not unbound.isdisjoint(value.__code__.co_names))
    ]


def has_sdpa_processor(module: nn.Module) -> bool:
    """In diffusers, an attention module holds the weights, and its `processor` computes."""
    processor = getattr(module, "processor", None)
    return callable(processor) and _calls_sdpa(type(processor).__call__)


def _watched(base: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        method = getattr(base, name)  # the class may have been patched since
        if is_recording():
            return followed(method, module, *args, **kwargs)
        if reason := stand_in.observer_refusal():
            stand_in.note_call(module, reason)
            return method(module, *args, **kwargs)
        with stand_in.RedirectSdpa(module):
            return method(module, *args, **kwargs)

    return call


def sdpa_caller(base: type) -> dict[str, Any]:
    """Only the methods that call it are watched: watching costs 3 us on every operation, and checkpointing may run one
    of them again without the `forward` around it."""
    return {name: _watched(base, name) for name in sdpa_methods(base)}


def processor_caller(base: Any) -> dict[str, Any]:
    return {"forward": _watched(base, "forward")}
