"""Putting off a stack's launch while a loop hands each layer's output to the next.

A launch is *pending* only while a list of layers is being iterated. It happens at the loop's end, however that comes,
and before anything else could notice: any PyTorch operator in this thread, and any use of an output in any thread.
Only a step of `generate` waits longer, for the modules in `tails.py`.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._frameworks.torch import private
from heedful._models.patches import is_unobserved, may_run_fused
from heedful._models.recording.lengths import is_recording
from heedful._models.recording.sides import leaves
from heedful._models.running.calls import Call
from heedful._models.running.slots import AWAITED, Slot
from heedful._models.running.stack import Stack
from heedful._models.transformers.steps import is_under_generate

_FACTS = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_nested")]
_FACTS += Tensor.size, Tensor.dim
_OWNER = "_heedful_launch"


def _keeps_all(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether the result is just its first argument, as between a step's final norm and its head."""
    if function is functional.dropout:
        return not kwargs["training"]
    if function not in (Tensor.__getitem__, Tensor.view) or kwargs or len(args) != 2 or not isinstance(args[1], tuple):
        return False
    with private.without_subclasses():
        shape = args[0].shape
    if function is Tensor.view:
        return args[1] in (shape, (-1, *shape[1:]))
    is_whole = [type(x) is slice and x.indices(size) == (0, size, 1) for x, size in zip(args[1], shape, strict=False)]
    return len(args[1]) <= len(shape) and all(is_whole)


class Uncomputed(Tensor):
    """An output has this class until its launch."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _FACTS:
            if (pending := LOOP.pending) and pending.has_left_loop and _keeps_all(function, args, kwargs):
                return args[0]
            for x in leaves((args, kwargs)):
                if type(x) is Uncomputed:
                    compute(x)
        with private.without_subclasses():
            return private.as_called(function)(*args, **kwargs or {})


def compute(x: Tensor) -> None:
    if pending := vars(x).get(_OWNER):
        pending.launch()
    if type(x) is Uncomputed:
        raise RuntimeError("this tensor was never computed, because its model's call was interrupted")


class Pending(private.DispatchMode):
    def __init__(self, stack: Stack) -> None:
        self.stack: Any = stack
        self.calls: dict[tuple[Any, ...], tuple[Call, Any]] = {}  # by their arguments' ids, which the second keeps
        self.is_allocating = False  # heedful is, for the next layer. That needs nothing to be computed
        self.has_left_loop = False
        self._lock = threading.RLock()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_allocating:
            self.launch()
        return function(*args, **kwargs or {})

    def expect(self, slots: list[Slot], out: Tensor) -> Tensor:
        """Whoever reads one of these must first launch."""
        for slot in slots:
            AWAITED[slot.owner] = self.launch
        if type(out) is Tensor:
            vars(out)[_OWNER], out.__class__ = self, Uncomputed
        return out

    def step_aside(self) -> None:
        """Stop watching this thread's operators."""
        self.is_allocating = False
        private.leave_dispatch_mode(self)

    def launch(self) -> None:
        self.step_aside()
        with self._lock:
            stack, self.stack, self.calls = self.stack, None, {}
            if stack is not None:
                stack.launch()
                for out in stack.outputs:
                    out.__class__ = Tensor
                    vars(out).pop(_OWNER, None)


class _Loop(threading.local):
    member: nn.Module | None = None  # that a list has just given out
    pending: Pending | None = None


LOOP = _Loop()


def launch_pending() -> None:
    if (pending := LOOP.pending) is not None:
        LOOP.pending = None
        pending.launch()


def _members(members: Iterator[nn.Module]) -> Iterator[nn.Module]:
    waits = False
    if LOOP.pending is not None and LOOP.pending.has_left_loop:
        launch_pending()
    try:
        for member in members:
            if may_run_fused(member) and is_unobserved(member):
                LOOP.member = member
            else:
                launch_pending()
            yield member
        if (pending := LOOP.pending) and pending.stack and pending.stack.is_step:
            pending.step_aside()
            waits = pending.has_left_loop = is_under_generate(sys._getframe(1))
    finally:
        LOOP.member = None
        if not waits:
            launch_pending()


def _may_wait() -> bool:
    is_eager = not (torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or is_recording())
    return is_eager and private.CAN_RECORD


def one_launch(base: Any) -> dict[str, Callable[..., Any]]:
    """The patch of an nn.ModuleList or an nn.Sequential."""

    def members(layers: Any) -> Iterator[Any]:
        return _members(base.__iter__(layers)) if _may_wait() else base.__iter__(layers)

    def part(layers: Any, index: Any) -> Any:
        """A decoder's loop takes a slice of all its layers, and adding them one by one to a new list is slow."""
        is_whole = type(index) is slice and _may_wait() and index.indices(len(layers)) == (0, len(layers), 1)
        return private.container_like(layers) if is_whole else base.__getitem__(layers, index)

    return {"__iter__": members, "__getitem__": part}
