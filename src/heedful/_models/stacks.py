"""Running a list of layers in one launch, when nothing can see what passes between them.

A list cannot know what its caller does with each output, so it reads the caller's source. If the loop only hands each
output to the next layer, the list yields deferring stand-ins. They note their calls, and all return one tensor, which
the launch fills when the loop ends.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.transformers import collected_outputs, is_collecting_hook
from heedful._models.fused import FusedCall, run_fused
from heedful._models.loops import starts_a_chain
from heedful._models.steps import STEP_OF, Step, fused_call, with_caches
from heedful._models.vetting import Vetted, vetted
from heedful._ops import stand_in


def _is_watched(layer: nn.Module) -> bool:
    if private.pre_hooks_of(layer) or "forward" in vars(layer) or private.is_compiled_in_place(layer):
        return True
    hooks = private.hooks_of(layer)
    return bool(hooks) and (not all(map(is_collecting_hook, hooks)) or bool(collected_outputs()))


class _Pending:
    """The calls that have been noted since the last launch."""

    def __init__(self) -> None:
        self._calls: list[FusedCall] = []
        self._x: Any = None
        self._out: Any = None
        self._handed_on: Any = None  # that, as the layers return it
        self._cache_index = -1
        self._known: dict[tuple[Any, ...], tuple[Step, FusedCall, Any]] = {}  # with the arguments, to keep their ids

    def launch(self) -> None:
        calls, self._calls, self._known, self._cache_index = self._calls, [], {}, -1
        if calls:
            run_fused(calls, self._x, self._out)

    def _understood(
        self, layer: nn.Module, state: Vetted, x: Any, args: Any, kwargs: Any
    ) -> tuple[Step, FusedCall] | None:
        """What was found for a layer like this one, with the same arguments, holds again."""
        key = state.kind, id(state.config), *map(id, args), *kwargs, *map(id, kwargs.values())
        if known := self._known.get(key):
            step, (like, product, context, is_few, *_), _ = known
            bound = state.fused.get(product == "int8")
            if bound and bound.kind is like.kind and bound.is_current():
                stand_in.note_call(state.attention, None)
                return step, FusedCall(bound, product, context, is_few)
        found = getattr(type(layer), STEP_OF)(layer, x, *args, **kwargs)
        if isinstance(found, str) or isinstance(call := fused_call(found), str):
            return None
        if not all(map(call.joins, self._calls)):
            return None
        self._known[key] = found, call, (args, kwargs)
        return found, call

    def deferred(self, layer: nn.Module, x: Any, args: Any, kwargs: Any) -> Any:
        """What the layer is to return, or None if it must run now."""
        if not hasattr(type(layer), STEP_OF) or layer.training or _is_watched(layer):
            return None
        if self._calls and x is not self._handed_on:
            return None
        state = vetted(layer)
        if not (understood := self._understood(layer, state, x, args, kwargs)):
            return None
        step, call = understood
        if call.context.past:
            if state.attention.layer_idx <= self._cache_index:  # two may share a layer of the cache
                return None
            self._cache_index = state.attention.layer_idx
        if isinstance(whole := with_caches(call, state.description), str):
            return None
        if not self._calls:
            self._x, self._out = step.x, step.new_output()
            self._handed_on = step._replace(extras=None).returned(self._out)
        self._calls.append(whole)
        stand_in.note_call(layer, None)
        return self._handed_on if step.extras is None else (self._handed_on, *step.extras)


class _Deferring:
    __slots__ = "_layer", "_pending"

    def __init__(self, layer: nn.Module, pending: _Pending) -> None:
        self._layer, self._pending = layer, pending

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        returned = self._pending.deferred(self._layer, x, args, kwargs)
        if returned is None:
            self._pending.launch()
            return self._layer(x, *args, **kwargs)
        return returned


def _deferring(layers: Iterator[nn.Module]) -> Iterator[_Deferring]:
    pending = _Pending()
    for layer in layers:
        yield _Deferring(layer, pending)
    pending.launch()


def _may_defer() -> bool:
    return not (torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled()) and arrays.is_plain_eager()


def one_launch(base: Any) -> dict[str, Any]:
    """The patch of an nn.ModuleList or an nn.Sequential."""

    def members(layers: Any) -> Iterator[Any]:
        defers = _may_defer() and starts_a_chain(sys._getframe(1))
        return _deferring(base.__iter__(layers)) if defers else base.__iter__(layers)

    def part(layers: Any, index: Any) -> Any:
        """A decoder's loop takes a slice of all its layers, and making a new list is slow."""
        is_whole = type(index) is slice and _may_defer() and index.indices(len(layers)) == (0, len(layers), 1)
        return layers if is_whole and starts_a_chain(sys._getframe(1)) else base.__getitem__(layers, index)

    return {"__iter__": members, "__getitem__": part}
