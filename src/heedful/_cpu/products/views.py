"""Matrices as a product sees them. They are passed by value, and strides count 32-bit words."""

from typing import NamedTuple

from heedful._cpu.compiler.language import inline
from heedful._cpu.simd.memory import Floats
from heedful._cpu.target import PANEL


class Matrix(NamedTuple):
    """Its elements are broadcast one by one, so it may have any strides."""

    start: Floats
    row_stride: int
    column_stride: int


class Rows(NamedTuple):
    """A matrix whose rows are whole vectors."""

    start: Floats
    stride: int


class Stored(NamedTuple):
    """Weights where they lie, each row of them dense. Here strides count bytes."""

    address: int
    row_stride: int
    kind: int  # their dtype's code; or, if they are packed, the bytes in a run of their format
    tables: int  # the address of int4's


class Factors(NamedTuple):
    """For a product's sums; each `Product` says how it applies them."""

    rescale: Floats
    scales: Floats


class Sizes(NamedTuple):
    rows: int
    columns: int  # a multiple of LANES
    steps: int  # words along the shared axis


@inline
def row_major(start: Floats, stride: int) -> Matrix:
    return Matrix(start, stride, 1)


@inline
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.start, matrix.column_stride, matrix.row_stride)


@inline
def panel_rows(start: Floats) -> Rows:
    return Rows(start, PANEL)
