"""How many threads kernels use, and running one C function on all of them."""

import os
from collections.abc import Callable
from typing import Any

from heedful._cpu.runtime.pool import MOST_THREADS, run_on_pool
from heedful._cpu.runtime.quota import usable_cpus

_chosen: int | None = None
_forked = False


def choose_thread_count(count: int | None) -> None:
    global _chosen
    if count is not None and not 1 <= count <= MOST_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MOST_THREADS}, got {count}; None restores the default")
    _chosen = count


def thread_count(default: Callable[[], int]) -> int:
    return _chosen or default()


def process_threads() -> int:
    """`OMP_NUM_THREADS`, or else the CPUs that this process may use."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), MOST_THREADS)
    return min(usable_cpus(), MOST_THREADS)


def _after_fork() -> None:
    global _forked
    _forked = True  # OpenMP would wait for ever on the parent's threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_on_threads(function: Any, argument: int, threads: int, openmp_parallel: Any) -> None:
    """Call the C function on `threads` threads, this one included, and wait for them all.

    The framework's OpenMP pool is used where there is one: its threads spin after each operation, and a second
    pool would fight them for the cores.
    """
    if threads == 1:
        function(argument)
    elif openmp_parallel is not None and not _forked:
        openmp_parallel(function, argument, threads, 0)
    else:
        run_on_pool(function, argument, threads)
