"""Whether the kernels can run on a device, and what they must know of it. This does not import Triton."""

import functools
import importlib.util
import os
from typing import NamedTuple

import torch

# Whose tilings a device takes. AMPERE's fit in 99 KB, so they also serve Ada and the desktop's Blackwell.
BLACKWELL, HOPPER, AMPERE, ROCM = "blackwell", "hopper", "ampere", "rocm"
_FAMILIES = {9: HOPPER, 10: BLACKWELL}  # by compute capability
_IS_INSTALLED = importlib.util.find_spec("triton") is not None


class Device(NamedTuple):
    family: str
    processors: int
    name: str = ""


def refusal(kind: str, index: int | None) -> str | None:
    if kind != "cuda" and not (kind == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the inputs are on {kind}, not a CUDA or ROCm device"
    if not _IS_INSTALLED:
        return "Triton is not installed"
    if kind == "cuda" and torch.cuda.get_device_capability(index)[0] < 8:
        return "the Triton kernels need a GPU of compute capability 8.0 or more"
    return None


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":  # the interpreter
        return Device(HOPPER, 4)
    facts = torch.cuda.get_device_properties(device)
    family = ROCM if torch.version.hip else _FAMILIES.get(facts.major, AMPERE)
    return Device(family, facts.multi_processor_count, facts.name)


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is recorded, nothing runs, and nothing may wait for the GPU."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_read(values: torch.Tensor) -> bool:
    """On the host: not in a graph that is being compiled or captured."""
    return not (torch.compiler.is_compiling() or is_capturing(values.device))


def can_wait_for(device: torch.device) -> bool:
    return device.type == "cuda" and not is_capturing(device)


def precision(device: Device, dtype: torch.dtype) -> str:
    """Of a product of float32 operands. TF32 has float16's digits, so inputs in half precision lose nothing by it."""
    allowed = dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and device.family != ROCM else "ieee"
