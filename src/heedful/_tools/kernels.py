"""Every CPU kernel that a processor uses. Each enters `KERNELS` when the module that launches it is imported."""

import importlib
from pathlib import Path

from heedful import _ops
from heedful._cpu.products.choice import UNSIGNED, product_for
from heedful._cpu.runtime.kernel import KERNELS, Kernel
from heedful._cpu.target import Target


def all_kernels(processor: Target | None = None) -> list[Kernel]:
    operations = sorted(plan.parents[1].name for plan in Path(_ops.__file__).parent.glob("*/cpu/plan.py"))
    others = "_ops.attention.cpu.int8.plan", "_cpu.runtime.ffi.targets", "_cpu.products.peak"
    for module in *(f"_ops.{name}.cpu.plan" for name in operations), *others:
        importlib.import_module(f"heedful.{module}")
    in_use = "float32", product_for("bfloat16", processor), "int8", UNSIGNED
    return [kernel for _, kernel in sorted(KERNELS.items()) if kernel.source.product in in_use]
