"""Measuring time and memory on a noisy machine."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heedful._bench.case import Run

_PAUSE_SECONDS = 0.02  # lets the last contender's threads stop spinning
_SAMPLE_SECONDS = 0.05


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _sample(run: Callable[[], Any]) -> float:
    """One long call; or for short ones, the median of a burst, after one that wakes the threads."""
    time.sleep(_PAUSE_SECONDS)
    first = _seconds(run)
    if first > 2 * _SAMPLE_SECONDS:
        return first
    burst = [_seconds(run)]
    while sum(burst) < _SAMPLE_SECONDS:
        burst.append(_seconds(run))
    return statistics.median(burst)


def interleaved(runs: dict[str, Callable[[], Any]], rounds: int, advance: Callable[[], None]) -> dict[str, list[float]]:
    """Each run's seconds in each round. Neighbours in time share the machine's mood, so their ratios are steady."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            seconds[name].append(_sample(run))
        advance()
    return seconds


def _resident_bytes(field: str) -> int:
    found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


def extra_memory(run: Run) -> int | None:
    """How far a call raises the resident memory beyond its results, in bytes; None where that cannot be seen."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _resident_bytes("VmRSS")
    except OSError:
        return None
    results = run()
    return max(_resident_bytes("VmHWM") - before - sum(result.nbytes for result in results), 0)
