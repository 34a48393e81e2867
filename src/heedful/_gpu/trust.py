"""Which compiled kernels may run. A launch of any other stops its call, so that the front end can check it first."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar

trusted: set[Hashable] = set()
_on_trial: ContextVar[set[Hashable] | None] = ContextVar("on_trial", default=None)


class FirstUse(Exception):
    """Plans write only to tensors that they allocate, so the call can be started again."""


def admit(variant: Hashable) -> None:
    if variant not in trusted:
        if (launched := _on_trial.get()) is None:
            raise FirstUse
        launched.add(variant)


@contextlib.contextmanager
def trial() -> Iterator[set[Hashable]]:
    """Any variant may run in it. Those that are not yet trusted are collected."""
    launched: set[Hashable] = set()
    token = _on_trial.set(launched)
    try:
        yield launched
    finally:
        _on_trial.reset(token)
