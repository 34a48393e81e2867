"""Timing on a noisy machine."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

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


def interleaved(
    runs: dict[str, Callable[[], Any]], rounds: int, advance: Callable[[], None], bursts: bool = True
) -> dict[str, list[float]]:
    """Each run's seconds in each round. Neighbours in time share the machine's mood, so their ratios are steady.

    Processes that must stay in step go without `bursts`, whose number of calls depends on the clock.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            seconds[name].append(_sample(run) if bursts else _seconds(run))
        advance()
    return seconds


def crossing(lengths: Sequence[int], gains: Sequence[float]) -> int | None:
    """The length from which the gain stays above one, to two digits; None if it is not above one at the last."""
    if gains[-1] <= 1:
        return None
    lost = [index for index, gain in enumerate(gains) if gain <= 1]
    if not lost:
        return lengths[0]
    (short, long), (before, after) = lengths[lost[-1] : lost[-1] + 2], gains[lost[-1] : lost[-1] + 2]
    length = short * (long / short) ** (-math.log(before) / math.log(after / before))  # a line on log-log axes
    return min(max(round(float(f"{length:.2g}")), short + 1), long)
