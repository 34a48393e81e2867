"""Starting a kernel, on a grid of any size."""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from heedful._core.fallback import CompileFailure
from heedful._gpu import trust
from heedful._gpu.variants import typical, variant_of

MOST_PROGRAMS = 1 << 22  # in one launch: ROCm counts its threads in 32 bits
OPTIONS = {"enable_fp_fusion": False}  # or a score would round otherwise than the maximum that is subtracted from it
kernel = triton.jit(do_not_specialize=["first"])  # for a function of (job, first)
_compiled: dict[Hashable, Any] = {}  # by variant


class Tiling(NamedTuple):
    own: int  # the lanes that a program keeps
    other: int  # those that it meets in each step
    warps: int
    stages: int  # of loads in flight


@triton.jit
def program_index(first: tl.tensor) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) + first


def compile_for(function: Any, job: Any, warps: int, stages: int) -> Any:
    """Indexed by a grid, the result launches any job of this one's variant."""
    if triton.knobs.runtime.interpret:
        return function
    return function.warmup(typical(job), 0, grid=(1,), num_warps=warps, num_stages=stages, **OPTIONS)


def _start(function: Any, job: Any, first: int, count: int, variant: Hashable, warps: int, stages: int) -> None:
    compiled = _compiled.get(variant) or compile_for(function, job, warps, stages)
    compiled[count, 1, 1](job, first)
    _compiled[variant] = compiled  # only now is it known to fit


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext()


def _variant(function: Any, job: Any, tiling: Tiling) -> Hashable:
    return function.__name__, job.q.pointer.device, tiling.warps, tiling.stages, variant_of(job)


def proven(function: Any, job: Any, tiling: Tiling) -> Any:
    """The compiled kernel for this job if it is trusted and has run, or else None."""
    variant = _variant(function, job, tiling)
    return _compiled.get(variant) if variant in trust.trusted else None


def launch_again(launches: Iterable[tuple[Any, int]], job: Any, device: torch.device) -> None:
    """Each is a kernel that is `proven` for the job, and its programs."""
    with _on(device):
        for compiled, programs in launches:
            compiled[programs, 1, 1](job, 0)


def launch(function: Any, job: Any, programs: int, tiling: Tiling) -> None:
    if not programs:
        return
    device, variant = job.q.pointer.device, _variant(function, job, tiling)
    trust.admit(variant)
    with _on(device):
        for first in range(0, programs, MOST_PROGRAMS):
            arguments = function, job, first, min(programs - first, MOST_PROGRAMS), variant, tiling.warps
            try:
                try:
                    _start(*arguments, tiling.stages)
                except triton.OutOfResources:
                    _start(*arguments, 1)
            except Exception as error:  # each stage of the compiler raises its own kind
                if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError) or "Triton Error" in str(error):
                    raise
                reason = f"{type(error).__name__}: {str(error).strip()}"
                raise CompileFailure(f"{function.__name__} does not compile for {device}: {reason}") from error
