"""The tile shapes that are shipped. In half precision at head sizes 64 and 128, CI checks that none spills."""

from heedful._gpu.devices import AMPERE, HOPPER, ROCM
from heedful._gpu.launch import Tiling
from heedful._gpu.operands import LEAST_TILE

FORWARD, QUERIES, KEYS, DECODE = range(4)
WIDEST_BYTES = 512  # of a row in one tile

# By family, the number of options that take registers for each pair of a query and a key, and the head's width:
# a Tiling for FORWARD, QUERIES and KEYS. Each is the largest of a few that does not spill; none has been timed.
_HALF_PRECISION = {
    (HOPPER, 0, 64): ((128, 128, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3)),
    (HOPPER, 0, 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 16, 8, 2)),
    (HOPPER, 1, 64): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    (HOPPER, 1, 128): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 16, 8, 2)),
    (HOPPER, 2, 64): ((128, 32, 8, 3), (128, 16, 8, 2), (128, 16, 8, 2)),
    (HOPPER, 2, 128): ((128, 32, 8, 3), (128, 16, 8, 2), (128, 16, 8, 2)),
    (AMPERE, 0, 64): ((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)),
    (AMPERE, 0, 128): ((128, 32, 8, 3), (64, 16, 4, 2), (32, 32, 4, 3)),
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
_DECODING = {HOPPER: Tiling(16, 64, 4, 3), AMPERE: Tiling(16, 64, 4, 3), ROCM: Tiling(16, 64, 4, 2)}
_SMALL = Tiling(32, 16, 8, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)


def has_few_rows(rows: int, sequences: int) -> bool:
    return rows <= 2 * LEAST_TILE * sequences


def candidates(family, options, width, element_bytes, kernel):
    return (tiling_for(family, options, width, element_bytes, kernel),)


def tiling_for(family: str, options: int, width: int, element_bytes: int, kernel: int) -> Tiling:
    if element_bytes == 4 or width > 128:
        return _SMALL[kernel]
    if kernel == DECODE:
        return _DECODING[family]
    return Tiling(*_HALF_PRECISION[family, min(options, 2), max(width, 64)][kernel])
