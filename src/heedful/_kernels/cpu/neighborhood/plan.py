"""The host's side of neighborhood attention: the shapes of boxes and tiles, work items and jobs."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from heedful._kernels.cpu.attention.plan import ITEMS_PER_THREAD, job_for
from heedful._kernels.cpu.jobs import Numbers, pack
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.launch import FLOPS_PER_LAUNCH, PLANS_KEPT, Launcher, Plan, launch
from heedful._kernels.cpu.layouts import Result, ceil_div, layout_key, layouts_of, result
from heedful._kernels.cpu.target import LANES, PANEL, TARGET
from heedful._spec.arrays import Array, Arrays
from heedful._spec.neighborhood import NEIGHBORHOOD_ARRAYS, NeighborhoodCall, Window

FORWARD = Kernel("heedful._kernels.cpu.neighborhood.forward", "neighborhood_forward")
BACKWARD = Kernel("heedful._kernels.cpu.neighborhood.backward", "neighborhood_backward")

# Rough costs, in units of one query against one key.
_STAGING_A_KEY, _BROADCASTING_A_KEY, _STARTING_A_TILE = 8, 1.5, 200
_ONE_VECTOR_TILE = 1.1 if TARGET.shape.heights[0] >= 8 else 1.3  # fewer sums cannot hide their additions' latency
_DEEPEST_BOX = 64  # so that a halo is still in the cache when the next box needs it


class Axis(NamedTuple):
    """A Window, and what the kernels need beside it."""

    length: int
    kernel: int
    dilation: int
    stride: int
    causal: int
    box: int  # queries
    token_step: int  # between neighbors in the map
    entry_step: int  # and in `rpb`


def _places(window: Window) -> int:
    """The length of the axis's longest lattice."""
    return ceil_div(window.length, window.dilation)


def _halo(window: Window, queries: int) -> int:
    """How many keys a run of queries can reach."""
    aligned = queries % window.stride == 0 or window.stride % queries == 0
    windows = ceil_div(queries, window.stride) + (0 if aligned else 1)
    return min(window.kernel + (windows - 1) * window.stride, _places(window))


@functools.lru_cache(PLANS_KEPT)
def _choose_tile(windows: tuple[Window, ...], group: int) -> tuple[int, int, int, int]:
    """The rows of a tile, its extent on the last two axes, and the keys that it reaches: whichever cost least."""
    first, *others = windows
    choices = []
    for extents in itertools.product(*(range(1, min(_places(window), PANEL) + 1) for window in others)):
        section = math.prod(extents) * group
        if math.prod(extents) > PANEL:
            continue
        reach = math.prod(map(_halo, others, extents))
        boxes = math.prod(map(ceil_div, map(_places, others), extents))
        for rows in range(LANES, PANEL + 1, LANES):
            straddles = rows % section != 0 and section % rows != 0
            keys = reach * _halo(first, ceil_div(rows, section) + straddles)
            tile_cost = (
                keys * (rows * (_ONE_VECTOR_TILE if rows == LANES else 1) + _BROADCASTING_A_KEY) + _STARTING_A_TILE
            )
            box_cost = ceil_div(_places(first) * section, rows) * tile_cost + _places(first) * reach * _STAGING_A_KEY
            choices.append((boxes * box_cost, rows, extents[0], extents[1], keys))
    return min(choices)[1:]


