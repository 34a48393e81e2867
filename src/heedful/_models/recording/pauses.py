"""Operations that the kernels lack, such as a sum over tokens. The launch *pauses*, and PyTorch computes them.

The kernels first *spill* the rows that these read, and afterwards take the result back as a row.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._models.recording.lengths import BATCH, TOKENS
from heedful._models.recording.rows import Axes, NotRows, Row, new_row
from heedful._models.recording.sides import Scope, Side
from heedful._ops.transformer.spec import PAUSE, Cells, Pause

# Each costs more Python than it does in the layer's own code.
_MOST_OPERATIONS, MOST_PAUSES = 32, 4
# Whether these share their input's memory depends on strides, which a spilled tensor does not keep.
MAY_SHARE = "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"


class Spill(NamedTuple):
    side: Side  # its value is the kernels' array, (batch, length, features)
    cells: Cells


class Late(NamedTuple):
    """A value that PyTorch computes during a pause."""

    side: Side
    spills: tuple[Spill, ...]  # that it depends on
    operations: frozenset[int] = frozenset()  # the numbers of those that lead to it


class Paused(NamedTuple):
    """What a pause must compute."""

    value: Late
    dims: tuple[int | None, int | None]  # of the batch and of the tokens


def may_take(name: str, inputs: list[Any], kwargs: Any, earlier: int) -> bool:
    """An operation on these symbols, after so many others. Products stay with the kernels, which may pack them."""
    is_product = any(x.view_of_weight and (x.ndim == 2 or x.view_of_weight.tensor.is_meta) for x in inputs)
    is_of_cache = any(x.continues_cache for x in inputs)
    return not (is_product or is_of_cache or "strided" in name or "out" in kwargs) and earlier < _MOST_OPERATIONS


def spilled(row: Row, dtype: torch.dtype, device: torch.device) -> Late:
    if row.axes.keys() != {BATCH, TOKENS}:
        raise NotRows("computes on the whole cache")
    shape, size = row.shape, row.cells.size
    strides = {prime: within * math.prod(shape[dim + 1 :]) for prime, (dim, within) in row.axes.items()}
    inner, outer = sorted(strides, key=strides.__getitem__)
    between, within = strides[outer] // (inner * strides[inner]), strides[inner]
    order = (2, 0, 3, 1, 4) if outer == BATCH else (2, 1, 3, 0, 4)
    rows = Side(NotImplemented)
    rows.example = lambda scope: torch.zeros(scope.true_shape((BATCH, TOKENS, size)), device=device)

    def as_it_was(scope: Scope) -> Tensor:
        x = scope.value(rows).unflatten(2, (-1, between, within)).permute(order)
        return x.to(dtype).reshape(scope.true_shape(shape))

    return Late(Side(as_it_was), (Spill(rows, row.cells),))


def after(side: Side, inputs: list[Late], number: int) -> Late:
    """The result of the operation with this number."""
    spills = {id(spill): spill for each in inputs for spill in each.spills}
    return Late(side, tuple(spills.values()), frozenset([number]).union(*(each.operations for each in inputs)))


def taken_back(value: Late, own: list[int], axes: Axes, pauses: list[Paused]) -> Row:
    dims: Any = tuple(axes[prime][0] if prime in axes else None for prime in (BATCH, TOKENS))
    pauses.append(Paused(value, dims))
    detail = Pause(len(pauses) - 1, tuple(spill.cells.size for spill in value.spills))
    return new_row(PAUSE, own, axes, [spill.cells for spill in value.spills], detail)
