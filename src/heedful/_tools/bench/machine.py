"""Facts about this installation and machine, for `heedful info` and the head of a benchmark report."""

import contextlib
import importlib.metadata
import platform
from typing import Any

from heedful._cpu.products.choice import PRODUCTS, instruction_for
from heedful._cpu.target import TARGET
from heedful._tools.diagnose import proc

# Each is a key of the JSON reports, and those only ever gain keys.
_PACKAGES = [
    "heedful",
    "numpy",
    "numba",  # unused, but a report never loses a key
    "llvmlite",
    "torch",
    "triton",
    "jax",
    "transformers",
    "onnxruntime",
    "openvino",
]
_FEATURES = (
    "avx",
    "avx2",
    "fma",
    "f16c",
    "avx512f",
    "avx512dq",
    "avxvnni",
    "avx512vnni",
    "avx512bf16",
    "amx-bf16",
    "neon",
    "sve",
    "dotprod",
    "i8mm",
    "bf16",
)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), **dict.fromkeys(_PACKAGES)}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def processor() -> dict[str, Any]:
    name = None
    with contextlib.suppress(OSError):
        name = proc.field("cpuinfo", "model name")
    return {
        "name": name or platform.processor() or platform.machine(),
        "architecture": TARGET.cpu,
        "features": [feature for feature in _FEATURES if feature in TARGET.features],
        "tile_shape": TARGET.shape.name,
        "products": {product: instruction_for(product) for product in PRODUCTS},
    }
