"""The front ends: one module for each kind of array, imported when the first such array arrives."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import type_name
from heedful._core.functions.recorder import Recorder, Value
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

    def record(
        self, function: Callable[..., Any], recorder: Recorder, arguments: Sequence[Value], device: Any
    ) -> Value:
        """Run a score or mask function on these values, and give its result."""

    def own_backend_refusal(self, backend: str, operation: Operation, call: Any) -> str | None:
        """Why "triton" or "xla", each of which is written in one framework, cannot serve this call; or None."""


def import_whole(name: str) -> None:
    """A front end registers operators, so an import that was cut short could not be repeated."""
    if name not in sys.modules:
        with uninterrupted():
            importlib.import_module(name)


def front_end(name: str) -> Framework:
    """Of NumPy, or of a framework that has been imported."""
    if name == "torch":
        import torch

        if not torch.compiler.is_dynamo_compiling():
            import_whole("heedful._frameworks.torch")
        import heedful._frameworks.torch as torch_front

        return torch_front
    import_whole(f"heedful._frameworks.{name}")
    return cast(Framework, importlib.import_module(f"heedful._frameworks.{name}"))


def framework_of(array: object, name: str = "q") -> Framework:
    if sys.modules.get("torch") is not None:
        import torch

        if isinstance(array, torch.Tensor):
            return front_end("torch")
    if isinstance(array, np.ndarray):
        return front_end("numpy")
    if sys.modules.get("jax") is not None and isinstance(array, sys.modules["jax"].Array):
        return front_end("jax")
    kinds = "a PyTorch tensor, a JAX array or a NumPy array"
    raise TypeError(f"{name} must be {kinds}, got {type_name(array)}; convert it first")
