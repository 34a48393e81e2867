"""The cases of `heedful bench --startup`: how long a new process waits for its kernels."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import heedful

OURS, OTHER = "heedful", "other"


class StartupCase(NamedTuple):
    description: str
    call: str | None  # its function in `first_calls.py`; None for the command `warmup`, which is timed whole
    is_cached: bool = False


CASES = {
    "first-forward": StartupCase("the first attention call", "forward"),
    "first-train": StartupCase("the first forward and backward pass", "train"),
    "first-tokens": StartupCase("quantising a small Llama, and its first four tokens after a prompt of 100", "tokens"),
    "first-function": StartupCase("a new score function, when the kernels are loaded", "function"),
    "first-cached": StartupCase("the first attention call, with a full cache", "forward", is_cached=True),
    "first-recording": StartupCase("accelerating 30 layers and calling them, with a full cache", "recording", True),
    "warmup": StartupCase("the command heedful warmup", None),
}


def _seconds(case: StartupCase, version: Path, cache: str, threads: int) -> float:
    arguments = (
        [str(Path(__file__).with_name("first_calls.py")), case.call] if case.call else ["-m", "heedful", "warmup"]
    )
    search_path = os.pathsep.join(filter(None, [str(version), os.environ.get("PYTHONPATH")]))
    settings = {"HEEDFUL_CACHE_DIR": cache, "PYTHONPATH": search_path, "OMP_NUM_THREADS": str(threads)}
    start = time.perf_counter()
    finished = subprocess.run(
        [sys.executable, "-P", *arguments], capture_output=True, text=True, env=os.environ | settings
    )
    if finished.returncode:
        raise RuntimeError(f"the heedful in {version} failed: {finished.stderr.strip().rpartition(os.linesep)[2]}")
    return float(finished.stdout.split()[-1]) if case.call else time.perf_counter() - start


def _samples(
    case: StartupCase, versions: Mapping[str, Path], rounds: int, threads: int, advance: Callable[[], None]
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {label: [] for label in versions}
    with tempfile.TemporaryDirectory() as folder:
        for version in versions.values() if case.is_cached else ():
            _seconds(case, version, folder, threads)
        for _ in range(rounds):
            for label, version in versions.items():
                cache = folder if case.is_cached else tempfile.mkdtemp(dir=folder)
                samples[label].append(_seconds(case, version, cache, threads))
            advance()
    return samples


def time_startup(
    name: str, other: Path | None, rounds: int, threads: int, advance: Callable[[], None]
) -> dict[str, Any]:
    """The case's part of the report. `other` is a folder that holds another version of the package."""
    versions = {OURS: Path(heedful.__file__).parents[1]} | ({OTHER: other.resolve()} if other else {})
    samples = _samples(CASES[name], versions, rounds, threads, advance)
    contenders = {
        label: {
            "seconds": median(own),
            "samples": own,
            "ratio": median(a / b for a, b in zip(own, samples[OURS], strict=True)),
        }
        for label, own in samples.items()
    }
    return {"name": name, "description": CASES[name].description, "contenders": contenders}
