"""The NumPy front end. It has no gradients."""

import functools
import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from heedful._core.arrays import Array, in_native_order
from heedful._core.functions.dtypes import LIMITS, STORED_AS
from heedful._core.functions.operations import Arithmetic, Rule
from heedful._core.functions.recorder import Recorder, Value
from heedful._core.functions.symbols import Symbol
from heedful._core.operation import Operation, Wanted
from heedful._cpu.runtime.launch import Memory
from heedful._cpu.runtime.layouts import Result
from heedful._cpu.runtime.plans import CpuPath, plans_of
from heedful._cpu.runtime.threads import process_threads, thread_count

NAME = "numpy"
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


def checked_when_run(result: Array, rule: str, name: str, values: Sequence[Array], sizes: Sequence[int]) -> Array:
    return result


def with_fixed_lengths(array: Array, axes: Sequence[int]) -> tuple[Array, tuple[int, ...]]:
    return array, tuple([array.shape[axis] for axis in axes])


def to_numpy(array: Array) -> Array:
    return array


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


def from_numbers(numbers: list[Any], dtype: Any, device: Any) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(numbers, dtype)


def erf(array: Array) -> Array:
    return np.vectorize(math.erf, [array.dtype])(array)


def erfc(array: Array) -> Array:
    return np.vectorize(math.erfc, [array.dtype])(array)


def stack_over(function: Callable[[Any], Array], count: int) -> Array:
    return np.stack([function(index) for index in range(count)])


class _Dialect(Arithmetic):
    default_float, nan_has_sign_zero = "float64", False

    def arrays_of(self, value: Any) -> Any:
        return sys.modules[__name__] if is_array(value) else None

    def contents(self, operand: Any) -> Any:
        if isinstance(operand, np.generic) and operand.dtype.name in STORED_AS:  # unlike Python's, it has a dtype
            return self.recorder.number(operand.item(), operand.dtype.name)
        return super().contents(operand)

    def promote(self, first: str, second: str) -> str:
        return np.result_type(first, second).name

    def float_for(self, dtype: str) -> str:
        return self.promote(dtype, "float16")

    def compare(self, op: str, left: Any, right: Any) -> Symbol:
        """A Python integer need not fit the other's dtype."""
        left, right = (
            self.cast(x, "int64") if isinstance(x, Symbol) and x.dtype_name in LIMITS and type(other) is int else x
            for x, other in ((left, right), (right, left))
        )
        return super().compare(op, left, right)

    def divide_integers(self, rule: Rule, left: Symbol, right: Symbol) -> Symbol:
        return self.where(right == 0, 0, rule(self, left, right))

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if name in ("div", "divide") and not any(isinstance(x, Symbol) and x.is_float for x in arguments):
            arguments = [self.cast(x, "float64") if isinstance(x, Symbol) else x for x in arguments]
        return super().call(name, arguments, keywords)


def record(function: Callable[..., Any], recorder: Recorder, arguments: Sequence[Value], device: Any) -> Value:
    return _Dialect(recorder).result_of(function, arguments)


class _Memory(Memory):
    arrays, strides_in_bytes = sys.modules[__name__], True

    def threads(self) -> int:
        return thread_count(process_threads)

    def place_of(self, array: Array) -> tuple[int, ...]:
        return array.__array_interface__["data"][0], *array.strides

    def allocate(self, result: Result) -> tuple[Array, int]:
        array = (np.zeros if result.fill == 0 else np.empty)(result.shape, result.dtype)
        if result.fill:
            array.fill(result.fill)
        strides = tuple([stride * array.itemsize for stride in result.strides])
        if array.size and array.strides != strides:
            array = np.ndarray(array.shape, array.dtype, array, 0, strides)
        return array, array.__array_interface__["data"][0]


MEMORY = _Memory()


def run_kernels(backend: str, operation: Operation, call: Any, wanted: Wanted) -> Any:
    return operation.signature.outputs_type(**CpuPath(plans_of(operation), MEMORY).forward(call, wanted))


def own_backend_refusal(backend: str, operation: Operation, call: Any) -> str:
    return f"it does not serve {KIND}"
