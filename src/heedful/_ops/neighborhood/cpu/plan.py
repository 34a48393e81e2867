"""The host's side of neighborhood attention: boxes, work items and jobs."""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from heedful._core.arrays import Array, Arrays
from heedful._core.operands import ArrayType
from heedful._core.operation import Wanted
from heedful._core.signature import Takes, gradients_in
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.plans import Plans, output_results, sum_copies, tangent_results
from heedful._cpu.runtime.programs import FLOPS_PER_LAUNCH, Program, Stage
from heedful._cpu.target import LANES, TARGET, padded
from heedful._ops.attention.cpu.job import AttentionJob, BackwardJob, ForwardJob, TangentJob
from heedful._ops.attention.cpu.plan import ITEMS_PER_THREAD, job_for
from heedful._ops.neighborhood.cpu.job import QUAD, Axis, MapJob
from heedful._ops.neighborhood.cpu.tilings import Tiling, choose_tiling, halo, longest_lattice
from heedful._ops.neighborhood.spec import SIGNATURE, NeighborhoodCall, Window

FORWARD = Kernel("heedful._ops.neighborhood.cpu.forward", "neighborhood_forward")
BACKWARD = Kernel("heedful._ops.neighborhood.cpu.backward", "neighborhood_backward")
QUADS_FORWARD = Kernel("heedful._ops.neighborhood.cpu.quads.forward", "neighborhood_quads_forward")
QUADS_BACKWARD = Kernel("heedful._ops.neighborhood.cpu.quads.backward", "neighborhood_quads_backward")
TANGENTS = Kernel("heedful._ops.neighborhood.cpu.forward_mode", "neighborhood_tangents")
HESSIAN = Kernel("heedful._ops.neighborhood.cpu.forward_mode", "neighborhood_hessian")

_DEEPEST_BOX = 64  # so that a halo is still in the cache when the next box needs it
_MOST_COPIES = 8
_QUADS_TAKE = Takes(SIGNATURE, "rpb lengths kernels dilations strides causal scale first_query first_key heads_last")


def _three_windows(call: NeighborhoodCall) -> tuple[Window, ...]:
    return (*call.windows, *[Window(1, 1, 1, 1, 0)] * 2)[:3]


def _tiling_for(call: NeighborhoodCall, may_use_quads: bool) -> Tiling:
    group, dims = call.q.shape[-3] // call.k.shape[-3], padded(call.q.shape[-1]) + padded(call.v.shape[-1])
    return choose_tiling(_three_windows(call), group, dims, may_use_quads and not _QUADS_TAKE.untaken(call))


