"""The host's side of neighborhood attention: the boxes' shapes, and the launches."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton.language as tl
from torch import Tensor

from heedful._core.operation import Wanted
from heedful._core.signature import gradients_in
from heedful._core.strides import ceil_div
from heedful._gpu.launch import Tiling, launch
from heedful._gpu.operands import allocate
from heedful._ops.attention.triton import plan as exact
from heedful._ops.attention.triton import tilings
from heedful._ops.attention.triton.backward import attention_backward_keys, attention_backward_queries
from heedful._ops.attention.triton.forward import attention_forward
from heedful._ops.attention.triton.gradients import RPB_COPIES
from heedful._ops.attention.triton.job import EDGE, EXTRA, WHOLE, AttentionJob
from heedful._ops.neighborhood.spec import NeighborhoodCall, Window
from heedful._ops.neighborhood.triton.boxes import Axis
from heedful._ops.neighborhood.triton.samples import checked_sample as checked_sample
from heedful._ops.neighborhood.triton.samples import timed_sample as timed_sample

_MOST_KEYS_OF_SMALL_WINDOW = 512
_ONE_WARP = Tiling(16, 32, 1, 2)  # it computes the fewest hidden pairs, but reads each key most often
_KERNELS = {
    tilings.FORWARD: attention_forward,
    tilings.QUERIES: attention_backward_queries,
    tilings.KEYS: attention_backward_keys,
}


def _boxes(lanes: int, axes: int) -> Iterator[tuple[int, ...]]:
    sides = [1 << power for power in range(lanes.bit_length())]
    return (box for box in itertools.product(sides, repeat=axes) if math.prod(box) == lanes)


def _apart(window: Window, own: int) -> int:
    """How far the window of a tile's last query may lie from that of its first."""
    return (ceil_div(own, window.stride) - (own % window.stride == 0 or window.stride % own == 0)) * window.stride


def _steps(window: Window, own: int, other: int) -> int:
    """Of all the tiles along one axis of a lattice."""
    count = ceil_div(window.length, window.dilation)
    return ceil_div(count, own) * ceil_div(min(_apart(window, own) + window.kernel, count), other)


@functools.lru_cache(256)
def _axes(windows: tuple[Window, ...], own_lanes: int, other_lanes: int) -> tuple[Axis, ...]:
    """With the pair of boxes that covers the halos in the fewest steps. The last axis comes first, here and there."""
    pairs = itertools.product(_boxes(own_lanes, len(windows)), _boxes(other_lanes, len(windows)))
    own, other = min(pairs, key=lambda pair: (math.prod(map(_steps, windows, *pair)), -pair[1][0]))
    axes = []
    for index, (length, *rule) in enumerate(windows):
        inner, dilation = windows[:index], windows[index].dilation
        entry_step = math.prod(2 * window.kernel - 1 for window in inner)
        boxes = own[index], math.prod(own[:index]), other[index], math.prod(other[:index])
        tiles = dilation * ceil_div(ceil_div(length, dilation), own[index])
        token_step = math.prod(window.length for window in inner) if inner else tl.constexpr(1)
        axes.append(Axis(length, token_step, tiles, *map(tl.constexpr, (*rule, entry_step, *boxes))))
    return tuple(axes)


def _job_for(call: NeighborhoodCall) -> AttentionJob:
    job = exact.job_for(call.dense, has_rpb=call.rpb is not None)
    return exact.with_tensors(job, rpb=call.rpb)


def _candidates(call: NeighborhoodCall, job: AttentionJob, kernel: int) -> Sequence[Tiling]:
    """Most of a large tile's halo is hidden from each query of a small window, so those take smaller tiles."""
    usual = exact.tilings_of(job, kernel)[0]
    if math.prod(call.kernels) > _MOST_KEYS_OF_SMALL_WINDOW or usual.own <= 64:
        return (usual,)
    return Tiling(64, usual.other, 4, min(usual.stages, 2)), usual, _ONE_WARP


def _run(call: NeighborhoodCall, job: AttentionJob, kernel: int) -> None:
    job, start = job._replace(axes=()), functools.partial(_start, call, job, kernel)
    walk = call.kernels, call.dilations, call.strides, call.causal
    start(exact.best_tiling(job, kernel, walk, _candidates(call, job, kernel), start))


def _start(call: NeighborhoodCall, job: AttentionJob, kernel: int, tiling: Tiling) -> None:
    windows = tuple(reversed(call.windows))
    axes = _axes(windows, tiling.own, tiling.other)
    has_whole_blocks = all(
        window.kernel - _apart(window, axis.own.value) >= axis.other.value
        for window, axis in zip(windows, axes, strict=True)
    )
    tiles = math.prod(axis.tiles for axis in axes) * (1 if kernel == tilings.KEYS else job.group.value)
    job = job._replace(axes=axes, tiles=tiles, own=tl.constexpr(tiling.own), other=tl.constexpr(tiling.other))
    if call.extra_keys is not None and kernel != tilings.KEYS:
        job = exact.with_tensors(job, extra_keys=call.extra_keys, extra_values=call.extra_values)
        job = job._replace(extra_count=call.extra_keys.shape[-2], last_phase=EXTRA)
    launch(
        _KERNELS[kernel], job._replace(first_phase=WHOLE if has_whole_blocks else EDGE), exact.programs_of(job), tiling
    )


def forward(call: NeighborhoodCall, wanted: Wanted) -> dict[str, Any]:
    results = exact.forward_results(call.dense, wanted)
    _run(call, exact.with_tensors(_job_for(call), **results), tilings.FORWARD)
    return results


def _extras_gradients(call: NeighborhoodCall, job: AttentionJob) -> dict[str, Tensor]:
    """Every query sees them, so they take the walk of exact attention."""
    k, v = (x.expand(*call.k.shape[:-2], *x.shape[-2:]) for x in (call.extra_keys, call.extra_values))
    d_k, d_v = (allocate(x, x.shape) for x in (k, v))
    job = exact.with_tensors(job, k=k, v=v, d_k=d_k, d_v=d_v, key_mask=None, rpb=None)
    exact.differentiate_keys(job._replace(k_length=k.shape[-2], first_key=(job.first_key or 0) + job.k_length))
    return {"extra_keys": d_k, "extra_values": d_v}


def backward(call: NeighborhoodCall, saved: Mapping[str, Tensor], wanted: Wanted) -> dict[str, Any]:
    job = exact.with_saved(_job_for(call), saved)
    results = exact.gradient_results(call.dense, job, "scales" in wanted) | {"d_rpb": None}
    if "rpb" in wanted:
        exact.check_order_is_free("rpb")
        results["d_rpb"] = allocate(call.q, (*call.rpb.shape[:-2], RPB_COPIES.value, call.rpb.shape[-1]), fill=0)
    job = exact.with_tensors(job, **results)
    _run(call, job, tilings.QUERIES)
    _run(call, job, tilings.KEYS)
    wants_extras = "extra_keys" in wanted or "extra_values" in wanted
    return gradients_in(results) | (_extras_gradients(call, job) if wants_extras else {})
