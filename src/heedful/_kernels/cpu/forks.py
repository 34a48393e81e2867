"""Work that `os.fork` waits for. A forked child has only the forking thread, so it could never finish another's."""

import logging  # noqa: F401  # its own hook must be older, and so run after ours: Numba takes logging's lock
import os
import threading

_lock = threading.RLock()


def postponed() -> threading.RLock:
    """While one thread is in `with forks.postponed():`, no other enters it or forks."""
    return _lock


def _renew() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew)
