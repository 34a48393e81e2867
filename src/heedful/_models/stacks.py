"""Running a list of layers in one launch, when nothing can see what passes between them.

A list cannot know what its caller does with each output, so it reads the caller's source. If the loop only hands each
output to the next layer, the list yields deferring stand-ins: they note their calls, and the last runs them all.
"""

import ast
import functools
import inspect
import operator
import sys
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import nn

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.transformers import collected_outputs, is_collecting_hook
from heedful._models.encoder import STEP_OF, fused_call
from heedful._models.fused import FusedCall, run_fused
from heedful._models.vetting import vetted
from heedful._ops import stand_in

# What the other arguments may be made of: nothing that is called.
_INERT = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Slice,
    ast.Constant,
    ast.IfExp,
    ast.Compare,
    ast.keyword,
    ast.expr_context,
    ast.cmpop,
)


def _only_chains(loop: ast.For) -> bool:
    """It is `for layer in layers: x = layer(x, ...)`, perhaps with `enumerate`, and has no other use for x."""
    match loop:
        case ast.For(iter=ast.Call(func=ast.Name("enumerate"), args=[layers]), target=ast.Tuple([_, ast.Name(layer)])):
            pass
        case ast.For(iter=layers, target=ast.Name(layer)):
            pass
        case _:
            return False
    match loop.body:
        case [ast.Assign([ast.Name(x)], ast.Call(ast.Name(called), [ast.Name(given), *others], keywords))]:
            nodes = [node for each in (layers, *others, *keywords) for node in ast.walk(each)]
            is_inert = all(isinstance(node, _INERT) and getattr(node, "id", None) != x for node in nodes)
            return called == layer and given == x and is_inert
    return False


@functools.cache
def _chaining_lines(code: CodeType) -> frozenset[int]:
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return frozenset()
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For) and _only_chains(node)]
    return frozenset(max(first, 1) + loop.lineno - 1 for loop in loops)


def _is_watched(layer: nn.Module) -> bool:
    if private.pre_hooks_of(layer) or "forward" in vars(layer) or private.is_compiled_in_place(layer):
        return True
    hooks = private.hooks_of(layer)
    return bool(hooks) and (not all(map(is_collecting_hook, hooks)) or bool(collected_outputs()))


def _are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class _Pending:
    """The calls that have been noted since the last launch."""

    def __init__(self) -> None:
        self._calls: list[FusedCall] = []
        self._step: Any = None  # of the last call that was looked into
        self._arguments: Sequence[Any] = ()

    def flushed(self, x: Any) -> Any:
        """The true value of what the last stand-in returned."""
        calls, self._calls = self._calls, []
        return self._step.finish(run_fused(calls, self._step.x)) if calls else x

    def _repeated_call(self, layer: nn.Module) -> FusedCall | None:
        """For the last call's arguments. If this layer is like that one, all that was found for it holds again."""
        state, last = vetted(layer), self._calls[-1]
        bound: Any = state.fused.get(last.product == "int8")
        is_alike = bound and state.kind is self._step.state.kind and state.config is self._step.state.config
        if not (is_alike and bound.kind is last.layer.kind and bound.is_current()):
            return None
        stand_in.note_call(state.attention, None)
        return FusedCall(bound, last.product, last.context)

    def _new_call(self, layer: nn.Module, x: Any, args: Any, kwargs: Any) -> FusedCall | None:
        step = getattr(type(layer), STEP_OF)(layer, x, *args, **kwargs)
        if isinstance(step, str) or step.layer.returns_tuple or step.keep_keys or not (call := fused_call(step)):
            return None
        if self._calls and not (step.finish is self._step.finish and call.joins(self._calls[0])):
            return None
        self._step = step
        return call

    def defers(self, layer: nn.Module, x: Any, args: Any, kwargs: Any) -> bool:
        if not hasattr(type(layer), STEP_OF) or layer.training or _is_watched(layer):
            return False
        arguments = *args, *kwargs, *kwargs.values()
        is_repeat = self._calls and _are_identical(arguments, self._arguments)
        call = (is_repeat and self._repeated_call(layer)) or self._new_call(layer, x, args, kwargs)
        if call:
            stand_in.note_call(layer, None)
            self._calls.append(call)
            self._arguments = arguments
        return bool(call)


class _Deferring:
    def __init__(self, layer: nn.Module, pending: _Pending, is_last: bool) -> None:
        self._layer, self._pending, self._is_last = layer, pending, is_last

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._pending.defers(self._layer, x, args, kwargs):
            return self._layer(self._pending.flushed(x), *args, **kwargs)
        return self._pending.flushed(x) if self._is_last else x


def one_launch(base: Any) -> dict[str, Any]:
    """The patch of an nn.ModuleList or an nn.Sequential."""

    def members(layers: Any) -> Iterator[Any]:
        if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or not arrays.is_plain_eager():
            return base.__iter__(layers)
        caller = sys._getframe(1)
        if caller.f_lineno not in _chaining_lines(caller.f_code):
            return base.__iter__(layers)
        pending, count = _Pending(), len(layers)
        return iter(
            [_Deferring(layer, pending, index == count) for index, layer in enumerate(base.__iter__(layers), 1)]
        )

    return {"__iter__": members}
