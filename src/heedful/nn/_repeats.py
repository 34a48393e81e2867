"""Which projection a call had, for when activation checkpointing repeats it during the backward pass.

By then the projection may have been redrawn, loaded or edited. So a call that can be repeated leaves a copy with its
*region*: the object that lives as long as its checkpoint's part of the graph. That is the context of a reentrant
checkpoint's Function, or the hook that unpacks any other checkpoint's tensors.
"""

import dataclasses
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from heedful._frameworks.torch import arrays, private

_MOST_IN_A_REGION = 64  # a hook that offloads tensors may serve a whole training
_MOST_TICKETS = 1 << 16


@dataclasses.dataclass(eq=False)
class _Copy:
    """Of a projection, with the tickets of the calls that had it."""

    values: Tensor
    stamp: Any
    tickets: set[int | None] = dataclasses.field(default_factory=set)

    def equals(self, projection: Tensor) -> bool:
        return self.values.dtype == projection.dtype and torch.equal(self.values, projection)


def stamp_of(tensor: Tensor) -> Any:
    """It changes with the values, without a read of them. As in autograd, an edit through `.data` goes unseen."""
    return weakref.ref(tensor.untyped_storage()), None if tensor.is_inference() else private.version_of(tensor)


def _outermost_context() -> FunctionCtx | None:
    """Of the autograd Functions whose forward or backward pass is running."""
    found, frame = None, sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            found = first if isinstance(first, FunctionCtx) else found
    return found


def may_be_repeated() -> bool:
    """The running call; or it is a repeat."""
    return bool(private.saved_tensor_hooks()) or private.is_inside_function() or private.is_in_backward_pass()


class Calls:
    """Those of one layer that may yet be repeated."""

    def __init__(self) -> None:
        self._regions: weakref.WeakKeyDictionary[Any, list[_Copy]] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakSet[_Copy] = weakref.WeakSet()

    def forget_stamps(self) -> None:
        """After an edit that they miss."""
        for copy in self._copies:
            copy.stamp = None

    def _copy_of(self, projection: Tensor) -> _Copy:
        stamp = stamp_of(projection)
        for copy in self._copies:
            if copy.stamp == stamp and (not projection.is_cpu or copy.equals(projection)):
                return copy
            copy.stamp = None
        self._copies.add(copy := _Copy(projection.detach().clone(), stamp))
        return copy

    def record(self, projection: Tensor, ticket: int | None) -> None:
        """A ticket is a random number that the call drew. A repeat that restores the generator draws it again."""
        regions: list[Any] = [hooks[1]] if (hooks := private.saved_tensor_hooks()) else []
        if private.is_inside_function():
            regions.append(_outermost_context() or Calls)  # if it has none, a region that never ends
        if not regions:
            return
        copy = self._copy_of(projection)
        if len(copy.tickets) < _MOST_TICKETS:
            copy.tickets.add(ticket)
        for region in regions:
            copies = self._regions.setdefault(region, [])
            if copy not in copies:
                copies[:] = *copies[1 - _MOST_IN_A_REGION :], copy

    def projection_for_repeat(self, current: Tensor, ticket: int | None) -> Tensor:
        context = None if private.saved_tensor_hooks() else _outermost_context()
        copies = list(self._regions[context] if context is not None and context in self._regions else self._copies)
        if not copies:
            return current
        first, *others = [copy for copy in copies if ticket is not None and ticket in copy.tickets] or copies
        if not all(first.equals(copy.values) for copy in others):
            raise RuntimeError(
                "activation checkpointing is repeating a call of a Performer layer whose projection has changed "
                "between calls that await their backward pass, and heedful cannot tell which one this call had; change "
                "the projection only after the backward pass, or for the layer's own redraws, keep the checkpoint's "
                "preserve_rng_state=True"
            )
        return first.values


_calls_by_module: weakref.WeakKeyDictionary[nn.Module, Calls] = weakref.WeakKeyDictionary()


def kept_for_repeats(module: nn.Module, projection: Tensor) -> Tensor:
    """The projection for this call of a module that has no `RedrawSchedule`."""
    if (
        arrays.is_compiling()
        or arrays.under_transform()
        or not (arrays.holds_its_values(projection) and may_be_repeated())
    ):
        return projection
    calls = _calls_by_module.setdefault(module, Calls())
    if private.is_in_backward_pass():
        return calls.projection_for_repeat(projection, None)
    calls.record(projection, None)
    return projection
