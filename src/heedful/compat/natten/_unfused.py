"""Scores and weighted sums as separate steps, on heads-first inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._core.checks import check_array
from heedful._frameworks.torch import arrays
from heedful._ops.neighborhood.options import check_fit, check_rpb, check_windows
from heedful._ops.neighborhood.spec import Window, key_range
from heedful.compat._autocast import without_autocast
from heedful.compat.natten._products import Windows, multiply, neighbors

_PERHAPS_HEADS_LAST = ". This function is heads-first, (batch, heads, *spatial, dim), unlike the fused ones"


def _windows(axes: int, name: str, rows: Tensor, kernel_size: Any, dilation: Any, is_causal: Any) -> Windows:
    """Three of them, of which the first may be trivial."""
    if not isinstance(rows, Tensor) or rows.ndim != axes + 3:
        found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise ValueError(f"{name} must be a tensor of (batch, heads, {axes} spatial axes, dim), got {found}")
    arrays.adopt(name, rows)
    lengths = arrays.with_fixed_lengths(rows, range(2, 2 + axes))[1]
    kernels, dilations, strides, causal = check_windows(
        arrays, axes, kernel_size, 1 if dilation is None else dilation, 1, is_causal or False
    )
    check_fit(lengths, kernels, dilations, _PERHAPS_HEADS_LAST)
    own = zip(lengths, kernels, dilations, strides, causal, strict=True)
    return tuple(Window(*axis) for axis in [*[(1, 1, 1, 1, 0)] * (3 - axes), *own])


def _as_map(x: Tensor) -> Tensor:
    return arrays.with_fixed_lengths(x, range(2, x.ndim - 1))[0][:, :, *[None] * (6 - x.ndim)]


def _offsets(window: Window, device: torch.device) -> Tensor:
    """(query, place in its window) -> how many dilations its key lies ahead."""
    return (neighbors(window, device) - torch.arange(window.length, device=device)[:, None]) // window.dilation


def _without_future(windows: Windows, pairs: Tensor, value: float) -> Tensor:
    if not any(window.causal for window in windows):
        return pairs
    x, y, z = (_offsets(window, pairs.device) * window.causal > 0 for window in windows)
    is_future = x[:, None, None, :, None, None] | y[:, None, None, :, None] | z[:, None, None, :]
    return pairs.masked_fill(is_future.flatten(3), value)


def _bias(windows: Windows, rpb: Tensor) -> Tensor:
    """(heads, *map, window). A query lies at one of a few places in its window, so it takes one of a few rows."""
    table, rows = (
        rpb.reshape(len(rpb), *[2 * window.kernel - 1 for window in windows]),
        rpb.new_zeros((), dtype=torch.int64),
    )
    for axis, window in enumerate(windows, 1):
        queries = torch.arange(window.length, device=rpb.device)
        first_entries = (key_range(arrays.xp, window, queries)[0] - queries) // window.dilation + window.kernel - 1
        table, rows = table.unfold(axis, window.kernel, 1), rows[..., None] * window.kernel + first_entries
    return table.flatten(4).flatten(1, 3).index_select(1, rows.flatten()).unflatten(1, rows.shape)


def _extra(name: str, extra: Any, rows: Tensor) -> Tensor:
    expected = *rows.shape[:2], "n", rows.shape[-1]
    if check_array(arrays, name, extra, rows).ndim != 4 or (*extra.shape[:2], "n", extra.shape[-1]) != expected:
        raise ValueError(f"{name} must be (batch, heads, n, dim) = {expected}, got {tuple(extra.shape)}")
    return extra


@without_autocast
def scores(
    axes: int, query: Tensor, key: Tensor, rpb: Tensor | None, window: tuple[Any, ...], extra: Any = None
) -> Tensor:
    """`window` is the kernel size, the dilation and the causal flags. The scores of the `extra` keys come last."""
    windows = _windows(axes, "query", query, *window)
    if check_array(arrays, "key", key, query, "query").shape != query.shape:
        raise ValueError(f"key must have query's shape, {tuple(query.shape)}, got {tuple(key.shape)}")
    if rpb is not None:
        check_rpb(arrays, rpb, query, query.shape[1], tuple(window.kernel for window in windows[-axes:]))
    pairs = multiply(windows, _as_map(query), _as_map(key), None)
    if rpb is not None:
        is_ours = not (
            arrays.is_compiling()
            or arrays.under_transform()
            or arrays.is_jit_tracing()
            or arrays.requires_gradient(pairs)
            or arrays.requires_gradient(rpb)
        )
        pairs = (Tensor.add_ if is_ours else Tensor.add)(pairs, _bias(windows, rpb.to(pairs.dtype)))
    pairs = _without_future(windows, pairs, -math.inf).reshape(*query.shape[:-1], pairs.shape[-1])
    if extra is None:
        return pairs
    beside = query.flatten(2, -2) @ _extra("additional_keys", extra, query).mT
    return torch.cat([pairs, beside.unflatten(2, query.shape[2:-1])], -1)


@without_autocast
def weigh(axes: int, attn: Tensor, value: Tensor, window: tuple[Any, ...], extra: Any = None) -> Tensor:
    windows = _windows(axes, "value", value, *window)
    size = math.prod([each.kernel for each in windows])
    expected = *value.shape[:-1], size + (0 if extra is None else _extra("additional_values", extra, value).shape[2])
    if check_array(arrays, "attn", attn, value, "value").shape != expected:
        raise ValueError(f"attn must have one weight for each key of each window, {expected}, got {tuple(attn.shape)}")
    pairs = _without_future(windows, _as_map(attn if extra is None else attn[..., :size]), 0.0)
    out = multiply(windows, None, _as_map(value), pairs).reshape(value.shape)
    return out if extra is None else out + (attn[..., size:].flatten(2, -2).to(extra.dtype) @ extra).view(value.shape)
