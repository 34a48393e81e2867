"""Putting off forks and signals such as Ctrl-C, for work that cannot be taken up again halfway.

A forked child has only the forking thread: it would wait for ever on the locks that the others held.
"""

# The fork hooks of `concurrent.futures` and `logging` must be older, and so run after ours: we wait for threads that
# take their locks.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_lock, _gate = threading.RLock(), threading.RLock()
_past_gate: set[threading.Event] = set()  # for each thread that is in `forks_postponed_for_all`, its leaving


def _before_fork() -> None:
    _lock.acquire()
    _gate.acquire()
    for has_left in list(_past_gate):
        has_left.wait()


def _after_fork() -> None:
    _gate.release()
    _lock.release()


def _renew_locks() -> None:
    global _lock, _gate
    _lock, _gate = threading.RLock(), threading.RLock()
    _past_gate.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_renew_locks)


def forks_postponed() -> threading.RLock:
    """While one thread is in this context, no other enters it or forks."""
    return _lock


@contextlib.contextmanager
def forks_postponed_for_all() -> Iterator[None]:
    """Any number of threads may be in this one. They must not enter the others from it."""
    has_left = threading.Event()
    with _gate:
        _past_gate.add(has_left)
    try:
        yield
    finally:
        has_left.set()
        _past_gate.discard(has_left)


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
