"""Measuring the memory of a call, whoever allocates it."""

import ctypes
import gc
from pathlib import Path

import torch

from heedful._tools.bench.case import Run
from heedful._tools.diagnose import proc


def extra_device_memory(run: Run, device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before, results = torch.cuda.memory_allocated(device), run()
    return max(torch.cuda.max_memory_allocated(device) - before - sum(result.nbytes for result in results), 0)


def extra_memory(run: Run) -> int | None:
    """How far a call raises the resident memory beyond its results, in bytes; None where that cannot be seen."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = proc.size("self/status", "VmRSS")
    except OSError:
        return None
    results = run()
    return max(proc.size("self/status", "VmHWM") - before - sum(result.nbytes for result in results), 0)
