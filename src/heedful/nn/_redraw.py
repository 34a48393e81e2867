"""Redrawing a layer's random features on a schedule."""

import dataclasses
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from heedful._core.checks import check_sizes
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.arrays import random_integer
from heedful._frameworks.torch.operators import LIBRARY
from heedful._ops.linear import random_projection
from heedful.nn._repeats import Calls, may_be_repeated, stamp_of


@dataclasses.dataclass
class _Memory:
    """What the host keeps of a layer."""

    calls: Calls = dataclasses.field(default_factory=Calls)
    count: int = 0  # the value of the layer's counter, as long as that has this stamp
    stamp: Any = None


_memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory] = weakref.WeakKeyDictionary()  # by that counter


def draw(features: int, dim: int, seed: int | None = None) -> Tensor:
    """A projection on the CPU. Without a seed, one comes from PyTorch's generator."""
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return torch.from_numpy(random_projection(features, dim, seed=seed))


def successor(projection: Tensor) -> Tensor:
    """Seeded by the projection itself, so that resumed runs and data-parallel ranks all draw the same."""
    seed = zlib.crc32(projection.detach().float().cpu().numpy().tobytes())
    return draw(len(projection), projection.shape[1], seed).to(projection)


def _count(memory: _Memory, projection: Tensor, calls: Tensor, interval: int) -> None:
    """Count a call, after a redraw if that is due. Reading a GPU's counter would wait for the device."""
    stamp = stamp_of(calls)
    if calls.is_cpu or stamp != memory.stamp:
        memory.count, memory.stamp = int(calls), stamp
    if memory.count >= interval:
        projection.data.copy_(successor(projection))
        memory.calls.forget_stamps()
        memory.count = 0
        calls.data.zero_()
    memory.count += 1
    calls.data.add_(1)


def _scheduled(projection: Tensor, calls: Tensor, ticket: Tensor | None, interval: int, counts: bool) -> Tensor:
    """A copy of this call's projection. A call that a checkpoint repeats gets the one that it had the first time."""
    memory = _memories.get(calls.untyped_storage()) or _memories.setdefault(calls.untyped_storage(), _Memory())
    number = None if ticket is None else int(ticket)
    if private.is_in_backward_pass():
        return memory.calls.projection_for_repeat(projection, number).clone()
    if counts:
        _count(memory, projection, calls, interval)
    memory.calls.record(projection, number)
    return projection.clone()


# Its writes are not declared: a compiler that knew of them would repeat them with a checkpointed call.
LIBRARY.define(
    "scheduled_projection(Tensor projection, Tensor calls, Tensor? ticket, int interval, bool counts) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
LIBRARY.impl("scheduled_projection", _scheduled, "CompositeExplicitAutograd")
torch.library.register_fake("heedful::scheduled_projection", lambda old, *_: torch.empty_like(old), lib=LIBRARY)


class RedrawSchedule(nn.Module):
    """Counts a layer's training calls, and redraws its projection in place after every `interval` of them."""

    calls: Tensor

    def __init__(self, interval: int | None, persistent: bool, device: torch.device | str | None = None) -> None:
        super().__init__()
        check_sizes(redraw_interval=interval)
        self.interval = interval
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64, device=device), persistent)

    def reset_parameters(self) -> None:
        self.calls.zero_()

    def forward(self, projection: Tensor, counts: bool = True) -> Tensor:
        """The projection for this call: a copy wherever a backward pass may need it after a redraw."""
        if self.training and self.interval is not None and not arrays.under_transform():
            ticket = random_integer(torch.empty((), device="cpu"), 2**62)
            return torch.ops.heedful.scheduled_projection(projection, self.calls, ticket, self.interval, counts)
        if self._may_meet_checkpoint():
            return torch.ops.heedful.scheduled_projection(projection, self.calls, None, 0, False)
        return projection.clone() if torch.is_grad_enabled() or arrays.is_jit_tracing() else projection

    def _may_meet_checkpoint(self) -> bool:
        if arrays.is_compiling():
            is_for_training = self.training or torch.is_grad_enabled()
            return is_for_training and not (torch.compiler.is_exporting() or arrays.under_transform())
        return may_be_repeated() and not (private.is_wrapper(self.calls) or arrays.is_jit_tracing())

    def extra_repr(self) -> str:
        return f"interval={self.interval}"
