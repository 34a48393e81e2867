"""Which calls the Triton kernels can take, and which they have been seen not to compile for."""

import warnings
from typing import Any

import torch

from heedful._frameworks.torch import arrays
from heedful._kernels.triton import devices
from heedful._spec.call import LONGEST_SEQUENCE
from heedful._spec.fallback import CompileFailure, FallbackWarning

_failures: dict[tuple[Any, ...], str] = {}


def _variant(call: Any) -> tuple[Any, ...]:
    """Roughly, what is compiled into a kernel. Seeds may be drawn after dispatch, so dropout stands for them."""
    sizes = call.q.shape[-1], call.v.shape[-1], getattr(call, "feature_map", None)
    absent = [x is None for name, x in zip(call._fields, call, strict=True) if name != "seeds"]
    return type(call), call.q.device, call.q.dtype, *sizes, bool(getattr(call, "dropout", 0)), *absent


def give_up(call: Any, failure: CompileFailure) -> None:
    lines = str(failure).splitlines()
    _failures[_variant(call)] = reason = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1]}"
    warnings.warn(f"heedful is falling back from its Triton kernels, because {reason}", FallbackWarning, stacklevel=2)


def triton_refusal(call: Any) -> str | None:
    """Why the call is beyond the kernels, whether or not they compile."""
    q = call.q
    if reason := devices.refusal(arrays.device_type(q), q.device.index):
        return reason
    if q.dtype == torch.float64:
        return "the Triton kernels do not compute in float64"
    if not arrays.is_compiling() and q.shape[-3] // call.k.shape[-3] * q.shape[-2] > LONGEST_SEQUENCE:
        return f"the Triton kernels take at most {LONGEST_SEQUENCE:,} queries for each key head, over all its heads"
    return None


def own_backend_refusal(backend: str, call: Any) -> str | None:
    if backend != "triton":
        return f"it does not serve {arrays.KIND}"
    if reason := triton_refusal(call):
        return reason
    return None if arrays.is_compiling() or not _failures else _failures.get(_variant(call))
