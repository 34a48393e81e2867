"""What a benchmark case is. An operation adds its own cases to `catalog.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Run = Callable[[], Sequence[Any]]  # one call, returning its results as tensors


class Unavailable(Exception):
    """A peer cannot run this case here. The message says why."""


@dataclass(frozen=True)
class Contender:
    run: Run
    checked_run: Run | None = None  # for the agreement check, if `run` is random or has a layout of its own
    own_allocator: bool = False  # it keeps its memory between calls, so no peak can be seen


@dataclass(frozen=True)
class Workload:
    contenders: dict[str, Callable[[], Contender]]  # ours, then the baseline, then other peers
    flops: int  # the useful ones only
    tolerance: float  # for agreement, as a share of the largest value
    streamed: Sequence[Any] = ()  # if memory is the limit, the tensors that must be read once


class Case(Protocol):
    @property
    def description(self) -> str: ...

    def prepare(self, quick: bool) -> Workload:
        """Make the inputs. With `quick`, leave out peers that take long to set up."""
