"""Which calls the Triton kernels can take, and which they have been seen to fail on."""

import warnings
from typing import Any

import torch

from heedful._core.fallback import CompileFailure, FallbackWarning
from heedful._core.operation import Operation
from heedful._frameworks.torch import arrays
from heedful._gpu import devices

_failures: dict[tuple[Any, ...], str] = {}


def _variant(operation: Operation, call: Any) -> tuple[Any, ...]:
    """Roughly, what is compiled into a kernel: the head sizes, the named choices, and which options are given."""
    signature, defaults = operation.signature, call._field_defaults
    sizes = [getattr(call, name).shape[-1] for name in signature.main]
    given = [name for name in signature.arrays(call) if not signature.inputs[name].drawn]
    scalars = zip(signature.scalars, signature.scalar_values(call), strict=True)
    options = [value if isinstance(value, str) else name for name, value in scalars if value != defaults[name]]
    return operation.name, call[0].device, call[0].dtype, *sizes, *given, *options


def failure_of(operation: Operation, call: Any) -> str | None:
    return None if arrays.is_compiling() or not _failures else _failures.get(_variant(operation, call))


def raise_if_failed(operation: Operation, call: Any) -> None:
    """An operator that fails answers by the reference, without `stats`. This is for a caller that has a better way."""
    if reason := failure_of(operation, call):
        raise CompileFailure(reason)


def give_up(operation: Operation, call: Any, failure: CompileFailure) -> None:
    if failure_of(operation, call):
        return
    lines = str(failure).splitlines()
    _failures[_variant(operation, call)] = reason = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1]}"
    warnings.warn(f"heedful is falling back from its Triton kernels, because {reason}", FallbackWarning, stacklevel=2)


def triton_refusal(operation: Operation, call: Any) -> str | None:
    """Why the call is beyond the kernels, whether or not they compile."""
    first = call[0]
    if reason := devices.refusal(arrays.device_type(first), first.device.index):
        return reason
    if first.dtype == torch.float64:
        return "the Triton kernels do not compute in float64"
    return None if arrays.is_compiling() else operation.paths["triton"].size_refusal(call)


def own_backend_refusal(backend: str, operation: Operation, call: Any) -> str | None:
    if backend != "triton":
        return f"it does not serve {arrays.KIND}"
    return triton_refusal(operation, call) or failure_of(operation, call)
