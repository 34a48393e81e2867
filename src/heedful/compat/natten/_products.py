"""The products within windows, with no copy of the keys for each window.

There are three sides: rows at the queries, rows at the keys, and a number for each pair in a window. Any two give the
third by a product, so each product's gradients are the other two. Every map has three axes here: rows are
(batch, heads, *map, dim), and pairs (batch, heads, *map, window).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._cpu.target import LANES
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._ops.neighborhood.spec import Window, key_range
from heedful._ops.windows.cpu.job import KEYS, PAIRS, QUERIES
from heedful._ops.windows.cpu.plan import SIDES, plan_product

Windows = tuple[Window, ...]
_RUN = 32


class _Integers:
    """What `key_range` needs of an array namespace, for plain integers: tracing cannot read a tensor's values."""

    minimum = staticmethod(min)

    @staticmethod
    def clip(value: int, min: int) -> int:
        return max(value, min)


def neighbors(window: Window, device: torch.device | str) -> Tensor:
    """(query, place in its window) -> key. A causal window that starts at the edge goes on past its query."""
    first = key_range(arrays.xp, window, torch.arange(window.length, device=device)[:, None])[0]
    return first + window.dilation * torch.arange(window.kernel, device=device)


def _on_kernels(wanted: int, windows: Windows, sides: list[Any]) -> Tensor:
    rows, given = sides[QUERIES if wanted == KEYS else KEYS], {}
    for index, side in enumerate(sides):
        if side is not None:
            spare, side = 0 if index == PAIRS else -side.shape[-1] % LANES, side.flatten(2, 4)
            side = pad(side, (0, spare)) if spare else side
            # The partners' rows are read again and again, and with gaps between them they would evict each other.
            is_partners = index == (QUERIES if wanted == KEYS else KEYS)
            given[SIDES[index]] = side.contiguous() if is_partners or side.stride(-1) != 1 else side
    found = TENSORS.launch(plan_product, given, wanted, windows)[SIDES[wanted]]
    return (found if wanted == PAIRS else found[..., : rows.shape[-1]].contiguous()).view(*rows.shape[:-1], -1)


def _runs(window: Window, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    """Slices of queries and of their keys, and where in the second each query's window is."""
    keys, step = neighbors(window, device), window.dilation
    for lattice in range(step):
        for start in range(lattice, window.length, _RUN * step):
            queries = slice(start, start + _RUN * step, step)
            first, last = (key_range(_Integers, window, x)[0] for x in (start, range(window.length)[queries][-1]))
            yield queries, slice(first, last + window.kernel * step, step), (keys[queries] - first) // step


def _by_bands(wanted: int, windows: Windows, sides: list[Any]) -> Tensor:
    """On any device. A run of queries along the last axis meets its keys in one product, whose band is the pairs."""
    rows, width = sides[QUERIES if wanted == KEYS else KEYS], windows[2].kernel
    shape = (*rows.shape[:-1], windows[0].kernel * windows[1].kernel * width) if wanted == PAIRS else rows.shape
    result, runs = rows.new_zeros(shape), list(_runs(windows[2], rows.device))
    firsts, seconds = (neighbors(window, rows.device) for window in windows[:2])
    for place, (i, j) in enumerate(itertools.product(range(windows[0].kernel), range(windows[1].kernel))):
        lines, slots = (
            (firsts[:, i, None] * len(seconds) + seconds[:, j]).flatten(),
            slice(place * width, (place + 1) * width),
        )
        shifted = (
            torch.zeros_like(rows) if wanted == KEYS else rows.flatten(2, 3).index_select(2, lines).view(rows.shape)
        )
        for queries, keys, band in runs:
            run, band = shifted[..., keys, :], band.expand(*rows.shape[:-2], -1, -1)
            if wanted == PAIRS:
                result[..., queries, slots] = (sides[QUERIES][..., queries, :] @ run.mT).gather(-1, band)
                continue
            dense = rows.new_zeros(*band.shape[:-1], run.shape[-2]).scatter_(
                -1, band, sides[PAIRS][..., queries, slots]
            )
            if wanted == QUERIES:
                result[..., queries, :] += dense @ run
            else:
                run += dense.mT @ rows[..., queries, :]
        if wanted == KEYS:
            result.flatten(2, 3).index_add_(2, lines, shifted.flatten(2, 3))
    return result


def _fits_kernels(given: list[Tensor]) -> bool:
    is_eager = not arrays.is_compiling() and arrays.is_plain_eager()
    return is_eager and all(is_cpu_memory(x) and x.dtype == torch.float32 and x.numel() for x in given)


class _Product(torch.autograd.Function):
    """Takes the windows and the three sides, with None for the one to compute."""

    generate_vmap_rule = True

    @staticmethod
    def forward(windows: Windows, queries: Any, keys: Any, pairs: Any) -> Tensor:
        first = keys if queries is None else queries
        dtype = torch.promote_types(first.dtype, torch.float32)
        with arrays.exact_arithmetic(first):
            sides = [side if side is None else side.to(dtype) for side in (queries, keys, pairs)]
            product = _on_kernels if _fits_kernels([side for side in sides if side is not None]) else _by_bands
            return product([side is None for side in sides].index(True), windows, sides).to(first.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.windows = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.shapes = [(output if side is None else side).shape for side in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sides = [gradient if side is None else side for side in ctx.saved_tensors]
        if [side.shape for side in sides] != ctx.shapes:  # the kernel trusts them
            raise RuntimeError("an input of a neighborhood's product was given other data before the backward pass")
        if private.is_batched_gradient(gradient):  # neither the kernel nor the bands' views take one
            return None, *_gradients_by_gathering(ctx.windows, ctx.saved_tensors, gradient)
        return None, *(
            _Product.apply(ctx.windows, *sides[:index], None, *sides[index + 1 :]) if needed else None
            for index, needed in enumerate(ctx.needs_input_grad[1:])
        )


def _by_gathering(windows: Windows, queries: Any, keys: Any, pairs: Any) -> Tensor:
    """The side that is None, from a copy of the keys for each window."""
    if keys is None:
        return _gradients_by_gathering(windows, (queries, torch.zeros_like(queries), None), pairs)[1]
    x, y, z = (neighbors(window, keys.device) for window in windows)
    places = x[:, None, None, :, None, None], y[:, None, None, :, None], z[:, None, None, :]
    near = keys.to(torch.promote_types(keys.dtype, torch.float32))[:, :, *places].flatten(-4, -2)
    with arrays.exact_arithmetic(keys):  # as products, which FLOP counters know
        left, right = (queries, near.mT) if pairs is None else (pairs, near)
        found = (left[..., None, :].to(near.dtype) @ right)[..., 0, :]
    return found.to(keys.dtype if pairs is not None else queries.dtype)


def _gradients_by_gathering(windows: Windows, sides: Sequence[Any], gradient: Tensor) -> list[Any]:
    """Of the two sides that are given, from that of the third."""
    given = {index: side for index, side in enumerate(sides) if side is not None}
    pull_back = torch.func.vjp(lambda given: _by_gathering(windows, *map(given.get, range(3))), given)[1]
    return list(map(pull_back(gradient)[0].get, range(3)))


def multiply(windows: Windows, queries: Any, keys: Tensor, pairs: Any) -> Tensor:
    product = _by_gathering if arrays.under_functionalize() or arrays.is_jit_tracing() else _Product.apply
    return product(windows, queries, keys, pairs)
