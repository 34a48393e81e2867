"""The host's side of neighborhood attention: the shapes of boxes and tiles, work items and jobs."""

import functools
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from heedful._core.arrays import Array, Arrays
from heedful._core.operands import ArrayType
from heedful._core.operation import Wanted
from heedful._core.signature import gradients_in
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.plans import Plans, output_results, tangent_results
from heedful._cpu.runtime.programs import FLOPS_PER_LAUNCH, Program, Stage
from heedful._cpu.target import LANES, PANEL, TARGET
from heedful._ops.attention.cpu.job import AttentionJob, BackwardJob, ForwardJob, TangentJob
from heedful._ops.attention.cpu.plan import ITEMS_PER_THREAD, job_for
from heedful._ops.neighborhood.cpu.job import Axis, MapJob
from heedful._ops.neighborhood.spec import SIGNATURE, NeighborhoodCall, Window

FORWARD = Kernel("heedful._ops.neighborhood.cpu.forward", "neighborhood_forward")
BACKWARD = Kernel("heedful._ops.neighborhood.cpu.backward", "neighborhood_backward")
TANGENTS = Kernel("heedful._ops.neighborhood.cpu.forward_mode", "neighborhood_tangents")
HESSIAN = Kernel("heedful._ops.neighborhood.cpu.forward_mode", "neighborhood_hessian")

# Rough costs, in units of one query against one key.
_STAGING_A_KEY, _BROADCASTING_A_KEY, _STARTING_A_TILE = 8, 1.5, 200
_ONE_VECTOR_TILE = 1.1 if TARGET.shape.heights[0] >= 8 else 1.3  # fewer sums cannot hide their additions' latency
_DEEPEST_BOX = 64  # so that a halo is still in the cache when the next box needs it


def _places(window: Window) -> int:
    """The length of the axis's longest lattice."""
    return ceil_div(window.length, window.dilation)


def _halo(window: Window, queries: int) -> int:
    """How many keys a run of queries can reach."""
    aligned = queries % window.stride == 0 or window.stride % queries == 0
    windows = ceil_div(queries, window.stride) + (0 if aligned else 1)
    return min(window.kernel + (windows - 1) * window.stride, _places(window))


@functools.lru_cache(PROGRAMS_KEPT)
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


class _Schedule(NamedTuple):
    map_job: MapJob
    chunk_tiles: int
    parts: int
    phases: int
    items: int
    item_flops: float


def _schedule(call: NeighborhoodCall, threads: int, backward: bool) -> _Schedule:
    """An item is a problem's *band* of the first axis. Backward, neighboring bands add to the same keys' gradients, so
    they run in different phases: usually two, for the even and the odd ones. With too few bands, items share out
    each one's boxes; backward, only its lattices, which never meet.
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
    bands, lattices = ceil_div(places, band * phases), math.prod(window.dilation for window in windows)
    boxes = 1 if backward else math.prod(map(ceil_div, map(_places, windows[1:]), (middle, last)))
    shares = min(ceil_div(wanted, bands), lattices * boxes)
    parts = bands * shares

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
    map_job = MapJob(
        axes=Numbers(itertools.chain(*axes)),
        axis_count=len(call.lengths),
        entries=0 if call.rpb is None else call.rpb.shape[-1],
        extra_count=0 if call.extra_keys is None else call.extra_keys.shape[-2],
        tile_rows=tile_rows,
        band=band,
        phases=phases,
        parts=parts,
        shares=shares,
        shares_boxes=not backward,
    )
    chunk_tiles = ceil_div(depth * section, tile_rows)
    return _Schedule(map_job, chunk_tiles, parts, phases, problems * parts, flops / (parts * phases))


def _stages(kernel: Kernel, kind: type[AttentionJob], call: NeighborhoodCall, schedule: _Schedule) -> list[Stage]:
    job = job_for(kind, call.dense, chunk_tiles=schedule.chunk_tiles)
    phases = [job.replace(extension=schedule.map_job.replace(phase=phase)) for phase in range(schedule.phases)]
    return [Stage(kernel, phase, schedule.items, schedule.item_flops) for phase in phases]


def _plan_forward(call: NeighborhoodCall, wanted: Wanted, threads: int, facts: None) -> Program:
    stages = _stages(FORWARD, ForwardJob, call, _schedule(call, threads, backward=False))
    return Program(stages, output_results(SIGNATURE, call, wanted), threads)


def _plan_tangents(call: NeighborhoodCall, threads: int, facts: None) -> Program:
    stages = _stages(TANGENTS, TangentJob, call, _schedule(call, threads, backward=False))
    return Program(stages, tangent_results(SIGNATURE, call), threads)


def _plan_backward(
    call: NeighborhoodCall, saved: Collection[str], wanted: Wanted, threads: int, facts: None
) -> Program:
    schedule = _schedule(call, threads, backward=True)

    def for_each_part(heads_like: ArrayType, source: ArrayType) -> Result:
        return result((*heads_like.shape[:-2], schedule.parts * source.shape[-2], source.shape[-1]), zeroed=True)

    results = {
        "d_q": result(call.q.shape, call.q.dtype, call.heads_last),
        "d_k": result(call.k.shape, "float32", call.heads_last, zeroed=True),
        "d_v": result(call.v.shape, "float32", call.heads_last, zeroed=True),
    }
    if "scales" in wanted:
        results["d_scales"] = result((*call.q.shape[:-1], 1))
    if "rpb" in wanted:
        results["d_rpb"] = for_each_part(call.q, call.rpb)
    if call.extra_keys is not None:
        results["d_extra_keys"] = for_each_part(call.k, call.extra_keys)
        results["d_extra_values"] = for_each_part(call.v, call.extra_values)
    kernel, kind = (HESSIAN, TangentJob) if "t_out" in saved else (BACKWARD, BackwardJob)
    return Program(_stages(kernel, kind, call, schedule), results, threads)


def _sum_parts(arrays: Arrays, call: NeighborhoodCall, results: dict[str, Array], wanted: Wanted) -> dict[str, Array]:
    gradients = gradients_in(results)
    for name in [name for name in ("extra_keys", "extra_values") if name in wanted]:
        (*heads, total, columns), rows = gradients[name].shape, call.extra_keys.shape[-2]
        gradients[name] = arrays.xp.sum(
            gradients[name].reshape((*heads, total // max(rows, 1), rows, columns)), axis=-3
        )
    return gradients


PLANS = Plans(SIGNATURE, _plan_forward, _plan_backward, finish_gradients=_sum_parts, tangents=_plan_tangents)
