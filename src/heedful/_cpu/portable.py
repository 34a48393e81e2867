"""A few *levels* of processor, whose kernels serve every common CPU of an architecture.

A host takes a level's kernel only if that has the host's tile shape and multiplies with the host's instruction. So the
results are those of its own kernels to the bit, and only LLVM's tuning differs.
"""

from heedful._cpu.products.choice import instruction_for
from heedful._cpu.target import TILE_SHAPES, Target

_AVX2 = "sse3 ssse3 sse4.1 sse4.2 crc32 popcnt cx16 sahf avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
# LLVM's name for the CPU, the tile shape, and the features. Each comes before those that have more.
_X86 = {
    "avx2": ("x86-64-v3", "avx2", _AVX2),
    "avx2-vnni": ("x86-64-v3", "avx2", f"{_AVX2} avxvnni"),
    "avx512": ("x86-64-v4", "avx512", _AVX512),
    "avx512-vnni": ("x86-64-v4", "avx512", f"{_AVX512} avx512vnni"),
    "avx512-vnni-bf16": ("x86-64-v4", "avx512", f"{_AVX512} avx512vnni avx512bf16"),
}
_ARM = {
    "neon": ("generic", "neon", ""),
    "neon-dotprod": ("generic", "neon", "dotprod"),
    "neon-i8mm-bf16": ("generic", "neon", "dotprod i8mm bf16"),
}


def levels(host: Target) -> dict[str, Target]:
    """Those of the host's architecture and system, whether or not it can run them."""
    table = _X86 if host.is_x86 else _ARM if host.triple.startswith(("aarch64", "arm64")) else {}
    return {
        name: Target(host.triple, cpu, frozenset(features.split()), TILE_SHAPES[shape], frozenset())
        for name, (cpu, shape, features) in table.items()
    }


def level_for(product: str, host: Target) -> Target | None:
    """The one whose kernels of this product the host takes. It is the lowest that fits, so higher ones need no copy."""
    for level in levels(host).values():
        is_alike = level.shape == host.shape and instruction_for(product, level) == instruction_for(product, host)
        if is_alike and level.features <= host.features:
            return level
    return None
