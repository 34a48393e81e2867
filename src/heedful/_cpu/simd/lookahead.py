"""Rows that a thread will need soon. `matmul` prefetches them a little at a time, so memory works while it computes.

With short sequences a fifth of the time would otherwise go to waiting for each block's first touch.
"""

from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.dtypes import element_bytes
from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.vectors import larger, smaller
from heedful._cpu.target import LANES

PIECE_BYTES = 16 * LANES  # with one piece per PIECE_STEPS steps of a product, about what one core can pull from memory
PIECE_STEPS = 8
_CAPACITY = 4096


@record
class Lookahead(Record):
    """A stack of the addresses of pieces. The latest request is the most urgent. Its owner starts `count` at 0."""

    count: int
    idle: Annotated[Longs, 1]
    addresses: Annotated[Longs, _CAPACITY]


@inline
def prefetch_rows(ahead: Lookahead, address: int, rows: int, stride: int, size: int) -> None:
    """Ask for rows of `size` bytes, if there is room. It is only a hint: the addresses need not exist."""
    top, addresses = ahead.count, ahead.addresses
    for offset in range(0, size, PIECE_BYTES):
        rows = smaller(rows, _CAPACITY - top)
        for row in range(rows):
            addresses[top + row] = address + offset + (rows - 1 - row) * stride
        top += rows
    ahead.count = top


@helper
def prefetch_operand(ahead: Lookahead, operand: Operand, address: int, rows: int, columns: int) -> None:
    """Ask for `rows` rows of an operand from `address` on."""
    stride, size = operand.row_stride, columns * element_bytes(operand.dtype)
    if stride == size:
        rows, stride, size = (rows * size + PIECE_BYTES - 1) // PIECE_BYTES, PIECE_BYTES, PIECE_BYTES
    if rows > 0 and stride != 0:
        prefetch_rows(ahead, address, rows, stride, size)


@inline
def take_pieces(ahead: Lookahead, count: int, idle: int) -> tuple[Longs, int]:
    """Where the next `count` pieces are listed, and the step through that list.

    With too few left, some that were taken before come again; with none, the `idle` address, over and over.
    """
    top = ahead.count
    if top == 0 or count > _CAPACITY:
        ahead.idle[0] = idle
        return ahead.idle, 0
    ahead.count = larger(top - count, 0)
    return ahead.addresses + (larger(top, count) - 1), -1
