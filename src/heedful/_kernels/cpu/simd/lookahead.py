"""Rows that a thread will need soon. `matmul` prefetches them a little at a time, so memory works while it computes.

With short sequences a fifth of the time would otherwise go to waiting for each block's first touch.
"""

from typing import Annotated

from heedful._kernels.cpu.jobs import Operand
from heedful._kernels.cpu.simd.dtypes import element_bytes
from heedful._kernels.cpu.simd.language import helper, inline
from heedful._kernels.cpu.simd.memory import Longs, Record, record
from heedful._kernels.cpu.target import LANES

PIECE_BYTES = 16 * LANES  # with one piece per PIECE_STEPS steps of a product, about what one core can pull from memory
PIECE_STEPS = 8
_CAPACITY = 32


@record
class Lookahead(Record):
    """A stack of runs of evenly spaced pieces. The latest wish is the most urgent."""

    count: int
    addresses: Annotated[Longs, _CAPACITY]
    strides: Annotated[Longs, _CAPACITY]
    pieces: Annotated[Longs, _CAPACITY]


@helper
def wish_for(ahead: Lookahead, operand: Operand, address: int, rows: int, columns: int) -> None:
    """Ask for `rows` rows from `address` on. It is only a hint: the addresses need not exist."""
    stride, row_bytes = operand.row_stride, columns * element_bytes(operand.dtype)
    if stride == row_bytes:
        rows, stride, row_bytes = (rows * row_bytes + PIECE_BYTES - 1) // PIECE_BYTES, PIECE_BYTES, PIECE_BYTES
    if rows > 0 and stride != 0:
        for offset in range(0, row_bytes, PIECE_BYTES):
            top = ahead.count
            if top < _CAPACITY:
                ahead.addresses[top], ahead.strides[top], ahead.pieces[top] = address + offset, stride, rows
                ahead.count = top + 1


@inline
def take_pieces(ahead: Lookahead, count: int, idle: int) -> tuple[int, int]:
    """The address and stride of the next `count` pieces; with nothing to fetch, the `idle` address over and over."""
    top = ahead.count - 1
    if top < 0:
        return idle, 0
    address, stride = ahead.addresses[top], ahead.strides[top]
    ahead.addresses[top] = address + count * stride
    ahead.pieces[top] -= count
    if ahead.pieces[top] <= 0:
        ahead.count = top
    return address, stride
