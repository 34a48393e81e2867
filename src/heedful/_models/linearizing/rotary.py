"""Undoing rotary positions. A feature map that has seen no positions holds at any length."""

from collections.abc import Sequence

import torch
from torch import Tensor

# By name: whether the two features of a pair are neighbours, and where a table of cosines has each pair's.
LAYOUTS = {
    "halves": (False, "first half"),
    "halves, short table": (False, "all"),
    "neighbours": (True, "every other"),
    "neighbours, table in halves": (True, "first half"),
}


def _of_each_pair(table: Tensor, where: str) -> Tensor:
    table = table[..., ::2] if where == "every other" else table
    return (table[..., : table.shape[-1] // 2] if where == "first half" else table).unsqueeze(1)


def turned(x: Tensor, tables: Sequence[Tensor], layout: str, is_backwards: bool = False) -> Tensor:
    """Of (batch, heads, length, size), by the model's cosines and sines."""
    are_neighbours, where = LAYOUTS[layout]
    cos, sin = (_of_each_pair(table, where) for table in tables)
    pairs, sin = cos.shape[-1], -sin if is_backwards else sin
    part, rest = x[..., : 2 * pairs], [x[..., 2 * pairs :]] * (2 * pairs < x.shape[-1])
    a, b = (part[..., ::2], part[..., 1::2]) if are_neighbours else (part[..., :pairs], part[..., pairs:])
    halves = [a * cos - b * sin, b * cos + a * sin]
    return torch.cat([*([torch.stack(halves, -1).flatten(-2)] if are_neighbours else halves), *rest], -1)


def are_tables(given: object) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and all(isinstance(x, Tensor) and x.ndim == 3 for x in given)


def layout_of(before: Sequence[Tensor], after: Sequence[Tensor], tables: Sequence[Tensor]) -> str | None:
    """The one that has turned these tensors, if any has."""
    for layout, (_, where) in LAYOUTS.items():
        fits = 2 * _of_each_pair(tables[0], where).shape[-1] <= before[0].shape[-1] and tables[0].shape[-1] % 2 == 0
        errors = ((turned(x, tables, layout) - y).norm() / y.norm() for x, y in zip(before, after, strict=True))
        if fits and all(error < 0.02 for error in errors):
            return layout
    return None