def _schedule(call: NeighborhoodCall, threads: int, backward: bool) -> tuple[dict[str, Any], int, float]:
    """The job's fields, the number of items, and an item's FLOPs.

    An item is a problem's *band* of the first axis. Backward, neighboring bands add to the same keys' gradients, so
    they run in different phases: usually two, for the even and the odd ones.
    """
    windows = (*call.windows, *[Window(1, 1, 1, 1, 0)] * 2)[:3]
    problems, group = math.prod(call.k.shape[:-2]), call.q.shape[-3] // call.k.shape[-3]
    tile_rows, middle, last, keys = _choose_tile(windows, group)
    section, places, dims = middle * last * group, _places(windows[0]), call.q.shape[-1] + call.v.shape[-1]
    keys += 0 if call.extra_keys is None else call.extra_keys.shape[-2]
    flops = (5 if backward else 2) * dims * keys * group * call.q.shape[-2]

    wanted = ceil_div(ITEMS_PER_THREAD * threads, max(problems, 1)) if threads > 1 else 1
    launches, whole_tiles = max(math.ceil(flops / FLOPS_PER_LAUNCH), 1), ceil_div(tile_rows, section)
    phases = 2 if backward and max(wanted, launches) > 1 else 1
    band = min(max(ceil_div(places, wanted * phases), windows[0].kernel * phases), ceil_div(places, launches))
    band = ceil_div(band, whole_tiles) * whole_tiles
    if phases > 1:  # more than two only if a band had to be thin to fit in a launch
        phases = min(1 + ceil_div(2 * windows[0].kernel, band), max(ceil_div(places, band), 2))
    parts = ceil_div(places, band * phases)

    depth = min(TARGET.shape.cache_bytes // (4 * section * dims * (3 if backward else 1)), band)
    if call.q.shape[-2] > windows[0].length:
        depth = min(depth, _DEEPEST_BOX)
    depth = max(depth // whole_tiles, 1) * whole_tiles
    axes = [
        Axis(
            *window,
            box,
            token_step=math.prod(later.length for later in windows[index + 1 :]),
            entry_step=math.prod(2 * later.kernel - 1 for later in windows[index + 1 :]),
        )
        for index, (window, box) in enumerate(zip(windows, (depth, middle, last), strict=True))
    ]
    fields = {
        "axes": Numbers(itertools.chain(*axes)),
        "axis_count": len(call.lengths),
        "entries": 0 if call.rpb is None else call.rpb.shape[-1],
        "extra_count": 0 if call.extra_keys is None else call.extra_keys.shape[-2],
        "tile_rows": tile_rows,
        "chunk_tiles": ceil_div(depth * section, tile_rows),
        "chunks": 1,
        "band": band,
        "phases": phases,
        "parts": parts,
    }
    return fields, problems * parts, flops / (parts * phases)


def _own_inputs(call: NeighborhoodCall) -> dict[str, Any]:
    return {"rpb": call.rpb, "extra_k": call.extra_keys, "extra_v": call.extra_values}


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(raw_layouts: tuple[Any, ...], scalars: tuple[Any, ...], threads: int, lse: bool, stats: bool) -> Plan:
    call = NeighborhoodCall._make((*layouts_of(raw_layouts), *scalars))
    rows, (schedule, items, item_flops) = call.q.shape[:-1], _schedule(call, threads, backward=False)
    results = {
        "out": result((*rows, call.v.shape[-1]), call.q.dtype, call.heads_last),
        "stats": result((*rows, 2), "float32") if stats else None,
        "lse": result((*rows, 1), "float32") if lse else None,
    }
    job = job_for(call.dense, {**results, **_own_inputs(call)}, **schedule)
    return Plan(FORWARD, list(results.values()), [pack(job)], items, item_flops, threads)


def forward(call: NeighborhoodCall, memory: Launcher, with_lse: bool, with_stats: bool) -> tuple[Array, Array, Array]:
    """The output, `lse` of shape (*batch, H, N, 1), and the `stats` that `backward` needs. Unwanted ones are None."""
    raw_layouts = layout_key(call.arrays, memory)
    plan = _plan_forward(raw_layouts, call[NEIGHBORHOOD_ARRAYS:], memory.threads(), with_lse, with_stats)
    out, stats, lse = launch(plan, memory, call.dense.arrays, [*_own_inputs(call).values()])
    return out, lse, stats


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    raw_layouts: tuple[Any, ...], scalars: tuple[Any, ...], threads: int, rpb: bool, scales: bool
) -> Plan:
    call = NeighborhoodCall._make((*layouts_of(raw_layouts[:NEIGHBORHOOD_ARRAYS]), *scalars))
    schedule, items, item_flops = _schedule(call, threads, backward=True)
    parts, extras = schedule["parts"], schedule["extra_count"]

    def for_each_part(like: Any, rows: int, columns: int) -> Result:
        return result((*like.shape[:-2], parts * rows, columns), "float32", zeroed=True)

    results = {
        "d_q": result(call.q.shape, call.q.dtype, call.heads_last),
        "d_k": result(call.k.shape, "float32", call.heads_last, zeroed=True),
        "d_v": result(call.v.shape, "float32", call.heads_last, zeroed=True),
        "d_scales": result((*call.q.shape[:-1], 1), "float32") if scales else None,
        "d_rpb": for_each_part(call.q, 1, schedule["entries"]) if rpb else None,
        "d_extra_k": call.extra_keys and for_each_part(call.k, extras, call.k.shape[-1]),
        "d_extra_v": call.extra_keys and for_each_part(call.v, extras, call.v.shape[-1]),
    }
    saved = dict(zip(("out", "stats", "d_out", "d_lse"), layouts_of(raw_layouts[NEIGHBORHOOD_ARRAYS:]), strict=True))
    job = job_for(call.dense, {**saved, **results, **_own_inputs(call)}, **schedule)
    jobs = [pack(job._replace(phase=phase)) for phase in range(job.phases)]
    return Plan(BACKWARD, list(results.values()), jobs, items, item_flops, threads)


def _sum_parts(xp: Any, gradient: Array, rows: int) -> Array:
    *heads, total, columns = gradient.shape
    return xp.sum(gradient.reshape((*heads, total // max(rows, 1), rows, columns)), axis=-3)


def backward(
    arrays: Arrays, call: NeighborhoodCall, memory: Launcher, saved: Sequence[Array], wanted: Sequence[bool]
) -> list[Array]:
    """Gradients for q, k and v, then for those of rpb, scales and the extras that are `wanted` (None for the others).

    `saved` is out, stats, d_out and d_lse. The caller sums each gradient to its input's shape and casts it.
    """
    raw_layouts = layout_key((*call.arrays, *saved), memory)
    plan = _plan_backward(raw_layouts, call[NEIGHBORHOOD_ARRAYS:], memory.threads(), wanted[0], wanted[1])
    results = launch(plan, memory, (*call.dense.arrays, *saved), [*_own_inputs(call).values()])
    d_q, d_k, d_v, d_scales, d_rpb, *d_extras = results
    d_extras = [
        _sum_parts(arrays.xp, gradient, call.extra_keys.shape[-2]) if needed else None
        for gradient, needed in zip(d_extras, wanted[2:], strict=True)
    ]
    return [d_q, d_k, d_v, d_rpb, d_scales, *d_extras]
