"""What was found out on a GPU, kept in the kernel cache for that model, those compilers and those sources."""

import functools
import hashlib
from pathlib import Path

import torch

from heedful._cpu.runtime import cache
from heedful._gpu import devices

_SOURCES = "_gpu/*.py", "_ops/*/triton/*.py"


@functools.cache
def _build_key() -> str:
    import triton

    digest = hashlib.sha256(f"{triton.__version__} {torch.__version__}".encode())
    for source in sorted(path for pattern in _SOURCES for path in Path(__file__).parents[2].glob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _entry(device: torch.device, question: object) -> str:
    digest = hashlib.sha256(repr((_build_key(), devices.describe(device), question)).encode())
    return f"verdict-gpu-{digest.hexdigest()[:24]}"


def read(device: torch.device, question: object) -> str | None:
    """A question is anything whose `repr` is the same in every process."""
    answer = cache.read(_entry(device, question))
    return None if answer is None else answer.decode()


def write(device: torch.device, question: object, answer: str) -> None:
    cache.write(_entry(device, question), answer.encode())
