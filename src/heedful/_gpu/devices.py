"""Whether the kernels can run on a device, and what they must know of it. This does not import Triton."""

import functools
import importlib.util
import os
from typing import NamedTuple

import torch

HOPPER, AMPERE, ROCM = "hopper", "ampere", "rocm"  # whose tilings a device takes; AMPERE's fit in 99 KB
_IS_INSTALLED = importlib.util.find_spec("triton") is not None


class Device(NamedTuple):
    family: str
    processors: int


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
    return Device(ROCM if torch.version.hip else HOPPER if facts.major == 9 else AMPERE, facts.multi_processor_count)


def precision(device: Device, dtype: torch.dtype) -> str:
    """Of a product of float32 operands. TF32 has float16's digits, so inputs in half precision lose nothing by it."""
    allowed = dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and device.family != ROCM else "ieee"
