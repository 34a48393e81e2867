"""What the specification and the reference need from a framework. Each front end is a module of this shape."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Array = Any  # a PyTorch tensor, a JAX array or a NumPy array


class Arrays(Protocol):
    NAME: str  # of the framework: "torch"
    KIND: str  # for messages: "a PyTorch tensor"
    xp: Any  # its array API namespace

    def is_array(self, value: object) -> bool: ...

    def is_integer(self, value: object) -> bool:
        """A Python integer or one that stands for it while tracing; not a bool."""

    def dtype_name(self, array: Array) -> str: ...

    def device_of(self, array: Array) -> Any:
        """Where to make an array that goes with this one; None if the framework places them itself."""

    def has_int64(self) -> bool:
        """JAX has none unless it is asked to."""

    def adopt(self, name: str, array: Array) -> Array:
        """The array in a form that every backend can read; raises if there is none."""

    def from_numpy(self, array: Any, like: Array) -> Array:
        """A NumPy array as one of this framework's, on the device of `like`."""

    def autocast(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]: ...

    def has_values(self, array: Array) -> bool:
        """Whether its values can be checked now: not while tracing, nor at the price of waiting for a device."""

    def to_numpy(self, array: Array) -> Any:
        """Integers or float32 for which `has_values` holds, without a copy if that can be."""

    def checked_when_run(
        self, result: Array, rule: str, name: str, values: Sequence[Array], sizes: Sequence[int]
    ) -> Array:
        """The values of `result`. If a traced program can check `values` without waiting for a device, it does."""

    def with_fixed_lengths(self, array: Array, axes: Sequence[int]) -> tuple[Array, tuple[int, ...]]:
        """The array, and the lengths of these axes. A tracer that freezes numbers then refuses any other lengths."""

    def refuse_gradient(self, array: Array, message: str) -> Array:
        """The same values. A ValueError is raised as soon as it is known that their gradient is wanted."""

    def stop_gradient(self, array: Array) -> Array: ...

    def exact_arithmetic(self, like: Array) -> AbstractContextManager[Any]:
        """A context with no autocast, no warnings about infinities, and the usual promotion of dtypes and ranks."""

    def is_compiling(self) -> bool: ...

    def from_numbers(self, numbers: list[Any], dtype: Any, device: Any) -> Array:
        """Python numbers, or what stands for them while tracing."""

    def erf(self, array: Array) -> Array: ...

    def erfc(self, array: Array) -> Array: ...

    def stack_over(self, function: Callable[[Any], Array], count: int) -> Array:
        """Its results for each index below `count`, computed one after another."""


def in_native_order(array: Array) -> Array:
    """A NumPy array with this machine's byte order, the only one that the kernels and the frameworks read."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def index_dtype(arrays: Arrays) -> Any:
    return arrays.xp.int64 if arrays.has_int64() else arrays.xp.int32


def indices(arrays: Arrays, count: int, like: Array) -> Array:
    return arrays.xp.arange(count, dtype=index_dtype(arrays), device=arrays.device_of(like))
