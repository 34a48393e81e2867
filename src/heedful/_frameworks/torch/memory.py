"""Tensors and PyTorch's threads, as the CPU kernels see them."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch.arrays import DTYPE_NAMES
from heedful._frameworks.torch.storage import check_has_values, holds_its_values
from heedful._kernels.cpu.layouts import MADV_HUGEPAGE, WORTH_HUGE_PAGES, Layout
from heedful._kernels.cpu.threads import thread_count

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_CPU = torch.device("cpu")


def layout_of(array: Tensor) -> tuple[Any, ...]:
    dtype = array.dtype
    return DTYPE_NAMES[dtype], array.shape, array.stride(), dtype.itemsize


def address_of(array: Tensor) -> int:
    """The last line of defence. A plan has been made for this tensor's layout, so it is too late to convert it."""
    if not (holds_its_values(array) and array.is_cpu):
        check_has_values("a kernel's operand", array)
        raise TypeError(
            "a kernel's operand must be a plain tensor in the CPU's memory, "
            f"got a {type(array).__name__} with {torch._C._dispatch_keys(array)}"
        )
    return array.data_ptr()


def allocate(layout: Layout, fill: float | None) -> Tensor:
    array = torch.empty_strided(layout.shape, layout.strides, dtype=_DTYPES[layout.dtype], device=_CPU)
    if array.nbytes >= WORTH_HUGE_PAGES and sys.platform == "linux":
        skipped = -array.data_ptr() % mmap.PAGESIZE
        start, length = array.data_ptr() + skipped, (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), MADV_HUGEPAGE)
    return array if fill is None else array.fill_(fill)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def threads() -> int:
    return thread_count(torch.get_num_threads)


@functools.cache
def openmp_parallel() -> Any:
    try:  # a library's handle also finds the symbols of the libraries that it was linked with
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return function


class _PastTheGate:
    """This module, for a caller that has just passed every tensor through `holds_its_values` or `readable`."""

    layout_of, allocate, threads = staticmethod(layout_of), staticmethod(allocate), staticmethod(threads)
    address_of = staticmethod(Tensor.data_ptr)

    def openmp_parallel(self) -> Any:
        return openmp_parallel()


PAST_THE_GATE: Any = _PastTheGate()
