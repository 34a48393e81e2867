"""Filling the kernel cache, for this processor or for a portable level."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from heedful._cpu import portable, target
from heedful._cpu.runtime import cache, compiling
from heedful._cpu.runtime.kernel import Kernel
from heedful._tools.kernels import all_kernels

Outcome = tuple[str, str]  # a kernel's name, and "compiled" or "cached"


def fill(kernels: Sequence[Kernel]) -> Iterator[Outcome]:
    missing = [kernel for kernel in kernels if cache.read(kernel.name) is None]
    with contextlib.closing(compiling.machine_code([kernel.source for kernel in missing])) as entries:
        for kernel in kernels:
            if kernel in missing and not (cache.write(kernel.name, next(entries)) and cache.read(kernel.name)):
                raise RuntimeError(f"{cache.why_unwritable()}; set HEEDFUL_CACHE_DIR to a writable folder")
            yield kernel.name, "compiled" if kernel in missing else "cached"


def kernels_of(level: target.Target) -> list[Kernel]:
    """Those that its hosts use, and do not take from a lower level."""
    return [kernel for kernel in all_kernels(level) if portable.level_for(kernel.source.product, level) == level]


def fill_level(name: str) -> Iterator[Outcome]:
    """In a process of its own, since the kernels' modules read the processor when they are imported."""
    settings = {"HEEDFUL_ISA": portable.levels(target.TARGET)[name].shape.name, "PYTHONPATH": os.pathsep.join(sys.path)}
    command, other_output = [sys.executable, "-P", "-m", __name__, name], ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | settings
    ) as child:
        try:
            for line in child.stdout or ():
                if line.startswith('["'):
                    yield tuple(json.loads(line))
                else:
                    other_output = line.strip() or other_output
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise RuntimeError(f"compiling for {name} failed: {other_output or 'perhaps for lack of memory'}")


if __name__ == "__main__":
    target.TARGET = portable.levels(target.TARGET)[sys.argv[1]]
    for outcome in fill(kernels_of(target.TARGET)):
        print(json.dumps(outcome), flush=True)
