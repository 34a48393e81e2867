"""Which instruction multiplies each type on this processor. Plans read this; `instructions.py` emits them."""

from typing import NamedTuple

from heedful._cpu import target

PRODUCTS = "float32", "bfloat16", "int8"
UNSIGNED = (
    "uint8"  # attention's int8 product. Where one operand must be unsigned, it is the lanes' and not the weights'
)
ELEMENTS_PER_WORD = {"float32": 1, "bfloat16": 2, "int8": 4, UNSIGNED: 4}
PORTABLE = "portable"  # in LLVM's generic operations, which any processor runs
RUN = 64  # features. In int8, a row is padded to whole runs
LEVELS = 127  # int8 values are from -LEVELS to LEVELS
GROUP = 384  # features that are multiplied at a time. In int8, a token has one scale for each group


def instruction_for(product: str, processor: target.Target | None = None) -> str:
    """On that processor, or else on ours."""
    processor = processor or target.TARGET
    has, lanes = processor.features.__contains__, processor.shape.lanes
    is_x86 = processor.is_x86 and lanes >= 8
    is_arm = processor.triple.startswith(("aarch64", "arm64")) and lanes == 4
    if product == "float32":
        return "fma"
    if product == "bfloat16":
        return "vdpbf16ps" if lanes == 16 and has("avx512bf16") else "bfdot" if is_arm and has("bf16") else PORTABLE
    if is_x86 and (has("avx512vnni") or (lanes == 8 and has("avxvnni"))):
        return "vpdpbusd"
    if is_x86 and has("avx512bw" if lanes == 16 else "avx2"):
        return "vpmaddubsw"
    if is_arm and has("i8mm"):
        return "smmla"
    return "sdot" if is_arm and (has("dotprod") or processor.cpu.startswith("apple-m")) else PORTABLE


def product_for(dtype: str, processor: target.Target | None = None) -> str:
    """For inputs of this floating type. Without an instruction for it, they are widened as they are read."""
    return "bfloat16" if dtype == "bfloat16" and instruction_for(dtype, processor) != PORTABLE else "float32"


def weight_offset() -> int:
    """What the int8 product wants added to each weight, for an instruction that takes one unsigned operand."""
    return 128 if instruction_for("int8") in ("vpdpbusd", "vpmaddubsw") else 0


class LaneLevels(NamedTuple):
    """The largest values that the lanes' side of the UNSIGNED product takes."""

    unsigned: int
    signed: int
    offset: int  # that signed ones get


def lane_levels() -> LaneLevels:
    """Where two products are added in 16 bits, the lanes have seven, so that nothing saturates."""
    levels = {"vpdpbusd": LaneLevels(255, 127, 128), "vpmaddubsw": LaneLevels(127, 63, 64)}
    return levels.get(instruction_for(UNSIGNED), LaneLevels(127, 127, 0))


def sums_pairs() -> bool:
    """Whether two neighbours' int8 products are added in 16 bits. With weights up to 255, that holds a sum of 128.

    A token's scale then keeps its neighbours' sums within the levels too.
    """
    return instruction_for("int8") == "vpmaddubsw"
