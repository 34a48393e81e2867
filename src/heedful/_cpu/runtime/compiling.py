"""Turning kernels into machine code. The caller translates them, and LLVM compiles their units on other threads.

Ctrl-C ends the caller's wait at once. Units that have been started then finish unseen, within about a second.
"""

import functools
import hashlib
import importlib
import marshal
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from heedful._cpu import target
from heedful._cpu.runtime.interruptions import forks_postponed_for_all, uninterrupted
from heedful._cpu.runtime.quota import usable_cpus
from heedful._cpu.variant import PLAIN, Variant

_SECONDS_BETWEEN_REPORTS = 0.1


class Source(NamedTuple):
    """Where a kernel's Python function is, and its variant's fields."""

    module: str
    name: str
    product: str = PLAIN.product
    text: str = ""  # of a user's function. What has this name then makes the kernel from it

    @property
    def symbol(self) -> str:
        symbol = Variant(self.product).symbol(self.name)
        return f"{symbol}_{hashlib.sha256(self.text.encode()).hexdigest()[:24]}" if self.text else symbol

    def function(self) -> Any:
        found = getattr(importlib.import_module(self.module), self.name)
        return found(self.text) if self.text else found


def units_in(entry: bytes) -> dict[str, bytes]:
    """A kernel's entry holds the object code of its own unit, and of every shared one that it needs."""
    return marshal.loads(entry)


def _finish(work: Callable[[], bytes]) -> bytes:
    with forks_postponed_for_all():
        return work()


def _started(pool: ThreadPoolExecutor, prepare: Callable[[], Callable[[], bytes]]) -> Future[bytes]:
    try:
        return pool.submit(_finish, prepare())
    except RuntimeError:  # no thread can start: Python is exiting, or the process is at its limit
        done: Future[bytes] = Future()
        done.set_result(prepare()())
        return done


def machine_code(
    sources: Sequence[Source],
    at_hand: Mapping[str, bytes] | None = None,
    report: Callable[[int, int], None] | None = None,
) -> Generator[bytes, None, None]:
    """Each kernel's entry, in order. Units that are `at_hand` are not compiled again.

    While it waits, it calls `report(finished, all)` with counts of units. Closing it drops those that have not started.
    """
    started: dict[str, Future[bytes]] = {}
    needs: list[list[str]] = []
    codes, pool = dict(at_hand or {}), ThreadPoolExecutor(usable_cpus(), "heedful-compiler")
    try:
        for source in sources:
            with uninterrupted():  # imports register types, and the library of functions is shared
                from heedful._cpu.compiler import build

                needs.append([])
                for unit in build.units_of(source.function(), source.symbol, Variant(source.product), target.TARGET):
                    needs[-1].append(unit.name)
                    if unit.name not in codes and unit.name not in started:
                        started[unit.name] = _started(pool, functools.partial(build.prepared, unit, target.TARGET))
        for names in needs:
            while wait([started[name] for name in names if name in started], _SECONDS_BETWEEN_REPORTS).not_done:
                if report:
                    report(sum(future.done() for future in started.values()), len(started))
            yield marshal.dumps({name: codes.get(name) or started[name].result() for name in names})
    finally:
        with uninterrupted():
            pool.shutdown(wait=False, cancel_futures=True)
