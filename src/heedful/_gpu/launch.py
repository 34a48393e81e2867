"""Starting a kernel, on a grid of any size."""

import contextlib
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from heedful._core.fallback import CompileFailure

MOST_PROGRAMS = 1 << 22  # in one launch: ROCm counts its threads in 32 bits
OPTIONS = {"enable_fp_fusion": False}  # or a score would round otherwise than the maximum that is subtracted from it
kernel = triton.jit(do_not_specialize=["first"])  # for a function of (job, first)


class Tiling(NamedTuple):
    own: int  # the lanes that a program keeps
    other: int  # those that it meets in each step
    warps: int
    stages: int  # of loads in flight


@triton.jit
def program_index(first: tl.tensor) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) + first


def _start(function: Any, job: Any, first: int, count: int, warps: int, stages: int) -> None:
    function[(count,)](job, first, num_warps=warps, num_stages=stages, **OPTIONS)


def launch(function: Any, job: Any, programs: int, tiling: Tiling) -> None:
    device = job.q.pointer.device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for first in range(0, programs, MOST_PROGRAMS):
            arguments = function, job, first, min(programs - first, MOST_PROGRAMS), tiling.warps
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
