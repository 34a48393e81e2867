"""Putting the recurrent layers of Transformers' hybrid models on heedful.

They call functions of their own module. An accelerated layer runs a copy of its `forward` that sees other functions
under those names, so no other model changes.
"""

import functools
import inspect
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.transformers import function_behind
from heedful._models.recording.lengths import THREAD, Unrecordable, is_recording
from heedful._models.recording.watch import followed
from heedful._models.transformers.recurrences import FORMS, Form, takes_activation
from heedful._ops import stand_in

_PACKING = "cu_seqlens", "seq_idx"  # which their own code refuses
_NOT_ON_CPU = "its inputs are not on the CPU"
_layer: ContextVar[nn.Module | None] = ContextVar("layer", default=None)


def _reaches_a_form(function: Any, depth: int = 1) -> bool:
    inner = inspect.unwrap(function_behind(function))
    if not isinstance(inner, types.FunctionType) or not inner.__module__.startswith("transformers.models."):
        return False
    names = [name for name in inner.__code__.co_names if name in inner.__globals__]
    return any(name in FORMS or (depth and _reaches_a_form(inner.__globals__[name], depth - 1)) for name in names)


@functools.cache
def is_recurrent(kind: type) -> bool:
    return _reaches_a_form(getattr(kind, "forward", None))


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _named(function: Callable[..., Any], arguments: Any, keywords: Any) -> dict[str, Any]:
    """With the defaults, and without the keywords that it does not name and so ignores."""
    signature = _signature(function)
    bound = signature.bind(*arguments, **keywords)
    bound.apply_defaults()
    return {
        name: x
        for name, x in bound.arguments.items()
        if signature.parameters[name].kind != inspect.Parameter.VAR_KEYWORD
    }


@functools.cache
def _agrees(form: Form, original: Callable[..., Any]) -> bool:
    def results(function: Callable[..., Any]) -> list[Any]:
        draw = functools.partial(
            torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
        )
        given = _named(original, (), form.trial(draw))
        return [x for x in private.tree_leaves((function(**given), given)) if isinstance(x, Tensor)]

    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            pairs = zip(results(form.run), results(inspect.unwrap(original)), strict=True)
            return all(x.shape == y.shape and torch.allclose(x, y, 1e-4, 1e-4) for x, y in pairs)
    except (TypeError, ValueError, RuntimeError):  # it has other arguments, or they mean something else
        return False


def _refusal(name: str, original: Any, given: dict[str, Any], keywords: dict[str, Any]) -> str | None:
    tensors = [x for x in given.values() if isinstance(x, Tensor)]
    if not all(x.is_cpu for x in tensors):
        return _NOT_ON_CPU
    if any(keywords.get(key) is not None for key in _PACKING) or not takes_activation(given.get("activation")):
        return "it was given packed sequences, or another activation"
    if arrays.is_autocasting(tensors[0]) and name.startswith("causal_conv1d"):
        return "its convolution ran under autocast"
    if reason := stand_in.tensor_refusal(*tensors):
        return reason
    return None if _agrees(FORMS[name], original) else f"its {name} computes something else than heedful's"


def _recorded(name: str, original: Any, given: dict[str, Any], keywords: dict[str, Any]) -> Any:
    from heedful._models.transformers.states import RECORDED

    if any(keywords.get(key) is not None for key in _PACKING):
        raise Unrecordable("was given packed sequences")
    with THREAD.recorder.paused():
        if name not in RECORDED or THREAD.recorder.autocast or not takes_activation(given.get("activation")):
            raise Unrecordable(f"calls `{name}`, which a fused layer does not take so")
        if not _agrees(FORMS[name], original):
            raise Unrecordable(f"calls a `{name}` that computes something else than heedful's")
        return RECORDED[name](**given)


def _stand_in_for(name: str, original: Any) -> Callable[..., Any]:
    def function(*arguments: Any, **keywords: Any) -> Any:
        given = _named(original, arguments, keywords)
        if is_recording():
            return _recorded(name, original, given, keywords)
        if reason := _refusal(name, original, given, keywords):
            stand_in.note_call(_layer.get(), reason)
            return original(*arguments, **keywords)
        return FORMS[name].run(**given)

    return function


@functools.lru_cache(256)
def _seen_as(name: str, value: Any) -> Any:
    """What takes this function's place, or None."""
    if name in FORMS and value.__module__.startswith("transformers."):
        return _stand_in_for(name, value)
    return _rebound(value) if _reaches_a_form(value, depth=0) else None


class _Globals(dict[str, Any]):
    """It keeps none of the module's names, so whatever is later put there is seen."""

    def __init__(self, own: dict[str, Any]) -> None:
        super().__init__({name: own[name] for name in ("__name__", "__builtins__", "__package__")})
        self.original = own

    def __missing__(self, name: str) -> Any:
        function = function_behind(self.original[name])
        return (isinstance(function, types.FunctionType) and _seen_as(name, function)) or self.original[name]


@functools.lru_cache(256)
def _rebound(function: Any) -> Any:
    """A copy that sees heedful's forms, inside copies of its decorators."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__
    if inner is not None and cells:
        cells = tuple(types.CellType(_rebound(inner)) if cell.cell_contents is inner else cell for cell in cells)
    names = _Globals(function.__globals__) if inner is None else function.__globals__
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def recurrent_layer(base: Any) -> dict[str, Any]:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if is_recording():
            return followed(_rebound(base.forward), self, *arguments, **keywords)
        reason = "it was being compiled" if arrays.is_compiling() else stand_in.observer_refusal()
        if not all(x.is_cpu for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)):
            reason = _NOT_ON_CPU
        stand_in.note_call(self, reason)
        if reason or not isinstance(base.forward, types.FunctionType):
            return base.forward(self, *arguments, **keywords)
        token = _layer.set(self)
        try:
            return _rebound(base.forward)(self, *arguments, **keywords)
        finally:
            _layer.reset(token)

    return {"forward": forward}
