"""What the commands that measure share."""

import contextlib
import enum
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from heedful._tools.diagnose import proc


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def require(package: str, purpose: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise RuntimeError(
            f'{purpose} needs {package}, which is not installed; run pip install ".[{extra}]" in heedful\'s clone'
        )


def check_writable(path: Path | None, option: str) -> None:
    """Before minutes of measuring, not after them."""
    if path and (
        path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise typer.BadParameter(f"cannot write a file at {str(path)!r}", param_hint=option)


def _free_bytes() -> int:
    free = proc.size("meminfo", "MemAvailable")
    with contextlib.suppress(OSError, ValueError):  # a container's own limit, if it has one
        used = re.findall(r"^anon (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text(), re.MULTILINE)
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - sum(map(int, used)))
    return free


@contextlib.contextmanager
def memory_limited(applies: bool) -> Iterator[None]:
    """Linux grants more memory than it has, and later kills the process without a word. With a limit, asking fails."""
    if sys.platform != "linux" or not applies:
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = proc.size("self/status", "VmData") + _free_bytes()
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
