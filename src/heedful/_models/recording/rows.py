"""A tensor as one token sees it: which elements of the graph's nodes it holds, and where the tokens' axes are.

Every operation here leaves those axes alone, or raises. That is the proof that a recording keeps tokens apart.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from heedful._models.recording.lengths import BATCH, THREAD, TOKENS, Unrecordable, primes_in
from heedful._ops.transformer.spec import Cells

Axes = dict[int, tuple[int, int]]  # for each prime: its dimension, and the size of what lies within it there


class NotRows(Unrecordable):
    """The kernels cannot do this for each token. If it does not depend on the input, PyTorch still can."""


def _mixes_tokens() -> NotRows:
    return NotRows("works across tokens")


class Row:
    """`cells` has the tensor's shape, with every prime taken out of it."""

    def __init__(self, cells: Cells, axes: Axes) -> None:
        self.cells, self.axes = np.asarray(cells), axes

    @property
    def shape(self) -> list[int]:
        shape = list(self.cells.shape)
        for prime, (dim, _) in self.axes.items():
            shape[dim] *= prime
        return shape

    def own_dims(self, dims: int | Sequence[int]) -> tuple[int, ...]:
        """These, counted from the front, provided that they lie within a token."""
        found = tuple(dim % max(self.cells.ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims))
        if any(dim in found for dim, _ in self.axes.values()):
            raise _mixes_tokens()
        return found

    def with_cells(self, cells: Cells) -> "Row":
        return Row(cells, self.axes)

    def reshaped(self, shape: Sequence[int]) -> "Row":
        old = self.shape
        known = math.prod(size for size in shape if size != -1)
        shape = [math.prod(old) // known if size == -1 else size for size in shape]
        axes, own = {}, list(shape)
        for prime, (dim, within) in self.axes.items():
            stride = within * math.prod(old[dim + 1 :])
            dim = next((dim for dim, size in enumerate(shape) if size % prime == 0), -1)
            within, rest = divmod(stride, math.prod(shape[dim + 1 :]))
            if dim < 0 or rest or shape[dim] % (within * prime):
                raise _mixes_tokens()
            axes[prime], own[dim] = (dim, within), own[dim] // prime
        return Row(self.cells.reshape(own), axes)

    def permuted(self, order: Sequence[int]) -> "Row":
        order = [dim % len(order) for dim in order]
        return Row(self.cells.transpose(order), {x: (order.index(dim), y) for x, (dim, y) in self.axes.items()})

    def expanded(self, shape: Sequence[int]) -> "Row":
        row = self.reshaped([1] * (len(shape) - self.cells.ndim) + self.shape)
        axes, own = dict(row.axes), list(row.cells.shape)
        for dim, (old, new) in enumerate(zip(row.shape, shape, strict=True)):
            if new in (-1, old):
                continue
            if old != 1 or (primes_in(new) and (new not in (BATCH, TOKENS) or new in axes)):
                raise _mixes_tokens()
            axes, own[dim] = (axes | {new: (dim, 1)}, 1) if primes_in(new) else (axes, new)
        return Row(np.broadcast_to(row.cells, own), axes)

    def __add__(self, other: Any) -> "Row":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Row":
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> "Row":
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> "Row":
        return self if isinstance(other, int | float) and other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Row":
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> "Row":
        return apply("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


def new_row(op: str, shape: Sequence[int], axes: Axes, operands: Sequence[Any] = (), detail: Any = None) -> Row:
    """`shape` is its cells'."""
    return Row(THREAD.recorder.graph.add(op, math.prod(shape), operands, detail).reshape(shape), axes)


def common_axes(rows: Sequence[Row]) -> Axes:
    """Of rows that have one rank."""
    axes: Axes = {}
    for row in rows:
        for prime, place in row.axes.items():
            if axes.setdefault(prime, place) != place:
                raise _mixes_tokens()
    return axes


def apply(op: str, *operands: Any) -> Row:
    """Element by element, with broadcasting."""
    rank = max(x.cells.ndim for x in operands if isinstance(x, Row))
    operands = tuple(
        x.reshaped([1] * (rank - x.cells.ndim) + x.shape) if isinstance(x, Row) and x.cells.ndim < rank else x
        for x in operands
    )
    rows = [x for x in operands if isinstance(x, Row)]
    axes = common_axes(rows)
    if not axes.keys() <= {BATCH, TOKENS}:
        raise NotRows("computes on the whole cache")
    if any(len({*sizes, 1}) > 2 for sizes in zip(*(row.shape for row in rows), strict=True)):
        raise _mixes_tokens()
    shape = [max(sizes) for sizes in zip(*(row.cells.shape for row in rows), strict=True)]
    given = [
        x if not isinstance(x, Row) else x.cells if list(x.cells.shape) == shape else np.broadcast_to(x.cells, shape)
        for x in operands
    ]
    return new_row(op, shape, axes, given)


def reduced(op: str, row: Row, dims: int | Sequence[int] | None) -> Row:
    """It keeps the dimensions, with one element each."""
    own = row.own_dims(range(row.cells.ndim) if dims is None or dims == [] else dims)
    if not row.axes.keys() <= {BATCH, TOKENS}:
        raise NotRows("computes on the whole cache")
    shape = [1 if dim in own else size for dim, size in enumerate(row.cells.shape)]
    return new_row(op, shape, row.axes, [np.moveaxis(row.cells, own, range(-len(own), 0))])
