"""The processor that kernels are compiled for, and the tile shape that suits its registers."""

import ctypes
import os
import platform
import sys
from typing import NamedTuple

import llvmlite.binding as llvm


class TileShape(NamedTuple):
    """A matrix product keeps a tile of accumulators in registers, each of `lanes` floats."""

    name: str
    lanes: int
    heights: tuple[int, ...]  # the rows of a tile that is one, two, ... vectors wide
    cache_bytes: int  # about half the second-level cache of such processors

    @property
    def vectors(self) -> int:
        return len(self.heights)


TILE_SHAPES = {
    shape.name: shape
    for shape in (
        TileShape("avx512", lanes=16, heights=(8, 6, 6, 6), cache_bytes=512 << 10),
        TileShape("avx2", lanes=8, heights=(6, 6, 4), cache_bytes=256 << 10),
        TileShape("neon", lanes=4, heights=(6, 6, 6, 5), cache_bytes=512 << 10),
    )
}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]
    shape: TileShape
    absent_features: frozenset[str]  # the CPU's name may imply them, but the system or a hypervisor can hide them

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_apple_silicon(self) -> bool:
        """There, PyTorch multiplies even float32 on a matrix unit, which no feature announces."""
        return self.triple.startswith(("arm64-apple", "aarch64-apple"))

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))


def _arm_products() -> dict[str, bool]:
    """Linux's own word on the instructions that multiply narrow types, not all of which LLVM reports."""
    if sys.platform != "linux" or platform.machine() != "aarch64":
        return {}
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    first, second = getauxval(16), getauxval(26)  # AT_HWCAP and AT_HWCAP2
    return {"dotprod": bool(first >> 20 & 1), "i8mm": bool(second >> 13 & 1), "bf16": bool(second >> 14 & 1)}


def _host_features(triple: str) -> dict[str, bool]:
    """Whether each feature may be used. Empty where LLVM cannot list them; the CPU's name then implies them."""
    try:
        listed = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        return {}
    if listed and triple.startswith("aarch64"):  # there, LLVM lists few of the absent ones, or none
        return {"sve": False, "sme": False} | _arm_products() | listed
    return listed


def _detect() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    listed = _host_features(triple)
    hidden = os.environ.get("HEEDFUL_WITHOUT", "").split(",")
    features = frozenset(feature for feature, present in listed.items() if present and feature not in hidden)
    best = "avx512" if "avx512dq" in features else "avx2" if triple.startswith("x86_64") else "neon"
    name = os.environ.get("HEEDFUL_ISA") or best
    if name not in TILE_SHAPES:
        raise ValueError(f"HEEDFUL_ISA must be one of {', '.join(TILE_SHAPES)}, got {name!r}; unset it to use {best}")
    if name != "avx512":
        features = frozenset(feature for feature in features if not feature.startswith(("avx512", "avx10", "amx")))
    return Target(triple, cpu, features, TILE_SHAPES[name], frozenset(listed) - features)


TARGET = _detect()
LANES = TARGET.shape.lanes
PANEL = LANES * TARGET.shape.vectors  # floats across the widest register tile


def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return count + -count % LANES