def _quad_fields(windows: tuple[Window, ...], axes: list[Axis], group: int) -> dict[str, int]:
    depth, *others = (halo(window, axis.box) for window, axis in zip(windows, axes, strict=True))
    section, kernel = math.prod(others), windows[0].kernel
    return {
        "in_quads": True,
        "corner": sum((axis.kernel - 1) // 2 * axis.dilation * axis.token_step for axis in axes if not axis.causal),
        # A vector beyond the last key, and an odd number in all, so that the columns fall in different cache sets.
        "halo_slots": (ceil_div(depth * section, LANES) + 1 | 1) * LANES,
        "quad_slots": padded((kernel + QUAD - 1) * section),
        "bias_stride": padded((2 * (kernel + QUAD) - 3) * section + LANES),
        "members": axes[1].box * axes[2].box * group,
    }


class _Schedule(NamedTuple):
    map_job: MapJob
    chunk_tiles: int
    parts: int
    phases: int
    copies: int
    items: int
    item_flops: float


def _bands_that_meet(window: Window, band: int) -> int:
    """The most consecutive bands of which the first and the last may see the same key."""
    return min(1 + ceil_div(2 * window.kernel, band), ceil_div(longest_lattice(window), band))


def _schedule(call: NeighborhoodCall, tiling: Tiling, threads: int, backward: bool) -> _Schedule:
    """An item is a problem's *band* of the first axis. With too few bands, items share out each one's boxes; backward,
    only its lattices, which never meet.

    Backward, neighboring bands add to the same keys' gradients, so they run in different *phases*: usually two, for
    the even and the odd ones. If that would leave threads idle, they run together, and add to different *copies*.
    """
    in_map = _three_windows(call)
    windows = tuple(in_map[axis] for axis in tiling.order)
    problems, group = math.prod(call.k.shape[:-2]), call.q.shape[-3] // call.k.shape[-3]
    tile_rows, middle, last, keys = tiling[:4]
    section, places, dims = middle * last * group, longest_lattice(windows[0]), call.q.shape[-1] + call.v.shape[-1]
    keys += 0 if call.extra_keys is None else call.extra_keys.shape[-2]
    flops = (5 if backward else 2) * dims * keys * group * call.q.shape[-2]

    wanted = ceil_div(ITEMS_PER_THREAD * threads, max(problems, 1)) if threads > 1 else 1
    launches, whole_tiles = max(math.ceil(flops / FLOPS_PER_LAUNCH), 1), ceil_div(tile_rows, section)
    phases = 2 if backward and max(wanted, launches) > 1 else 1
    band = min(max(ceil_div(places, wanted * phases), windows[0].kernel * phases), ceil_div(places, launches))
    band = ceil_div(band, whole_tiles) * whole_tiles
    lattices, copies = math.prod(window.dilation for window in windows), 1
    if phases > 1:  # more than two only if a band had to be thin to fit in a launch
        phases = _bands_that_meet(windows[0], band)
    if backward and 0 < problems * lattices * ceil_div(places, band * phases) < threads:
        thin = max(
            ceil_div(places, threads // (problems * lattices)), ceil_div(2 * windows[0].kernel, _MOST_COPIES - 1)
        )
        if (thin := ceil_div(thin, whole_tiles) * whole_tiles) <= band:
            band, phases, copies = thin, 1, _bands_that_meet(windows[0], thin)
    bands = ceil_div(places, band * phases)
    boxes = 1 if backward else math.prod(map(ceil_div, map(longest_lattice, windows[1:]), (middle, last)))
    shares = min(ceil_div(wanted, bands), lattices * boxes)
    parts = bands * shares

    depth = min(TARGET.shape.cache_bytes // (4 * section * dims * (3 if backward else 1)), band)
    if call.q.shape[-2] > windows[0].length:
        depth = min(depth, _DEEPEST_BOX)
    if tiling.in_quads:  # they keep their whole halo, as rows and as columns, and backward its gradients
        section_bytes = 4 * dims * halo(windows[1], middle) * halo(windows[2], last) * (3 if backward else 2)
        depth = min(depth, _DEEPEST_BOX, max(2 * TARGET.shape.cache_bytes // section_bytes, windows[0].kernel))
    depth = max(depth // whole_tiles, 1) * whole_tiles
    axes = [
        Axis(
            *window,
            box,
            token_step=math.prod(later.length for later in in_map[index + 1 :]),
            entry_step=math.prod(2 * later.kernel - 1 for later in in_map[index + 1 :]),
        )
        for index, window, box in zip(tiling.order, windows, (depth, middle, last), strict=True)
    ]
    map_job = MapJob(
        axes=Numbers(itertools.chain(*axes)),
        axis_count=len(call.lengths),
        entries=0 if call.rpb is None else call.rpb.shape[-1],
        extra_count=0 if call.extra_keys is None else call.extra_keys.shape[-2],
        tile_rows=tile_rows,
        band=band,
        phases=phases,
        copies=copies,
        parts=parts,
        shares=shares,
        shared_boxes=0 if backward else lattices * boxes,
        **(_quad_fields(windows, axes, group) if tiling.in_quads else {}),
    )
    chunk_tiles = ceil_div(depth * section, tile_rows)
    return _Schedule(map_job, chunk_tiles, parts, phases, copies, problems * parts, flops / (parts * phases))


def _stages(kernel: Kernel, kind: type[AttentionJob], call: NeighborhoodCall, schedule: _Schedule) -> list[Stage]:
    job = job_for(kind, call.dense, chunk_tiles=schedule.chunk_tiles)
    phases = [job.replace(extension=schedule.map_job.replace(phase=phase)) for phase in range(schedule.phases)]
    return [Stage(kernel, phase, schedule.items, schedule.item_flops) for phase in phases]


def _plan_forward(call: NeighborhoodCall, wanted: Wanted, threads: int, facts: None) -> Program:
    tiling = _tiling_for(call, may_use_quads=True)
    schedule = _schedule(call, tiling, threads, backward=False)
    stages = _stages(QUADS_FORWARD if tiling.in_quads else FORWARD, ForwardJob, call, schedule)
    return Program(stages, output_results(SIGNATURE, call, wanted), threads)


def _plan_tangents(call: NeighborhoodCall, threads: int, facts: None) -> Program:
    schedule = _schedule(call, _tiling_for(call, may_use_quads=False), threads, backward=False)
    stages = _stages(TANGENTS, TangentJob, call, schedule)
    return Program(stages, tangent_results(SIGNATURE, call), threads)


def _plan_backward(
    call: NeighborhoodCall, saved: Collection[str], wanted: Wanted, threads: int, facts: None
) -> Program:
    is_second = "t_out" in saved
    tiling = _tiling_for(call, may_use_quads=not is_second)
    schedule = _schedule(call, tiling, threads, backward=True)

    def for_each_part(heads_like: ArrayType, source: ArrayType) -> Result:
        return result((*heads_like.shape[:-2], schedule.parts * source.shape[-2], source.shape[-1]), zeroed=True)

    key_rows = *call.k.shape[:-2], schedule.copies * call.k.shape[-2]
    results = {
        "d_q": result(call.q.shape, call.q.dtype, call.heads_last),
        "d_k": result((*key_rows, call.k.shape[-1]), "float32", call.heads_last, zeroed=True),
        "d_v": result((*key_rows, call.v.shape[-1]), "float32", call.heads_last, zeroed=True),
    }
    if "scales" in wanted:
        results["d_scales"] = result((*call.q.shape[:-1], 1))
    if "rpb" in wanted:
        results["d_rpb"] = for_each_part(call.q, call.rpb)
    if call.extra_keys is not None:
        results["d_extra_keys"] = for_each_part(call.k, call.extra_keys)
        results["d_extra_values"] = for_each_part(call.v, call.extra_values)
    kernel = HESSIAN if is_second else QUADS_BACKWARD if tiling.in_quads else BACKWARD
    return Program(_stages(kernel, TangentJob if is_second else BackwardJob, call, schedule), results, threads)


def _sum_parts(arrays: Arrays, call: NeighborhoodCall, results: dict[str, Array], wanted: Wanted) -> dict[str, Array]:
    gradients = gradients_in(results)
    for name in "k", "v":
        gradients[name] = sum_copies(arrays, gradients[name], call.k.shape[-2], call.heads_last)
    for name in {"extra_keys", "extra_values"}.intersection(wanted):
        gradients[name] = sum_copies(arrays, gradients[name], call.extra_keys.shape[-2])
    return gradients


PLANS = Plans(SIGNATURE, _plan_forward, _plan_backward, finish_gradients=_sum_parts, tangents=_plan_tangents)
