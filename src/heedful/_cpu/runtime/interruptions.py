"""Putting off forks and signals such as Ctrl-C, for work that cannot be taken up again halfway.

A forked child has only the forking thread: it would wait for ever on the locks that the others held.
"""

import contextlib
import logging  # noqa: F401  # its fork hook must be older, and so run after ours: imports take logging's lock
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
    )


def forks_postponed() -> threading.RLock:
    """While one thread is in this context, no other enters it or forks."""
    return _lock


@contextlib.contextmanager
def _signals_postponed() -> Iterator[None]:
    """Any handler may raise, as a timeout's does. Each runs once at the end, if its signal came meanwhile."""
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals()}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: dict[int, Any] = {}
    is_postponing = False

    def stand_in(number: int, frame: Any) -> None:
        """Until all are replaced, and while they are put back, an exception may leave it in place: so it passes on."""
        if is_postponing:
            arrived.setdefault(number, frame)
        else:
            handlers[number](number, frame)

    try:
        with contextlib.suppress(ValueError):  # not the main thread, which alone is interrupted
            for number in handlers:
                signal.signal(number, stand_in)
        is_postponing = True
        yield
    finally:
        is_postponing = False
        with contextlib.ExitStack() as afterwards:  # it runs them all, last first, though one of them raises
            for number, frame in reversed(arrived.items()):
                afterwards.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if signal.getsignal(number) is stand_in:
                    afterwards.callback(signal.signal, number, handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Forks and signals wait for its end. An import that registers things needs this, since it cannot run twice."""
    with forks_postponed(), _signals_postponed():
        yield
