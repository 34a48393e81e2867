"""Measuring the memory of a call, whoever allocates it."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from heedful._bench.case import Run


def _resident_bytes(field: str) -> int:
    found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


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
        before = _resident_bytes("VmRSS")
    except OSError:
        return None
    results = run()
    return max(_resident_bytes("VmHWM") - before - sum(result.nbytes for result in results), 0)
