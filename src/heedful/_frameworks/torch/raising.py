"""Raising an error that depends on values, in a program that is traced for the CPU and has none yet."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._core.functions import faults

_LIBRARY = torch.library.Library("heedful", "FRAGMENT")
_LIBRARY.define("raise_where(Tensor flags, str error, str message) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.define("call_back(Tensor ticket) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
CALLBACKS: dict[int, Callable[[], None]] = {}


def _false(flags: Tensor, error: str, message: str) -> Tensor:
    return flags.new_zeros(())


def _run(flags: Tensor, error: str, message: str) -> Tensor:
    faults.raise_where(flags.numpy(), error, message)
    return _false(flags, error, message)


def raise_where(flags: Tensor, error: str, message: str) -> Tensor:
    """Gives False. The program must use that, or a compiler would leave the check out."""
    return torch.ops.heedful.raise_where.default(flags, error, message)


def _mapped(info: Any, axes: Any, flags: Tensor, error: str, message: str) -> tuple[Tensor, None]:
    return raise_where(flags.movedim(axes[0], 0), error, message), None


def _call_back(ticket: Tensor) -> Tensor:
    if (callback := CALLBACKS.get(int(ticket))) is not None:
        callback()
    return ticket.new_zeros((), dtype=torch.bool)


def call_back(ticket: Tensor) -> Tensor:
    """Runs the callback that has this number, if there is one, whenever the program runs. It too gives False."""
    return torch.ops.heedful.call_back.default(ticket)


_LIBRARY.impl("call_back", _call_back, "CPU")
torch.library.register_fake("heedful::call_back", lambda ticket: ticket.new_zeros((), dtype=torch.bool), lib=_LIBRARY)
_LIBRARY.impl("raise_where", _run, "CPU")
torch.library.register_fake("heedful::raise_where", _false, lib=_LIBRARY)
torch.library.register_vmap("heedful::raise_where", _mapped, lib=_LIBRARY)
