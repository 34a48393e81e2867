"""Putting off forks and Ctrl-C, for work that cannot be taken up again halfway.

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
def uninterrupted() -> Iterator[None]:
    """Forks and Ctrl-C wait for its end. An import that registers things needs this, since it cannot run twice."""
    handler = signal.getsignal(signal.SIGINT)
    presses: list[tuple[int, Any]] = []
    with forks_postponed(), contextlib.ExitStack() as afterwards:
        if callable(handler):
            with contextlib.suppress(ValueError):  # not the main thread, which alone is interrupted
                signal.signal(signal.SIGINT, lambda number, frame: presses.append((number, frame)))
                afterwards.callback(lambda: presses and handler(*presses[0]))
                afterwards.callback(signal.signal, signal.SIGINT, handler)
        yield
