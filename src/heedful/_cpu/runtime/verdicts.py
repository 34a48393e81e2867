"""Which of two ways is faster on this machine. The two round differently, so every process must get the same answer."""

import math
import time
from collections.abc import Callable
from typing import Any

from heedful._cpu.runtime import cache

_ROUNDS = 7
_CLEAR_LEAD = 1.15  # a lead that so short a timing can be sure of
_OURS, _THEIRS = b"ours", b"theirs"
Runs = tuple[Callable[[], Any], Callable[[], Any]]  # ours, and the framework's


def _least_seconds(runs: Runs) -> list[float]:
    least = [math.inf] * len(runs)
    for index, run in [*enumerate(runs)] * _ROUNDS:
        start = time.perf_counter()
        run()
        least[index] = min(least[index], time.perf_counter() - start)
    return least


def size_class(tokens: int) -> int:
    """The power of two whose timing stands for so many. A matrix unit may overtake us at any of them."""
    return 1 << tokens.bit_length() - 1


def ours_is_faster(question: str, runs: Runs, share: float = _CLEAR_LEAD) -> bool:
    """Whether ours takes at most this share of their time.

    It is timed once, and kept in the kernel cache under the `question`. Where it cannot be kept, the answer is yes.
    """
    name = f"verdict-{question}"
    if cache.read(name) is None:
        ours, theirs = _least_seconds(runs)
        if cache.read(name) is None:  # a process that was timing at the same moment may already rely on its own
            cache.write(name, _THEIRS if ours > share * theirs else _OURS)
    return cache.read(name) != _THEIRS
