"""Choosing between the two kinds of kernel, and the section of their boxes, by a rough model of the cost."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from heedful._core.strides import ceil_div
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.target import LANES, PANEL, TARGET, padded
from heedful._ops.neighborhood.cpu.job import QUAD
from heedful._ops.neighborhood.spec import Window

# In units of one query against one key.
_STAGING_A_KEY, _BROADCASTING_A_KEY, _STARTING_A_TILE = 8, 1.5, 200
_ONE_VECTOR_TILE = 1.1 if TARGET.shape.heights[0] >= 8 else 1.3  # fewer sums cannot hide their additions' latency
_TRANSPOSING_A_KEY, _STARTING_A_QUAD, _PAIR_IN_A_QUAD = 3, 60, 1.2
_QUAD_TILE_ROWS = 16
_MOST_QUAD_FLOATS = TARGET.shape.cache_bytes // 16  # in a quad's keys and values, which only four queries share


class Tiling(NamedTuple):
    rows: int  # of a tile
    middle: int  # a box's extents on its second and third axes
    last: int
    keys: int  # that a query is multiplied by
    in_quads: bool = False
    order: tuple[int, ...] = (0, 1, 2)  # the map's axes, as a box takes them


def longest_lattice(window: Window) -> int:
    return ceil_div(window.length, window.dilation)


def halo(window: Window, queries: int) -> int:
    """How many keys a run of queries can reach."""
    aligned = queries % window.stride == 0 or window.stride % queries == 0
    windows = ceil_div(queries, window.stride) + (0 if aligned else 1)
    return min(window.kernel + (windows - 1) * window.stride, longest_lattice(window))


def _sections(others: list[Window], most: int) -> Iterator[tuple[int, int, int, int]]:
    """Each with up to `most` queries: its two extents, the keys that it reaches, and the boxes that cover a lattice."""
    for extents in itertools.product(*(range(1, min(longest_lattice(window), most) + 1) for window in others)):
        if math.prod(extents) <= most:
            boxes = math.prod(map(ceil_div, map(longest_lattice, others), extents))
            yield extents[0], extents[1], math.prod(map(halo, others, extents)), boxes


def _places_seen(first: Window, rows: int, members: int) -> int:
    """On the first axis, by this many consecutive rows of a box that has `members` rows for each place."""
    straddles = rows % members != 0 and members % rows != 0
    return halo(first, ceil_div(rows, members) + straddles)


def _in_tiles(windows: tuple[Window, ...], group: int) -> Iterator[tuple[float, Tiling]]:
    first, *others = windows
    for middle, last, reach, boxes in _sections(others, PANEL):
        places, members = longest_lattice(first), middle * last * group
        for rows in range(LANES, PANEL + 1, LANES):
            keys, lanes = reach * _places_seen(first, rows, members), rows * (_ONE_VECTOR_TILE if rows == LANES else 1)
            tile_cost = keys * (lanes + _BROADCASTING_A_KEY) + _STARTING_A_TILE
            box_cost = ceil_div(places * members, rows) * tile_cost + places * reach * _STAGING_A_KEY
            yield boxes * box_cost, Tiling(rows, middle, last, keys)


def _in_quads(windows: tuple[Window, ...], group: int, dims: int) -> Iterator[tuple[float, Tiling]]:
    """Their boxes lie along the longest axis, and of two, along the one whose tokens lie closer."""
    longest = max(range(3), key=lambda axis: (longest_lattice(windows[axis]), windows[axis].length > 1, axis))
    order = longest, *(axis for axis in range(3) if axis != longest)
    first, *others = (windows[axis] for axis in order)
    for middle, last, reach, boxes in _sections(others, QUAD // group):
        places, members = longest_lattice(first), middle * last * group
        keys = reach * _places_seen(first, QUAD, members)
        quad_cost = QUAD * (keys + padded(keys)) / 2 * _PAIR_IN_A_QUAD + _STARTING_A_QUAD
        staging = places * (reach * _TRANSPOSING_A_KEY + middle * last * _STAGING_A_KEY)
        if keys * dims <= _MOST_QUAD_FLOATS:
            cost = boxes * (ceil_div(places * members, QUAD) * quad_cost + staging)
            yield cost, Tiling(_QUAD_TILE_ROWS, middle, last, keys, True, order)


@functools.lru_cache(PROGRAMS_KEPT)
def choose_tiling(windows: tuple[Window, ...], group: int, dims: int, may_use_quads: bool) -> Tiling:
    """For three axes. `dims` is the length of a key and a value together."""
    with_quads = may_use_quads and all(window.stride == 1 for window in windows)
    return min([*_in_tiles(windows, group), *(_in_quads(windows, group, dims) if with_quads else ())])[1]
