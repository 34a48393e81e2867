"""Redrawing a layer's random features on a schedule."""

import zlib

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.operators import LIBRARY
from heedful._ops.linear import random_projection
from heedful._spec.checks import check_sizes

_CALLS_REMEMBERED = 256


def draw(features: int, dim: int, seed: int | None = None) -> Tensor:
    """A projection on the CPU. Without a seed, one comes from PyTorch's generator."""
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return torch.from_numpy(random_projection(features, dim, seed=seed))


def successor(projection: Tensor) -> Tensor:
    """Seeded by the projection itself, so that resumed runs and data-parallel ranks all draw the same."""
    seed = zlib.crc32(projection.detach().float().cpu().numpy().tobytes())
    return draw(len(projection), projection.shape[1], seed).to(projection)


LIBRARY.define("redrawn_if(Tensor projection, Tensor due) -> Tensor")
LIBRARY.impl(
    "redrawn_if", lambda old, due: successor(old) if due else old.contiguous().clone(), "CompositeExplicitAutograd"
)
torch.library.register_fake("heedful::redrawn_if", lambda old, due: old.new_empty(old.shape), lib=LIBRARY)


class RedrawSchedule(nn.Module):
    """Counts a layer's training calls, and replaces its projection after every `interval` of them.

    Activation checkpointing repeats a call during the backward pass, perhaps after a redraw. It also repeats the
    call's random numbers, so each call draws a ticket, by which its repeat finds the projection that it had.
    """

    calls: Tensor

    def __init__(self, interval: int | None, persistent: bool, device: torch.device | str | None = None) -> None:
        super().__init__()
        check_sizes(redraw_interval=interval)
        self.interval = interval
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64, device=device), persistent)
        self._by_ticket: dict[int, Tensor] = {}

    def reset_parameters(self) -> None:
        self.calls.zero_()

    def forward(self, owner: nn.Module, name: str) -> Tensor:
        """The projection for this call. It is the buffer `name` of `owner`."""
        projection: Tensor = getattr(owner, name)
        if not self.training or self.interval is None or projection.is_meta or arrays.under_transform():
            return projection
        due = self.calls >= self.interval
        if arrays.is_compiling():  # a compiled graph saves the result, and does not run this code again
            current = torch.ops.heedful.redrawn_if(projection, due)
            projection.copy_(current)
        else:
            ticket = int(torch.randint(2**62, (), device="cpu"))
            if torch._C._current_graph_task_id() != -1:
                return self._by_ticket.get(ticket, projection)
            if due:  # not in place: a backward pass may still need the old one
                with torch.inference_mode(False):
                    setattr(owner, name, successor(projection))
            current = self._by_ticket[ticket] = getattr(owner, name)
            if len(self._by_ticket) > _CALLS_REMEMBERED:
                del self._by_ticket[next(iter(self._by_ticket))]
        self.calls.copy_(torch.where(due, 1, self.calls + 1))
        return current

    def extra_repr(self) -> str:
        return f"interval={self.interval}"
