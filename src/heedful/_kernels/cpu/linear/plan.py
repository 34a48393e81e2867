"""The host's side of linear attention: from the arrays' layouts to results and jobs, and the last of the gradients."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from heedful._kernels.cpu.jobs import Numbers, operands, pack
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.launch import FLOPS_PER_LAUNCH, PLANS_KEPT, Launcher, Plan, launch
from heedful._kernels.cpu.layouts import Layout, Result, layout_key, layouts_of, result
from heedful._kernels.cpu.linear.job import CHUNK, KEYS, OUTPUTS, QUERIES, LinearJob
from heedful._kernels.cpu.target import padded
from heedful._kernels.linear_gradients import anchor_count, anchor_spacing, decay_gradient, state_gradients
from heedful._spec.arrays import Array, Arrays
from heedful._spec.linear import FEATURE_MAPS, LINEAR_ARRAYS, LinearCall

SWEEP = Kernel("heedful._kernels.cpu.linear.sweep", "linear_sweep")
STEP = Kernel("heedful._kernels.cpu.linear.step", "linear_step")

_STATE = "last_values", "last_totals", "last_peaks"
_SAVED = "out", "end_peaks", "stats", "d_out", "d_lse", "d_end_values", "d_end_totals"


def _job(call: LinearCall, arrays: Mapping[str, Layout | Result | None]) -> LinearJob:
    *batch, heads, q_length, dim = call.q.shape
    kv_heads, k_length, value_dim = call.v.shape[-3:]
    return LinearJob(
        batch_shape=Numbers(batch[::-1]),
        batch_axes=len(batch),
        heads=heads,
        group=heads // kv_heads,
        q_length=q_length,
        k_length=k_length,
        dim=dim,
        value_dim=value_dim,
        features=call.features,
        feature_map=FEATURE_MAPS.index(call.feature_map),
        causal=call.causal,
        normalize=call.normalize,
        spacing=anchor_spacing(q_length),
        norm_scale=dim**-0.5,
        projection_scale=dim**-0.25,
        log_features=math.log(call.features),
        **operands({**dict(zip(call._fields, call.arrays, strict=False)), **arrays}),
    )


def _step_flops(call: LinearCall) -> int:
    return 4 * call.features * (call.q.shape[-1] + call.v.shape[-1] + CHUNK)


def _segments(call: LinearCall) -> list[tuple[int, int]]:
    """The steps of a sweep, in pieces short enough for Python to act on Ctrl-C between them."""
    steps = call.q.shape[-2] + (0 if call.causal else call.k.shape[-2])
    size = CHUNK * (1 + int(FLOPS_PER_LAUNCH / (CHUNK * _step_flops(call))))
    return [(first, min(first + size, steps)) for first in range(0, max(steps, 1), size)]


def _state_results(call: LinearCall, wanted: bool) -> dict[str, Result | None]:
    shapes = call.state_shapes if wanted or len(_segments(call)) > 1 else (None,) * 3
    return {name: result(shape, "float32") if shape else None for name, shape in zip(_STATE, shapes, strict=True)}


def _plan(kernel: Kernel, call: LinearCall, job: LinearJob, sweeps: Sequence[int], results: Any, threads: int) -> Plan:
    segments = _segments(call)
    jobs = [pack(job._replace(sweep=sweep, first=first, end=end)) for sweep in sweeps for first, end in segments]
    # Moving the state through memory takes as long as several tokens' products.
    item_flops = (segments[0][1] + 4) * _step_flops(call)
    return Plan(kernel, list(results.values()), jobs, math.prod(call.q.shape[:-2]), item_flops, threads)


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(raw_layouts: tuple[Any, ...], scalars: tuple[Any, ...], threads: int, lse: bool, stats: bool) -> Plan:
    call = LinearCall._make((*layouts_of(raw_layouts), *scalars))
    rows = call.q.shape[:-1]
    results = {
        "out": result((*rows, call.v.shape[-1]), call.q.dtype, call.heads_last),
        "lse": result((*rows, 1), "float32") if lse else None,
        "stats": result((*rows, 2), "float32") if stats else None,
        **_state_results(call, call.with_state),
    }
    kernel = STEP if call.causal and rows[-1] == 1 else SWEEP
    return _plan(kernel, call, _job(call, results), [OUTPUTS], results, threads)


def forward(call: LinearCall, memory: Launcher, with_lse: bool, with_stats: bool) -> tuple[Array, ...]:
    """The output, `lse`, the new state's values, totals and peaks, and `stats`. Unwanted ones are None."""
    inputs = call.arrays
    plan = _plan_forward(layout_key(inputs, memory), call[LINEAR_ARRAYS:], memory.threads(), with_lse, with_stats)
    out, lse, stats, *state = launch(plan, memory, inputs)
    return out, lse, *(state if call.with_state else [None] * 3), stats


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    raw_layouts: tuple[Any, ...], scalars: tuple[Any, ...], threads: int, decay: bool, state: bool
) -> Plan:
    call = LinearCall._make((*layouts_of(raw_layouts[:LINEAR_ARRAYS]), *scalars))
    rows, key_rows = call.q.shape[:-1], (*call.q.shape[:-2], call.k.shape[-2])
    key_dtype = call.q.dtype if key_rows == call.k.shape[:-1] else "float32"
    anchors = anchor_count(rows[-1])
    checkpoint_shape = *rows[:-1], anchors * (call.v.shape[-1] + 2), padded(call.features)
    results = {
        **_state_results(call, state),
        "d_q": result(call.q.shape, call.q.dtype, call.heads_last),
        "d_k": result((*key_rows, call.k.shape[-1]), key_dtype, call.heads_last),
        "d_v": result((*key_rows, call.v.shape[-1]), key_dtype, call.heads_last),
        "q_shares": result((*rows, 1), "float32") if decay else None,
        "k_shares": result((*rows, 1), "float32") if decay else None,
        "checkpoints": result(checkpoint_shape, "float32") if decay else None,
        "anchors": result((*rows[:-1], anchors, 1), "float32") if decay else None,
    }
    saved = dict(zip(_SAVED, layouts_of(raw_layouts[LINEAR_ARRAYS:]), strict=True))
    return _plan(SWEEP, call, _job(call, {**saved, **results}), [QUERIES, KEYS], results, threads)


