"""Every CPU kernel. Each enters itself in `KERNELS` when the module that launches it is imported."""

import importlib
from pathlib import Path

from heedful import _ops
from heedful._cpu.runtime.kernel import KERNELS, Kernel


def all_kernels() -> list[Kernel]:
    operations = sorted(plan.parents[1].name for plan in Path(_ops.__file__).parent.glob("*/cpu/plan.py"))
    for module in *(f"_ops.{name}.cpu.plan" for name in operations), "_cpu.runtime.ffi.targets", "_cpu.products.peak":
        importlib.import_module(f"heedful.{module}")
    return sorted(KERNELS.values(), key=lambda kernel: kernel.name)
