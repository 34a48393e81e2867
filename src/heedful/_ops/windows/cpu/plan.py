"""The host's side of a window's products."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from heedful._core.operands import ArrayType
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Program, Stage
from heedful._ops.neighborhood.spec import Window, key_range
from heedful._ops.windows.cpu.job import KEYS, PAIRS, Axis, WindowsJob

PRODUCTS = Kernel("heedful._ops.windows.cpu.products", "window_products")
SIDES = "queries", "keys", "pairs"
_PART_TOKENS = 128


def _positions(window: Window, of_keys: bool) -> Any:
    """Their Position records, as the rows of an array."""
    positions, step = np.arange(window.length), window.dilation
    first_keys = key_range(np, window, positions)[0]
    table = np.stack([first_keys, np.full_like(positions, window.kernel), first_keys // step], 1)
    for lattice in range(step if of_keys else 0):  # within one, the windows start in order
        starts, keys = first_keys[lattice::step], positions[lattice::step]
        first, end = starts.searchsorted(keys - (window.kernel - 1) * step), starts.searchsorted(keys, "right")
        table[lattice::step, 0], table[lattice::step, 1] = lattice + first * step, end - first
    return table


def plan_product(given: Mapping[str, ArrayType], threads: int, wanted: int, windows: tuple[Window, ...]) -> Program:
    """For three axes. The caller has checked the two given sides against them."""
    batch, heads, tokens, dim = given["queries" if wanted == KEYS else "keys"].shape
    tables, window = [_positions(each, wanted == KEYS) for each in windows], math.prod(each.kernel for each in windows)
    axes = [
        Axis(
            *each[:3],
            token_step=math.prod(later.length for later in windows[index + 1 :]),
            slot_step=math.prod(later.kernel for later in windows[index + 1 :]),
            table=sum(table.size for table in tables[:index]),
        )
        for index, each in enumerate(windows)
    ]
    parts = ceil_div(tokens, _PART_TOKENS)
    job = WindowsJob(
        wanted=wanted,
        heads=heads,
        tokens=tokens,
        dim=dim,
        window=window,
        most_partners=math.prod(int(table[:, 1].max()) for table in tables),
        axes=Numbers(itertools.chain(*axes)),
        tables=Numbers(np.concatenate(tables).ravel().tolist()),
        parts=parts,
    )
    stage = Stage(PRODUCTS, job, batch * heads * parts, 6 * tokens / parts * window * dim)
    return Program(
        [stage], {SIDES[wanted]: result((batch, heads, tokens, window if wanted == PAIRS else dim))}, threads
    )
