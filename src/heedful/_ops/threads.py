"""The public thread setting."""

import numbers
import sys

from heedful._core.checks import type_name
from heedful._cpu.runtime.threads import choose_thread_count, process_threads, thread_count


def set_num_threads(n: int | None) -> None:
    """Use `n` threads in the CPU kernels. None restores the default that `get_num_threads` describes."""
    if n is not None and (isinstance(n, bool) or not isinstance(n, numbers.Integral)):
        raise TypeError(f"n must be an integer or None, got {type_name(n)}")
    choose_thread_count(None if n is None else int(n))


def get_num_threads() -> int:
    """The number of threads that the CPU kernels use.

    By default tensors follow `torch.get_num_threads()`, which is what this returns once PyTorch is imported.
    NumPy and JAX arrays follow `OMP_NUM_THREADS`, or else the CPUs that the process may use.
    """
    torch = sys.modules.get("torch")
    return thread_count(process_threads if torch is None else torch.get_num_threads)
