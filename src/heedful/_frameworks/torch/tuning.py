"""Choosing among a few tilings by timing them once. They round differently, so every process takes the stored one."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from heedful._core.fallback import CompileFailure
from heedful._frameworks.torch import gpu_verdicts

T = TypeVar("T")
_CLEAR_LEAD = 1.03  # over the first candidate, which CI has examined most
_chosen: dict[Hashable, int] = {}
_unanswered: set[Hashable] = set()
_is_timing = ContextVar("is_timing", default=False)


def is_enabled() -> bool:
    return os.environ.get("HEEDFUL_GPU_TUNING") != "0"


def milliseconds(run: Callable[[], None]) -> float:
    from triton.testing import do_bench

    return do_bench(run, warmup=5, rep=25, return_mode="median")


def _fastest(candidates: Sequence[T], start: Callable[[T], None]) -> int:
    times = []
    for candidate in candidates:
        try:
            start(candidate)
            times.append(milliseconds(functools.partial(start, candidate)))
        except CompileFailure:
            times.append(math.inf)
    times[0] /= _CLEAR_LEAD
    return times.index(min(times))


def choose(device: torch.device, question: Hashable, candidates: Sequence[T], start: Callable[[T], None]) -> T:
    """The stored choice, or else the first candidate. Only on a sample, in `answer_on`, is `start` run and timed."""
    key = device, question
    if key in _chosen:
        return candidates[_chosen[key]]
    if not is_enabled() or (key in _unanswered and not _is_timing.get()):
        return candidates[0]
    answer = gpu_verdicts.read(device, question)
    if answer is None and _is_timing.get():
        own = str(_fastest(candidates, start))
        answer = gpu_verdicts.read(device, question)  # a process that timed at the same moment may rely on its own
        if answer is None:
            gpu_verdicts.write(device, question, answer := own)
    if answer is None:
        _unanswered.add(key)
        return candidates[0]
    _chosen[key] = int(answer)
    return candidates[_chosen[key]]


def answer_on(run_sample: Callable[[], Any]) -> bool:
    """Time the choices that a sample meets, if a call has met one without an answer. Tells whether any got one."""
    if not _unanswered:
        return False
    token, answered = _is_timing.set(True), len(_chosen)
    try:
        run_sample()
    except (torch.AcceleratorError, CompileFailure):
        raise
    except RuntimeError as error:  # out of memory, say. The call itself may well run, with the first candidates
        warnings.warn(f"heedful could not time its tilings, and keeps the defaults: {error}", stacklevel=2)
    finally:
        _is_timing.reset(token)
        _unanswered.clear()
    return len(_chosen) > answered
