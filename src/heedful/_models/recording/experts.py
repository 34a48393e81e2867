"""Recording a mixture of experts: the router's choice among a token's features, and the experts as one block.

A token's integers, such as the numbers of its experts, are held as floats. They are small, so that is exact.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heedful._models.recording import operators
from heedful._models.recording.lengths import BATCH, THREAD, TOKENS, Unrecordable
from heedful._models.recording.rows import NotRows, Row, apply, new_row, reduced
from heedful._models.recording.symbols import Symbol, View, of_row, product_with
from heedful._ops.transformer.spec import EXPERTS, ROWS, Experts, finished

_MOST_CHOICES = 32


def _last(x: Symbol, dim: int) -> Row:
    if x.row.own_dims(dim) != (x.ndim - 1,):
        raise NotRows("chooses along another axis than the last")
    return x.row


def _numbers(count: int) -> Row:
    recorder, numbers = THREAD.recorder, torch.arange(count, dtype=torch.float32, device=THREAD.recorder.device)
    recorder.constants[id(numbers)] = numbers
    return recorder.symbol_for(numbers).row


def _each(indices: Symbol) -> list[Row]:
    """Only those that a choice has made are known to be small, and in range."""
    if indices.side is not None or indices.dtype != torch.int64 or indices.shape[-1] > _MOST_CHOICES:
        raise NotRows("takes indices that no top-k of its own has chosen")
    row = _last(indices, -1)
    return [row.with_cells(row.cells[..., index : index + 1]) for index in range(indices.shape[-1])]


def _joined(parts: list[Row], dtype: torch.dtype) -> Symbol:
    return of_row(operators.MOVES["cat"](parts, -1), dtype)


def _top(x: Symbol, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Symbol, Symbol]:
    """Of equal ones, the first. NaN is the largest."""
    left, values, indices = _last(x, dim), [], []
    if not (largest and 0 < k <= min(x.shape[-1], _MOST_CHOICES) and x.is_floating_point()):
        raise NotRows("chooses the smallest, or too many")
    numbers = _numbers(x.shape[-1])
    order = 0 - numbers
    for _ in range(k):
        values.append(reduced("largest", left, -1))
        is_best = apply("where", apply("eq", left, left), apply("eq", left, values[-1]), 1.0)
        indices.append(0 - reduced("largest", apply("where", is_best, order, -math.inf), -1))
        is_taken = apply("eq", numbers, indices[-1])
        left, order = (apply("where", is_taken, -math.inf, each) for each in (left, order))
    return _joined(values, x.dtype), _joined(indices, torch.int64)


def _largest(x: Symbol, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, ...]:
    if not isinstance(dim, int):
        raise NotRows("works across tokens")
    found = _top(x, 1, dim)
    return found if keepdim else tuple(of_row(each.row.reshaped(each.shape[:-1]), each.dtype) for each in found)


def _gathered(x: Symbol, dim: int, index: Symbol, sparse_grad: bool = False) -> Symbol:
    row, numbers = _last(x, dim), _numbers(x.shape[-1])
    if x.ndim > 1 and x.shape[:-1] != index.shape[:-1]:
        raise NotRows("gathers from only some rows")
    hits = [apply("eq", numbers, each) for each in _each(index)]
    return _joined([reduced("sum", apply("where", is_chosen, row, 0.0), -1) for is_chosen in hits], x.dtype)


def _indexed(x: Symbol, indices: list[Any]) -> Symbol:
    if x.ndim != 1 or len(indices) != 1:
        raise NotRows("is not an operation that the kernels have")
    return _gathered(x, 0, indices[0])


def _scattered(x: Symbol, dim: int, index: Symbol, source: Any) -> Symbol:
    row, numbers = _last(x, dim), _numbers(x.shape[-1])
    if x.shape[:-1] != index.shape[:-1] or (type(source) is Symbol and source.shape != index.shape):
        raise NotRows("scatters to only some rows")
    for slot, each in enumerate(_each(index)):
        value = source.row.with_cells(source.row.cells[..., slot : slot + 1]) if type(source) is Symbol else source
        row = apply("where", apply("eq", numbers, each), value, row)
    return of_row(row, x.dtype)


CHOOSING: dict[str, Callable[..., Any]] = {
    "topk": _top,
    "max": _largest,
    "gather": _gathered,
    "index": _indexed,
    "scatter": _scattered,
}


def _of_each_expert(stack: Tensor | None, turns: bool = False) -> View | None:
    if stack is None:
        return None
    if (view := THREAD.recorder.symbol_for(stack).view_of_weight) is None:
        raise Unrecordable("has experts that are not plain weights")
    THREAD.recorder.expert_counts.add(len(view.tensor))
    return View(view.number, view.tensor[0].T if turns else view.tensor[0], view.tensor.stride(0))


def product(x: Symbol, weights: Tensor, biases: Tensor | None, is_transposed: bool) -> Symbol:
    """With one expert's part of these."""
    with THREAD.recorder.paused():
        weight: Any = _of_each_expert(weights, not is_transposed)
        return product_with(x, weight, weights.dtype, _of_each_expert(biases))


def _features(x: Symbol) -> Any:
    row = x.row
    if x.ndim != 2 or row.axes.keys() != {BATCH, TOKENS} or row.own_dims(1) != (1,) or len(row.cells) > 1:
        raise Unrecordable("gives its experts something other than one row for each token")
    return row.cells


def mixture(x: Symbol, choices: Symbol, weights: Symbol, one_expert: Callable[[Symbol], Symbol]) -> Symbol:
    recorder = THREAD.recorder
    with recorder.paused():
        operands, slots = [_features(each) for each in (x, choices, weights)], len(_each(choices))
        if (
            not x.row.axes == choices.row.axes == weights.row.axes
            or weights.shape != choices.shape
            or recorder.autocast
        ):
            raise Unrecordable("has choices that do not fit its tokens, or runs its experts under autocast")
    with recorder.in_a_graph_of_its_own() as graph:
        with recorder.paused():
            given = of_row(new_row(ROWS, np.shape(operands[0]), x.row.axes, detail="x"), x.dtype)
        out = one_expert(given)
        with recorder.paused():
            layer, width = finished(graph, [_features(out)]), out.shape[1]
    with recorder.paused():
        if len(recorder.expert_counts) != 1:
            raise Unrecordable("has stacks of experts that differ in their number")
        spec = Experts(recorder.expert_counts.pop(), slots, layer)
        return of_row(new_row(EXPERTS, (1, width), x.row.axes, operands, spec), x.dtype)