def _sum_groups(xp: Any, call: LinearCall, gradient: Array) -> Array:
    """From a gradient for each query head to one for each key/value head, in the same layout."""
    *batch, heads, length, dim = gradient.shape
    kv_heads = call.k.shape[-3]
    if heads == kv_heads:
        return gradient
    if call.heads_last:
        grouped = gradient.swapaxes(-2, -3).reshape((*batch, length, kv_heads, heads // kv_heads, dim))
        return xp.sum(grouped, axis=-2).swapaxes(-2, -3)
    return xp.sum(gradient.reshape((*batch, kv_heads, heads // kv_heads, length, dim)), axis=-3)


def backward(
    arrays: Arrays, call: LinearCall, memory: Launcher, saved: Sequence[Array], wanted: Sequence[bool]
) -> list[Array]:
    """Gradients for q, k and v, then for those of log_decay, values and totals that are `wanted` (None for the others).

    `saved` is out, the new peaks, stats, and the gradients of out, lse, the new values and the new totals.
    """
    xp, (out, end_peaks, stats, d_out, d_lse, *d_end) = arrays.xp, saved
    d_end = d_end if call.with_state else [None, None]
    end_peaks = end_peaks if call.feature_map == "favor" and any(part is not None for part in d_end) else None
    inputs, with_state = (*call.arrays, out, end_peaks, stats, d_out, d_lse, *d_end), call.values is not None
    plan = _plan_backward(layout_key(inputs, memory), call[LINEAR_ARRAYS:], memory.threads(), wanted[0], with_state)
    *d_state, d_q, d_k, d_v, q_shares, k_shares, _, anchors = launch(plan, memory, inputs)
    d_decay = decay_gradient(arrays, call, q_shares, k_shares, anchors) if wanted[0] else None
    d_state = state_gradients(arrays, call, d_state, wanted[1:])
    return [d_q, _sum_groups(xp, call, d_k), _sum_groups(xp, call, d_v), d_decay, *d_state]
