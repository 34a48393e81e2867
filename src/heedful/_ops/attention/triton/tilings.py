"""The tile shapes that are shipped. In half precision at head sizes 64 and 128, CI checks that none spills."""

import functools
from collections.abc import Sequence

from heedful._gpu.devices import AMPERE, BLACKWELL, HOPPER, ROCM
from heedful._gpu.launch import Tiling
from heedful._gpu.operands import LEAST_TILE

FORWARD, QUERIES, KEYS, DECODE = range(4)
WIDEST_BYTES = 512  # of a row in one tile

# By family, the number of options that take registers for each pair of a query and a key, and the head's width:
# a Tiling for FORWARD, QUERIES and KEYS. Of a few that do not spill, each has the fewest instructions for each FLOP.
_HALF_PRECISION = {
    (BLACKWELL, 0, 64): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    (BLACKWELL, 0, 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 2)),
    (BLACKWELL, 1, 64): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    (BLACKWELL, 1, 128): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    (BLACKWELL, 2, 64): ((128, 32, 8, 3), (128, 16, 8, 2), (128, 16, 8, 2)),
    (BLACKWELL, 2, 128): ((128, 32, 8, 3), (128, 16, 8, 2), (128, 16, 8, 2)),
    (HOPPER, 0, 64): ((128, 128, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3)),
    (HOPPER, 0, 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 2)),
    (HOPPER, 1, 64): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    (HOPPER, 1, 128): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 16, 8, 2)),
    (HOPPER, 2, 64): ((128, 32, 8, 3), (128, 16, 8, 2), (128, 16, 8, 2)),
    (HOPPER, 2, 128): ((128, 32, 8, 3), (128, 16, 8, 2), (128, 16, 8, 2)),
    (AMPERE, 0, 64): ((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)),
    (AMPERE, 0, 128): ((128, 32, 8, 3), (64, 16, 4, 2), (64, 64, 8, 2)),
    (AMPERE, 1, 64): ((128, 64, 8, 2), (128, 32, 8, 2), (64, 16, 4, 2)),
    (AMPERE, 1, 128): ((128, 32, 8, 3), (64, 16, 4, 2), (32, 32, 4, 3)),
    (AMPERE, 2, 64): ((64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2)),
    (AMPERE, 2, 128): ((64, 16, 4, 2), (16, 16, 4, 1), (32, 32, 4, 3)),
    (ROCM, 0, 64): ((128, 64, 4, 1), (128, 32, 4, 1), (128, 32, 4, 1)),
    (ROCM, 0, 128): ((128, 64, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1)),
    (ROCM, 1, 64): ((128, 64, 4, 1), (128, 32, 4, 1), (128, 32, 4, 1)),
    (ROCM, 1, 128): ((128, 64, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1)),
    (ROCM, 2, 64): ((64, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)),
    (ROCM, 2, 128): ((64, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)),
}
# The same for heads of 256 in half precision, and for float32 by the precision of its products, with up to one option.
_WIDE_ROWS = {
    (BLACKWELL, "half", 256): ((128, 32, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2)),
    (HOPPER, "half", 256): ((128, 32, 8, 3), (128, 16, 8, 2), (32, 32, 8, 2)),
    (AMPERE, "half", 256): ((64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    **{(family, "tf32", 64): ((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)) for family in (BLACKWELL, HOPPER)},
    **{(family, "tf32", 128): ((128, 32, 8, 2), (128, 16, 8, 2), (32, 32, 8, 2)) for family in (BLACKWELL, HOPPER)},
    (AMPERE, "tf32", 64): ((128, 32, 8, 2), (64, 32, 4, 2), (64, 16, 4, 2)),
    (AMPERE, "tf32", 128): ((64, 32, 4, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    **{(family, "ieee", 64): ((64, 32, 8, 2),) * 3 for family in (BLACKWELL, HOPPER, AMPERE)},
    **{
        (family, "ieee", 128): ((32, 32, 8, 2), (32, 32, 8, 2), (32, 16, 8, 2))
        for family in (BLACKWELL, HOPPER, AMPERE)
    },
}
_SMALL = Tiling(32, 16, 8, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)
_LARGEST_SIDE = 128


def has_few_rows(rows: int, sequences: int) -> bool:
    return rows <= 2 * LEAST_TILE * sequences


def _decoding(family: str, is_wide: bool) -> Tiling:
    if family == ROCM:
        return _SMALL[DECODE] if is_wide else Tiling(16, 64, 4, 2)
    return Tiling(16, 32, 4, 2) if is_wide else Tiling(16, 64, 4, 3)


def _default(family: str, options: int, width: int, product: str, kernel: int) -> Tiling:
    is_wide = product != "half" or width > 128
    if kernel == DECODE:
        return _decoding(family, is_wide)
    if not is_wide:
        return Tiling(*_HALF_PRECISION[family, min(options, 2), max(width, 64)][kernel])
    listed = _WIDE_ROWS.get((family, product, max(width, 64)))
    return Tiling(*listed[kernel]) if listed and options < 2 else _SMALL[kernel]


@functools.cache
def candidates(family: str, options: int, width: int, product: str, kernel: int) -> Sequence[Tiling]:
    """The default, and the neighbours that are timed against it. `product` is "half", "tf32" or "ieee".

    Longer steps take fewer instructions for each pair, but may spill. With half the tile, two programs may share a
    processor, and one's softmax then overlaps the other's products.
    """
    if width * (2 if product == "half" else 4) > WIDEST_BYTES:
        return (_SMALL[kernel],)
    own, other, warps, stages = default = _default(family, options, width, product, kernel)
    if kernel == DECODE:
        return (default,)
    longer = (
        Tiling(own, 2 * other, warps, min(stages, 2)) if other < _LARGEST_SIDE else Tiling(own, other // 2, warps, 3)
    )
    resized = Tiling(own // 2, other, 4, stages) if own == _LARGEST_SIDE else Tiling(2 * own, other, 8, stages)
    return default, longer, resized
