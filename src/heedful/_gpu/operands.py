"""Tensors as the kernels see them: any strides, any batch axes, and 64-bit offsets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful._core.strides import ceil_div, dense_strides
from heedful._gpu.arithmetic import dot, narrow

LEAST_TILE = 16  # on each side of a product


class Operand(NamedTuple):
    """A (*batch, heads, rows, columns) tensor. Strides are in elements, and zero where it broadcasts."""

    pointer: Any
    sample: int  # the stride of the first batch axis
    inner_axes: Any  # (length, stride) of each later one, the last first. Triton 3.6 fails on a None here
    head: int
    row: int
    column: int


class Columns(NamedTuple):
    """A row that is wider than a tile is cut into parts."""

    size: tl.constexpr
    width: tl.constexpr
    parts: tl.constexpr


class Lanes(NamedTuple):
    """The queries or keys along one side of a tile."""

    head: tl.tensor
    token: tl.tensor  # the row of the tensor
    place: tl.tensor  # within the sequence
    valid: tl.tensor


class Tile(NamedTuple):
    data: tl.tensor  # one part of the rows, with zeros where they are not valid
    rows: tl.tensor  # pointers, for the other parts
    valid: tl.tensor
    column: tl.tensor


def operand(tensor: Tensor | None, batch: Sequence[int]) -> Any:
    if tensor is None:
        return None
    *samples, head, row, column = (0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    first, *inner = [axis for axis in zip(batch, samples, strict=True) if axis[0] != 1] or [(1, 0)]
    return Operand(tensor, first[1], tuple(reversed(inner)), head, row, column)


def tile_width(size: int, widest: int) -> int:
    return min(max(1 << (size - 1).bit_length(), LEAST_TILE), widest)


def columns_of(size: int, widest: int) -> Columns:
    width = tile_width(size, widest)
    return Columns(*map(tl.constexpr, (size, width, max(ceil_div(size, width), 1))))


def allocate(
    like: Tensor, shape: Sequence[int], dtype: Any = torch.float32, heads_last: bool = False, fill: float | None = None
) -> Tensor:
    tensor = like.new_empty_strided(shape, dense_strides(shape, heads_last), dtype=dtype)
    return tensor if fill is None else tensor.fill_(fill)


@triton.jit
def address(array: Operand, sample: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    pointer = array.pointer
    for axis in tl.static_range(len(array.inner_axes)):
        pointer += sample % array.inner_axes[axis][0] * array.inner_axes[axis][1]
        sample //= array.inner_axes[axis][0]
    return pointer + sample * array.sample + tl.cast(head, tl.int64) * array.head + tl.cast(row, tl.int64) * array.row


@triton.jit
def element(array: Operand, sample: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return address(array, sample, head, row) + tl.cast(column, tl.int64) * array.column


@triton.jit
def load_lanes(array: Operand, sample: tl.tensor, lanes: Lanes, column: tl.tensor) -> tl.tensor:
    return tl.load(element(array, sample, lanes.head, lanes.token, column), lanes.valid, 0)


@triton.jit
def store_lanes(array: Operand, sample: tl.tensor, lanes: Lanes, column: tl.tensor, values: tl.tensor) -> None:
    tl.store(element(array, sample, lanes.head, lanes.token, column), values, lanes.valid)


@triton.jit
def only(lanes: Lanes, condition: tl.tensor) -> Lanes:
    return Lanes(lanes.head, lanes.token, lanes.place, lanes.valid & condition)


@triton.jit
def if_first(lanes: Lanes, part: tl.tensor) -> Lanes:
    """For what only one of the parts may count or write."""
    return only(lanes, part + tl.zeros_like(lanes.token) == 0)


@triton.jit
def in_copy(lanes: Lanes, copy: tl.tensor, copies: tl.tensor) -> Lanes:
    """The same lanes in a tensor of partial results, which has several copies of each head."""
    return Lanes(lanes.head * copies + copy, lanes.token, lanes.place, lanes.valid)


@triton.jit
def unpadded(key_mask: Operand, sample: tl.tensor, keys: Lanes) -> Lanes:
    if key_mask is not None:
        keys = only(keys, tl.load(element(key_mask, sample, 0, 0, keys.token), keys.valid, 0) != 0)
    return keys


@triton.jit
def _cells(
    rows: tl.tensor, valid: tl.tensor, stride: tl.tensor, columns: Columns, part: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, columns.width)[None, :]
    if columns.parts > 1:
        column += tl.cast(part, tl.int32) % columns.parts * columns.width
    valid = valid[:, None]
    if columns.size != columns.width * columns.parts:
        valid = valid & (column < columns.size)
    return rows[:, None] + column.to(tl.int64) * stride, valid


@triton.jit
def load_rows(array: Operand, rows: tl.tensor, valid: tl.tensor, columns: Columns, part: tl.tensor) -> Tile:
    """`rows` are pointers into the array."""
    cells, valid_cells = _cells(rows, valid, array.column, columns, part)
    return Tile(tl.load(cells, valid_cells, 0.0), rows, valid, tl.cast(array.column, tl.int64))


@triton.jit
def load_tile(array: Operand, sample: tl.tensor, lanes: Lanes, columns: Columns, part: tl.tensor) -> Tile:
    return load_rows(array, address(array, sample, lanes.head, lanes.token), lanes.valid, columns, part)


@triton.jit
def part_of(tile: Tile, columns: Columns, part: tl.tensor) -> tl.tensor:
    values = tile.data
    if columns.parts > 1:
        cells, valid = _cells(tile.rows, tile.valid, tile.column, columns, part)
        values = tl.load(cells, valid, 0.0)
    return values


@triton.jit
def store_tile(
    array: Operand, sample: tl.tensor, lanes: Lanes, columns: Columns, part: tl.tensor, values: tl.tensor
) -> None:
    cells, valid = _cells(address(array, sample, lanes.head, lanes.token), lanes.valid, array.column, columns, part)
    tl.store(cells, narrow(values, array.pointer.dtype.element_ty), valid)


@triton.jit
def products(a: Tile, b: Tile, columns: Columns, precision: tl.constexpr) -> tl.tensor:
    """The dot product of each whole row of `a` with each of `b`.

    The backward pass subtracts the forward's peak, so a pair must round alike in any tile and either order.
    """
    sums = tl.zeros((a.data.shape[0], b.data.shape[0]), tl.float32)
    for part in tl.range(columns.parts, num_stages=1):
        sums = dot(part_of(a, columns, part), tl.trans(part_of(b, columns, part)), sums, precision)
    return sums
