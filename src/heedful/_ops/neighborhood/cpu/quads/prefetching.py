"""A map's rows lie too far apart for the processor to foresee, so each box prefetches for the next."""

from typing import NamedTuple

from heedful._cpu.compiler.language import inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.dtypes import element_bytes
from heedful._cpu.simd.memory import CACHE_LINE, prefetch
from heedful._ops.attention.cpu.blocks import keys_address
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.tiles import rows_address
from heedful._ops.attention.cpu.workspace import Tile, Workspace
from heedful._ops.neighborhood.cpu.boxes import box_of, map_of
from heedful._ops.neighborhood.cpu.quads.scores import Quad


class Upcoming(NamedTuple):
    """Where an operand has the rows that a tile's lanes will need in the next box.

    A quad prefetches its own between its steps. More at once would fill the queue of misses, and stall.
    """

    address: int
    row_stride: int
    head_stride: int
    size: int


@inline
def next_queries(job: AttentionJob, work: Workspace, operand: Operand, count: int) -> Upcoming:
    address = rows_address(job, work, operand) + box_of(work).next_box * operand.row_stride
    return Upcoming(address, operand.row_stride, operand.head_stride, count * element_bytes(operand.dtype))


@inline
def next_keys(job: AttentionJob, work: Workspace, operand: Operand, count: int) -> Upcoming:
    """Each query brings one key that no earlier one has seen: the last of its window."""
    address = keys_address(job, work, operand) + (box_of(work).next_box + map_of(job).corner) * operand.row_stride
    return Upcoming(address, operand.row_stride, 0, count * element_bytes(operand.dtype))


@inline
def leaving_keys(job: AttentionJob, work: Workspace, operand: Operand, count: int) -> Upcoming:
    """For their gradients: no later query sees the first of a window."""
    address = keys_address(job, work, operand) + (box_of(work).gradient_row - map_of(job).corner) * operand.row_stride
    return Upcoming(address, operand.row_stride, 0, count * element_bytes(operand.dtype))


@inline
def _row_of(rows: Upcoming, tile: Tile, lane: int) -> int:
    return rows.address + tile.queries[lane] * rows.row_stride + tile.heads[lane] * rows.head_stride


@inline
def prefetch_quad(rows: Upcoming, tile: Tile, quad: Quad) -> None:
    w, x = _row_of(rows, tile, quad.lane), _row_of(rows, tile, quad.lane + 1)
    y, z = _row_of(rows, tile, quad.lane + 2), _row_of(rows, tile, quad.lane + 3)  # junk past the last lane is harmless
    for offset in range(0, rows.size, CACHE_LINE):
        prefetch(w + offset)
        prefetch(x + offset)
        prefetch(y + offset)
        prefetch(z + offset)
