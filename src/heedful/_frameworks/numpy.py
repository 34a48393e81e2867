"""The NumPy front end. It has no gradients."""

import functools
import numbers
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from heedful._kernels.cpu.layouts import Layout
from heedful._kernels.cpu.threads import process_threads, thread_count
from heedful._kernels.operations import Operation
from heedful._spec.arrays import Array, in_native_order
from heedful._spec.call import AttentionCall

KIND = "a NumPy array"
xp: Any = np


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # takes microseconds


def dtype_name(array: Array) -> str:
    return _name_of(array.dtype)


def device_of(array: Array) -> Any:
    return array.device


def has_int64() -> bool:
    return True


def adopt(name: str, array: Array) -> Array:
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} must be a plain array, got a masked one; pass its mask as key_mask or mask")
        array = np.asarray(array)
    return in_native_order(array)


def from_numpy(array: Array, like: Array) -> Array:
    return array


def autocast(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    return q, k, v


def has_values(array: Array) -> bool:
    return True


def refuse_gradient(array: Array, message: str) -> Array:
    return array


def stop_gradient(array: Array) -> Array:
    return array


def exact_arithmetic(like: Array) -> AbstractContextManager[Any]:
    return np.errstate(all="ignore")


def is_compiling() -> bool:
    return False


def labelled(name: str, facts: Callable[[], Any] | None = None) -> AbstractContextManager[Any]:
    return nullcontext()


def device_type(array: Array) -> str:
    return "cpu"


def random_seed(like: Array) -> Array:
    return np.asarray(np.random.randint(2**32, dtype=np.int64))  # the global generator, so that np.random.seed works


def contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array)


class _Memory:
    def layout_of(self, array: Array) -> tuple[Any, ...]:
        return _name_of(array.dtype), array.shape, array.strides, 1

    def address_of(self, array: Array) -> int:
        return array.__array_interface__["data"][0]

    def allocate(self, layout: Layout, fill: float | None) -> Array:
        flat = (np.zeros if fill == 0 else np.empty)(layout.shape, layout.dtype)
        if fill:
            flat.fill(fill)
        strides = tuple([stride * layout.stride_bytes for stride in layout.strides])
        return (
            flat if flat.size == 0 or flat.strides == strides else np.ndarray(flat.shape, flat.dtype, flat, 0, strides)
        )

    def threads(self) -> int:
        return thread_count(process_threads)

    def openmp_parallel(self) -> None:
        return None


def run_kernels(backend: str, operation: Operation, call: Any, with_lse: bool) -> Sequence[Array]:
    return operation.forward(call, _Memory(), with_lse, False)


def own_backend_refusal(backend: str, call: Any) -> str:
    return f"it does not serve {KIND}"


def native_is_faster(call: AttentionCall) -> bool:
    return False


def native_refusal(call: AttentionCall, with_lse: bool) -> str:
    return "NumPy has no attention kernel of its own"


def attend_natively(call: AttentionCall, warn: bool) -> Array:
    raise ValueError(native_refusal(call, with_lse=False))
