"""Tensors and PyTorch's threads, as the CPU kernels see them."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch.arrays import dtype_name
from heedful._kernels.cpu.jobs import ABSENT, DTYPE_CODES, Operand, operand
from heedful._kernels.cpu.threads import thread_count

_DTYPES = {name: getattr(torch, name) for name in DTYPE_CODES}
_CODES = {_DTYPES[name]: (code, _DTYPES[name].itemsize) for name, code in DTYPE_CODES.items()}
_CPU = torch.device("cpu")
_WORTH_HUGE_PAGES = 4 << 20
_MADV_HUGEPAGE = 14


def strides_for(shape: Sequence[int], heads_last: bool) -> list[int]:
    """Dense strides; with `heads_last`, the heads axis lies inside the length axis."""
    order = list(range(len(shape)))
    if heads_last:
        order[-3], order[-2] = order[-2], order[-3]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return strides


@functools.cache
def _openmp_parallel() -> Any:
    try:  # a library's handle also finds the symbols of the libraries that it was linked with
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return function


def _ask_for_huge_pages(array: Tensor) -> None:
    """As NumPy does for its arrays: faulting a fresh result in 4 KB at a time can cost a tenth of the call."""
    skipped = -array.data_ptr() % mmap.PAGESIZE
    start, length = array.data_ptr() + skipped, (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class _Memory:
    def empty(self, shape: Sequence[int], dtype: str, heads_last: bool = False) -> Tensor:
        array = torch.empty_strided(shape, strides_for(shape, heads_last), dtype=_DTYPES[dtype], device=_CPU)
        if array.nbytes >= _WORTH_HUGE_PAGES and sys.platform == "linux":
            _ask_for_huge_pages(array)
        return array

    def zeros(self, shape: Sequence[int], dtype: str, heads_last: bool = False) -> Tensor:
        return self.empty(shape, dtype, heads_last).zero_()

    def describe(self, array: Tensor | None) -> Operand:
        if array is None:
            return ABSENT
        code, itemsize = _CODES[array.dtype]
        return operand(code, array.data_ptr(), array.shape, array.stride(), itemsize)

    def dtype_name(self, array: Tensor) -> str:
        return dtype_name(array)

    def threads(self) -> int:
        return thread_count(torch.get_num_threads)

    def openmp_parallel(self) -> Any:
        return _openmp_parallel()


MEMORY = _Memory()
