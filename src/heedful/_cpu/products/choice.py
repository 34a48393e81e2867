"""Which instruction multiplies each type on this processor. Plans read this; `instructions.py` emits them."""

from typing import NamedTuple

from heedful._cpu import target
from heedful._cpu.target import LANES

PRODUCTS = "float32", "bfloat16", "int8"
ELEMENTS_PER_WORD = {"float32": 1, "bfloat16": 2, "int8": 4}
PORTABLE = "portable"  # in LLVM's generic operations, which any processor runs
ROTATED = 64  # int8 features are mixed in runs of this many, which spreads an outlier over all of them
GROUP = 384  # features that are multiplied at a time. In int8, a token has one scale for each group


def _has(*features: str) -> bool:
    return not target.TARGET.features.isdisjoint(features)


def _is_arm() -> bool:
    return target.TARGET.triple.startswith(("aarch64", "arm64")) and LANES == 4


def instruction_for(product: str) -> str:
    is_x86 = target.TARGET.is_x86 and LANES >= 8
    if product == "float32":
        return "fma"
    if product == "bfloat16":
        return (
            "vdpbf16ps" if LANES == 16 and _has("avx512bf16") else "bfdot" if _is_arm() and _has("bf16") else PORTABLE
        )
    if is_x86 and (_has("avx512vnni") or (LANES == 8 and _has("avxvnni"))):
        return "vpdpbusd"
    if is_x86 and _has("avx512bw" if LANES == 16 else "avx2"):
        return "vpmaddubsw"
    if _is_arm() and _has("i8mm"):
        return "smmla"
    return "sdot" if _is_arm() and (_has("dotprod") or target.TARGET.cpu.startswith("apple-m")) else PORTABLE


def product_for(dtype: str) -> str:
    """For inputs of this floating type. Without an instruction for it, they are widened as they are read."""
    return "bfloat16" if dtype == "bfloat16" and instruction_for(dtype) != PORTABLE else "float32"


class Int8Format(NamedTuple):
    levels: int  # values are from -levels to levels
    weight_offset: int  # added to each weight, for an instruction that takes one unsigned operand


def int8_format() -> Int8Format:
    return Int8Format(127, 128 if instruction_for("int8") in ("vpdpbusd", "vpmaddubsw") else 0)


def sums_pairs() -> bool:
    """Whether two neighbours' int8 products are added in 16 bits. With weights up to 255, that holds a sum of 128.

    A token's scale then keeps its neighbours' sums within the levels too. And neighbours are not mixed with each other,
    which would put an outlier into both.
    """
    return instruction_for("int8") == "vpmaddubsw"
