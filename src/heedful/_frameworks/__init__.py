"""The front ends: one module for each kind of array, imported when the first such array arrives."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import type_name
from heedful._core.operation import Operation, Wanted
from heedful._cpu.runtime.interruptions import uninterrupted


class Framework(Arrays, Protocol):
    def labelled(self, name: str, facts: Callable[[], Any] | None = None) -> AbstractContextManager[Any]:
        """Name a stretch of work for the framework's profiler, with any facts that `heedful.profile` needs."""

    def device_type(self, array: Array) -> str: ...

    def random_seed(self, like: Array) -> Array:
        """A scalar integer array from the framework's global generator."""

    def contiguous(self, array: Array) -> Array: ...

    def run_kernels(self, backend: str, operation: Operation, call: Any, wanted: Wanted) -> Any:
        """The operation's outputs. Those that were not asked for are of no use to the caller."""

    def own_backend_refusal(self, backend: str, operation: Operation, call: Any) -> str | None:
        """Why "triton" or "xla", each of which is written in one framework, cannot serve this call; or None."""


def import_whole(name: str) -> None:
    """A front end registers operators, so an import that was cut short could not be repeated."""
    if name not in sys.modules:
        with uninterrupted():
            importlib.import_module(name)


def framework_of(array: object, name: str = "q") -> Framework:
    if sys.modules.get("torch") is not None:
        import torch

        if isinstance(array, torch.Tensor):
            if not torch.compiler.is_dynamo_compiling():
                import_whole("heedful._frameworks.torch")
            import heedful._frameworks.torch as torch_front

            return torch_front
    if isinstance(array, np.ndarray):
        import_whole("heedful._frameworks.numpy")
        import heedful._frameworks.numpy as numpy_front

        return numpy_front
    if sys.modules.get("jax") is not None and isinstance(array, sys.modules["jax"].Array):
        import_whole("heedful._frameworks.jax")
        import heedful._frameworks.jax as jax_front

        return jax_front
    kinds = "a PyTorch tensor, a JAX array or a NumPy array"
    raise TypeError(f"{name} must be {kinds}, got {type_name(array)}; convert it first")
