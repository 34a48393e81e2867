"""Draw which keys each window option selects, by asking `neighborhood_attention` itself. It prints an SVG file."""

import math
from typing import Any

import numpy as np

import heedful

CELL, SIDE, GAP = 12, 13, 26
PANELS: list[dict[str, Any]] = [
    {"kernel_size": 5},
    {"kernel_size": 4},
    {"kernel_size": 3, "dilation": 2},
    {"kernel_size": 5, "stride": 3},
    {"kernel_size": 5, "causal": True},
]


def keys_seen(lengths: tuple[int, ...], options: dict[str, Any]) -> np.ndarray:
    """(*query, *key). With equal scores and one-hot values, each output is its query's window."""
    zeros, values = np.zeros((1, *lengths, 1, 1), np.float32), np.eye(math.prod(lengths), dtype=np.float32)
    out = heedful.neighborhood_attention(zeros, zeros, values.reshape(1, *lengths, 1, -1), **options)
    return out.reshape(lengths * 2) > 0


def grid(left: int, top: int, seen: np.ndarray, queries: list[tuple[int, int]]) -> list[str]:
    def cells(places: Any, colour: str) -> str:
        squares = "".join(f"M{left + x * CELL} {top + y * CELL}h{CELL - 1}v{CELL - 1}h{1 - CELL}z" for y, x in places)
        return f'<path fill="{colour}" d="{squares}"/>'

    return [cells(np.argwhere(~seen), "#e6e6e6"), cells(np.argwhere(seen), "#74a9d8"), cells(queries, "#b3401b")]


def picture() -> str:
    pitch, parts = SIDE * CELL + GAP, []
    for index, options in enumerate(PANELS):
        left, title = GAP + index * pitch, ", ".join(f"{name}={value}" for name, value in options.items())
        parts.append(f'<text x="{left}" y="18">{title}</text>')
        parts += grid(left, GAP, keys_seen((SIDE,), options), [(i, i) for i in range(SIDE)])
        windows, queries = keys_seen((SIDE, SIDE), options), [(0, 1), (8, 8)]
        parts += grid(left, GAP + pitch, windows[queries[0]] | windows[queries[1]], queries)
    size = f'viewBox="0 0 {len(PANELS) * pitch + GAP} {2 * pitch + GAP}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(picture())
