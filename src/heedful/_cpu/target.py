"""The processor that kernels are compiled for, and the tile shape that suits its registers."""

import ctypes
import os
import platform
import sys
from fnmatch import fnmatchcase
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


# Each feature, and those that need it. A base comes before whatever is built on it.
_BUILT_ON = {
    "sse2": "sse3 aes pclmul sha gfni kl",
    "sse3": "ssse3 sse4a",
    "ssse3": "sse4.1",
    "sse4.1": "sse4.2",
    "sse4.2": "avx",
    "sse4a": "fma4",
    "aes": "vaes sve2-aes",
    "pclmul": "vpclmulqdq",
    "kl": "widekl",
    "xsave": "xsave?*",
    "avx": "avx2 f16c fma fma4 vpclmulqdq sm3",
    "fma4": "xop",
    "avx2": "avx512f avxifma avxneconvert avxvnni* vaes sha512 sm4",
    "f16c": "avx512f",
    "fma": "avx512f",
    "avx512f": "avx512* avx10* evex512",
    "avx512bw": "avx512bf16 avx512bitalg avx512fp16 avx512vbmi*",
    "avx512dq": "avx512fp16",
    "avx512vl": "avx512fp16",
    "amx-tile": "amx-*",
    "fp-armv8": "neon fullfp16 jsconv",
    "neon": "aes sha2 sha3 sm4 crypto bf16 complxnum dotprod fp16fml i8mm rdm sve",
    "fullfp16": "fp16fml sve sme",
    "bf16": "sme",
    "sve": "sve* f32mm f64mm",
    "sve2": "sve2*",
    "sme": "sme* ssve*",
    "sme2": "sme2*",
}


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


def _without_orphans(listed: dict[str, bool]) -> frozenset[str]:
    """The features that are present, and whose bases are not absent. LLVM would switch a base on for their sake."""
    usable = {feature for feature, present in listed.items() if present}
    for base, dependants in _BUILT_ON.items():
        if base in listed and base not in usable:
            usable -= {feature for feature in usable for pattern in dependants.split() if fnmatchcase(feature, pattern)}
    return frozenset(usable)


def _detect() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    listed = _host_features(triple)
    hidden = os.environ.get("HEEDFUL_WITHOUT", "").replace(",", " ").split()
    features = _without_orphans({feature: present and feature not in hidden for feature, present in listed.items()})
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
