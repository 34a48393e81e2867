"""What the specification and the reference need from a framework. Each front end is a module of this shape."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

Array = Any  # a PyTorch tensor or a NumPy array


class Arrays(Protocol):
    KIND: str  # for messages: "a PyTorch tensor"
    xp: Any  # its array API namespace

    def is_array(self, value: object) -> bool: ...

    def is_integer(self, value: object) -> bool:
        """A Python integer or one that stands for it while tracing; not a bool."""

    def dtype_name(self, array: Array) -> str: ...

    def adopt(self, name: str, array: Array) -> Array:
        """The array in a form that every backend can read; raises if there is none."""

    def from_numpy(self, array: Any, like: Array) -> Array:
        """A NumPy array as one of this framework's, on the device of `like`."""

    def autocast(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]: ...

    def has_values(self, array: Array) -> bool:
        """Whether its values can be checked now: not while tracing, nor at the price of waiting for a device."""

    def requires_gradient(self, array: Array) -> bool: ...

    def stop_gradient(self, array: Array) -> Array: ...

    def exact_arithmetic(self, like: Array) -> AbstractContextManager[Any]:
        """A context with no autocast, and no warnings about infinities."""
