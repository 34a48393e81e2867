"""What a benchmark case is, and the parts that cases share. An operation adds its own cases to `catalog.py`."""

import contextlib
import importlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Run = Callable[[], Sequence[Any]]  # one call, returning its results as tensors


class Unavailable(Exception):
    """A peer cannot run this case here. The message says why."""


@dataclass(frozen=True)
class Contender:
    run: Run
    checked_run: Run | None = None  # for the agreement check, if `run` is random or has a layout of its own
    own_allocator: bool = False  # it keeps its memory between calls, so no peak can be seen
    same_function: bool = True  # if not, it is another way to do the job: its results and FLOPs are its own


@dataclass(frozen=True)
class Workload:
    contenders: Mapping[str, Callable[[], Contender]]  # ours, then the baseline, then other peers
    flops: int  # the useful ones only
    tolerance: float  # for agreement, as a share of the largest value
    streamed: Sequence[Any] = ()  # if memory is the limit, the tensors that must be read once
    product: str = "float32"  # whose peak is the limit otherwise
    exact: Tensor | None = None  # float32's embeddings or logits. The results are then judged by their cosines to these


class Case(Protocol):
    @property
    def description(self) -> str: ...

    def prepare(self, quick: bool) -> Workload:
        """Make the inputs. With `quick`, leave out peers that take long to set up."""


def imported(name: str, extra: str = "heedful[bench]") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{name} is not installed; {extra} has it") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def normal_tensors(dtype: str, trained: bool) -> Callable[..., Tensor]:
    """A seeded source of random tensors, to be called with a shape."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=getattr(torch, dtype)).requires_grad_(trained)


def with_gradients(out: Tensor, inputs: Sequence[Tensor], d_out: Tensor | None) -> Sequence[Tensor]:
    return (out.detach(), *torch.autograd.grad(out, inputs, d_out)) if out.requires_grad else (out,)
