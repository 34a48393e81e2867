"""Scores and weighted sums as separate steps, on any device, with no copy of the keys for each window.

There are three sides: rows at the queries, rows at the keys, and a number for each pair in a window. Any two give the
third by a product, so each product's gradients are the other two. A run of queries along a row meets a run of keys in
one dense matrix product, whose band holds the pairs. A line is a map of height one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from heedful._core.checks import check_array
from heedful._frameworks.torch import arrays
from heedful._ops.neighborhood.options import check_fit, check_rpb, check_windows
from heedful._ops.neighborhood.spec import Window, key_range

Windows = tuple[Window, Window]
_QUERIES, _KEYS, _PAIRS = range(3)
_RUN = 32


class _Integers:
    """What `key_range` needs of an array namespace, for plain integers: tracing cannot read a tensor's values."""

    minimum = staticmethod(min)

    @staticmethod
    def clip(value: int, min: int) -> int:
        return max(value, min)


def _neighbors(window: Window, device: torch.device | str) -> Tensor:
    """(query, place in its window) -> key."""
    first = key_range(arrays.xp, window, torch.arange(window.length, device=device)[:, None])[0]
    return first + window.dilation * torch.arange(window.kernel, device=device)


def _runs(window: Window, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    """Slices of queries and of their keys, and where in the second each query's window is."""
    neighbors, step = _neighbors(window, device), window.dilation
    for lattice in range(step):
        for start in range(lattice, window.length, _RUN * step):
            queries = slice(start, start + _RUN * step, step)
            last_query = range(window.length)[queries][-1]
            first, last = key_range(_Integers, window, start)[0], key_range(_Integers, window, last_query)[1]
            yield queries, slice(first, last + 1, step), (neighbors[queries] - first) // step


def _product(wanted: int, windows: Windows, sides: list[Any]) -> Tensor:
    """The `wanted` side from the other two. Pairs are (..., height, width, kernel height, kernel width)."""
    rows = sides[_KEYS if wanted == _QUERIES else _QUERIES]
    shape = (*rows.shape[:-1], windows[0].kernel, windows[1].kernel) if wanted == _PAIRS else rows.shape
    result, runs = rows.new_zeros(shape), list(_runs(windows[1], rows.device))
    for place, key_rows in enumerate(_neighbors(windows[0], rows.device).T):
        shifted = torch.zeros_like(rows) if wanted == _KEYS else sides[_KEYS].index_select(-3, key_rows)
        for queries, keys, band in runs:
            run, band = shifted[..., keys, :], band.expand(*rows.shape[:-2], -1, -1)
            if wanted == _PAIRS:
                result[..., queries, place, :] = (rows[..., queries, :] @ run.mT).gather(-1, band)
                continue
            dense = rows.new_zeros(*band.shape[:-1], run.shape[-2]).scatter_(
                -1, band, sides[_PAIRS][..., queries, place, :]
            )
            if wanted == _QUERIES:
                result[..., queries, :] += dense @ run
            else:
                run += dense.mT @ rows[..., queries, :]
        if wanted == _KEYS:
            result.index_add_(-3, key_rows, shifted)
    return result


class _Product(torch.autograd.Function):
    """Takes the windows and the three sides, with None for the one to compute."""

    generate_vmap_rule = True

    @staticmethod
    def forward(windows: Windows, queries: Any, keys: Any, pairs: Any) -> Tensor:
        sides = queries, keys, pairs
        given = [side for side in sides if side is not None]
        dtype = torch.promote_types(given[0].dtype, torch.float32)
        with arrays.exact_arithmetic(given[0]):
            widened = [side if side is None else side.to(dtype) for side in sides]
            return _product([side is None for side in sides].index(True), windows, widened).to(given[0].dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.windows = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sides = [gradient if side is None else side for side in ctx.saved_tensors]
        return None, *(
            _Product.apply(ctx.windows, *sides[:index], None, *sides[index + 1 :]) if needed else None
            for index, needed in enumerate(ctx.needs_input_grad[1:])
        )


def _by_gathering(windows: Windows, queries: Any, keys: Tensor, pairs: Any) -> Tensor:
    """The pairs or the queries' side, from a copy of the keys for each window."""
    rows, columns = (_neighbors(window, keys.device) for window in windows)
    dtype = torch.promote_types(keys.dtype, torch.float32)
    near = keys.to(dtype)[..., rows[:, None, :, None], columns[None, :, None, :], :]
    found = (near * queries[..., None, None, :]).sum(-1) if pairs is None else (near * pairs[..., None]).sum((-3, -2))
    return found.to(keys.dtype if pairs is not None else queries.dtype)


def _multiply(windows: Windows, queries: Any, keys: Tensor, pairs: Any) -> Tensor:
    multiply = _by_gathering if arrays.under_functionalize() else _Product.apply
    return multiply(windows, queries, keys, pairs)


def _windows(axes: int, name: str, rows: Tensor, kernel_size: Any, dilation: Any) -> Windows:
    if not isinstance(rows, Tensor) or rows.ndim != axes + 3:
        found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise ValueError(f"{name} must be a tensor of (batch, heads, {axes} spatial axes, dim), got {found}")
    arrays.adopt(name, rows)
    lengths, (kernels, dilations, *_) = (
        tuple(rows.shape[2:-1]),
        check_windows(arrays, axes, kernel_size, dilation, 1, False),
    )
    check_fit(lengths, kernels, dilations)
    *_, rows_window, columns_window = [
        Window(*axis, 1, 0) for axis in [(1, 1, 1), *zip(lengths, kernels, dilations, strict=True)]
    ]
    return rows_window, columns_window


def _as_map(x: Tensor) -> Tensor:
    return x[:, :, None] if x.ndim == 4 else x


def scores(axes: int, query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Any, dilation: Any) -> Tensor:
    windows = _windows(axes, "query", query, kernel_size, dilation)
    if check_array(arrays, "key", key, query, "query").shape != query.shape:
        raise ValueError(f"key must have query's shape, {tuple(query.shape)}, got {tuple(key.shape)}")
    if rpb is not None:
        check_rpb(arrays, rpb, query, query.shape[1], tuple(window.kernel for window in windows[-axes:]))
    query, key, _ = arrays.autocast(query, key, key)
    pairs = _multiply(windows, _as_map(query), _as_map(key), None)
    if rpb is not None:
        rows, columns = (
            (_neighbors(w, key.device) - torch.arange(w.length, device=key.device)[:, None]) // w.dilation
            + w.kernel
            - 1
            for w in windows
        )
        table = rpb.reshape(len(rpb), -1, rpb.shape[-1]).to(pairs.dtype)
        pairs = pairs + table[:, rows[:, None, :, None], columns[None, :, None, :]]
    return pairs.reshape(*query.shape[:-1], windows[0].kernel * windows[1].kernel)


def weigh(axes: int, attn: Tensor, value: Tensor, kernel_size: Any, dilation: Any) -> Tensor:
    windows = _windows(axes, "value", value, kernel_size, dilation)
    kernels = windows[0].kernel, windows[1].kernel
    expected = (*value.shape[:-1], kernels[0] * kernels[1])
    if check_array(arrays, "attn", attn, value, "value").shape != expected:
        raise ValueError(f"attn must have one weight for each key of each window, {expected}, got {tuple(attn.shape)}")
    value = arrays.autocast(value, value, value)[0]
    return _multiply(windows, None, _as_map(value), _as_map(attn).unflatten(-1, kernels)).reshape(value.shape)
