"""Tensors and PyTorch's threads, as the CPU kernels see them."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.runtime.launch import Memory
from heedful._cpu.runtime.layouts import MADV_HUGEPAGE, WORTH_HUGE_PAGES, Result
from heedful._cpu.runtime.openmp import gnu_parallel, kmp_parallel
from heedful._cpu.runtime.threads import thread_count
from heedful._frameworks.torch import arrays, private

_DTYPES = {name: dtype for dtype, name in arrays.DTYPE_NAMES.items()}
_CPU = torch.device("cpu")
WINDOWS_OPENMP = "libiomp5md.dll"  # the name alone finds the copy that PyTorch has loaded


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def openmp_parallel() -> Any:
    try:
        if sys.platform == "win32":
            return kmp_parallel(ctypes.CDLL(WINDOWS_OPENMP))
        # Elsewhere, a library's handle also finds the symbols of the libraries that it was linked with.
        return gnu_parallel(ctypes.CDLL(private.LIBRARY_FILE))
    except (OSError, AttributeError):  # a build without OpenMP, or with another
        return None


def dismiss_openmp_threads() -> None:
    """Those that serve this thread, until it next needs them. With more threads than cores, OpenMP lets all sleep
    between operations, so a thread that is about to do the work would have to wake its own each time."""
    if sys.platform == "linux" and (
        pause := getattr(ctypes.CDLL(private.LIBRARY_FILE), "omp_pause_resource_all", None)
    ):
        pause(1)  # omp_pause_soft


class _Tensors(Memory):
    """For a caller that has just passed every tensor through `holds_its_values` or `readable`."""

    arrays = arrays

    def threads(self) -> int:
        return thread_count(torch.get_num_threads)

    def openmp_parallel(self) -> Any:
        return openmp_parallel()

    def place_of(self, array: Tensor) -> tuple[int, ...]:
        return array.data_ptr(), *array.stride()

    def allocate(self, result: Result) -> tuple[Tensor, int]:
        dtype, shape, strides, fill = result
        array = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=_CPU)
        address = array.data_ptr()
        if array.nbytes >= WORTH_HUGE_PAGES and sys.platform == "linux":
            skipped = -address % mmap.PAGESIZE
            length = (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), MADV_HUGEPAGE)
        return array if fill is None else array.fill_(fill), address


TENSORS = _Tensors()
