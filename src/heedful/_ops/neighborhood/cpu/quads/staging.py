"""Staging a box's halo. Most of it is the last box's, and stays where it is.

A halo has a *section* for each of its places on the first axis. Along the other axes, a section is a ring: a key's
*position* is its place modulo their size. So the keys that enter take the positions of those that leave.
"""

from collections.abc import Callable

from heedful._cpu.compiler.language import helper, inline, typed_like
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import copy_plain_row, is_plain, read_row
from heedful._cpu.simd.vectors import transpose_square, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.blocks import keys_address
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import AnyJob, Workspace
from heedful._ops.neighborhood.cpu.boxes import Box, axis_at, box_of, map_of, section_size, token_offset
from heedful._ops.neighborhood.cpu.quads.scratch import scratch_of


@inline
def ring_starts(box: Box) -> tuple[int, int]:
    """The positions of the halo's first keys, on the second axis and the third."""
    return box.first_key[1] % box.keys[1], box.first_key[2] % box.keys[2]


@inline
def place_at(box: Box, index: int, start: int, position: int) -> int:
    return box.first_key[index] + position - start + (box.keys[index] if position < start else 0)


@inline
def rows_from(job: AttentionJob, work: Workspace, operand: Operand, token: int) -> tuple[int, int]:
    """The address of a key's row in the first section, and the stride to the next section's."""
    axis = axis_at(job, 0)
    address = keys_address(job, work, operand) + token * operand.row_stride
    return address, axis.dilation * axis.token_step * operand.row_stride


@helper
def _copy_rows(job: AttentionJob, work: Workspace, rows: Floats, operand: Operand, count: int, token: int) -> None:
    box, (address, stride) = box_of(work), rows_from(job, work, operand, token)
    step = section_size(box) * whole_vectors(count)
    if is_plain(operand, count):
        for section in range(box.keys[0]):
            copy_plain_row(rows + section * step, address + section * stride, count, 1.0)
        return
    for section in range(box.keys[0]):
        read_row(rows + section * step, operand, address + section * stride, count, 1.0)


def row_stager(vacate: Callable[[AnyJob, Workspace, int], None]) -> Callable[[AnyJob, Workspace], None]:
    """The function that stages the rows that enter. It first calls `vacate` with each position that others leave."""

    @helper
    @typed_like(vacate)
    def stage_rows(job: AnyJob, work: Workspace) -> None:
        box, scratch = box_of(work), scratch_of(job, work)
        (y, z), first = ring_starts(box), token_offset(job, box, 0, box.first_key[0])
        for b in range(box.keys[1]):
            line = first + token_offset(job, box, 1, place_at(box, 1, y, b))
            for c in range(box.keys[2]):
                position, token = b * box.keys[2] + c, line + token_offset(job, box, 2, place_at(box, 2, z, c))
                if box.follows:
                    if scratch.tokens[position] == token:
                        continue
                    vacate(job, work, position)
                scratch.tokens[position] = token
                _copy_rows(job, work, scratch.key_rows + position * work.dim, job.k, job.dim, token)
                _copy_rows(job, work, scratch.value_rows + position * work.value_dim, job.v, job.value_dim, token)

    return stage_rows


@helper
def stage_columns(job: AttentionJob, columns: Floats, rows: Floats, width: int, first: int) -> None:
    """Transpose the rows of LANES slots."""
    stride = map_of(job).halo_slots
    for column in range(0, width, LANES):
        transpose_square(columns + (column * stride + first), stride, rows + (first * width + column), width)
