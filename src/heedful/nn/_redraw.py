"""Redrawing a layer's random features on a schedule."""

import weakref
import zlib

import torch
from torch import Tensor, nn

from heedful._core.checks import check_sizes
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.draws import random_integer
from heedful._frameworks.torch.operators import LIBRARY
from heedful._ops.linear import random_projection

_CALLS_REMEMBERED = 256
_histories: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Tensor]] = weakref.WeakKeyDictionary()


def draw(features: int, dim: int, seed: int | None = None) -> Tensor:
    """A projection on the CPU. Without a seed, one comes from PyTorch's generator."""
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return torch.from_numpy(random_projection(features, dim, seed=seed))


def successor(projection: Tensor) -> Tensor:
    """Seeded by the projection itself, so that resumed runs and data-parallel ranks all draw the same."""
    seed = zlib.crc32(projection.detach().float().cpu().numpy().tobytes())
    return draw(len(projection), projection.shape[1], seed).to(projection)


def _scheduled(projection: Tensor, calls: Tensor, ticket: Tensor, interval: int, counts: bool) -> Tensor:
    """Count a call, redraw if that is due, and return a copy of the call's projection.

    Activation checkpointing repeats a call during the backward pass, perhaps after a redraw. It also repeats the
    call's random numbers, so each call draws a ticket, by which its repeat finds the projection that it had.
    """
    history = _histories.setdefault(calls.untyped_storage(), {})
    if private.is_in_backward_pass():
        return history.get(int(ticket), projection).clone()
    if counts:
        if calls >= interval:
            projection.data.copy_(successor(projection))
            calls.data.zero_()
        calls.data.add_(1)
    latest = next(reversed(history.values()), projection)
    history[int(ticket)] = (
        latest
        if history and latest.dtype == projection.dtype and torch.equal(latest, projection)
        else projection.clone()
    )
    if len(history) > _CALLS_REMEMBERED:
        del history[next(iter(history))]
    return projection.clone()


# Its writes are not declared: a compiler that knew of them would repeat them with a checkpointed call.
LIBRARY.define(
    "scheduled_projection(Tensor projection, Tensor calls, Tensor ticket, int interval, bool counts) -> Tensor",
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
        if not self.training or self.interval is None or arrays.under_transform():
            return projection.clone() if torch.is_grad_enabled() else projection
        ticket = random_integer(torch.empty((), device="cpu"), 2**31)
        return torch.ops.heedful.scheduled_projection(projection, self.calls, ticket, self.interval, counts)

    def extra_repr(self) -> str:
        return f"interval={self.interval}"
