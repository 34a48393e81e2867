"""The host's side of linear attention: from a call's types to results and jobs, and the last of the gradients."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.plans import Plans, output_results, tangent_results
from heedful._cpu.runtime.programs import FLOPS_PER_LAUNCH, Program, Stage
from heedful._cpu.target import padded
from heedful._ops.linear.cpu.job import CHUNK, KEYS, OUTPUTS, QUERIES, LinearJob, TangentJob
from heedful._ops.linear.gradients import anchor_count, anchor_spacing, decay_gradient, state_gradients
from heedful._ops.linear.spec import FEATURE_MAPS, SIGNATURE, STATE, LinearCall

SWEEP = Kernel("heedful._ops.linear.cpu.sweep", "linear_sweep")
STEP = Kernel("heedful._ops.linear.cpu.step", "linear_step")
TANGENTS = Kernel("heedful._ops.linear.cpu.tangents", "linear_tangents")

_LEAST_PIECE = 4 * CHUNK
_SUMMARY_COST = 0.4  # of a step that also serves its reader
_LAST_STATE = tuple(f"last_{name}" for name in STATE)


def _job(call: LinearCall, **names: str) -> LinearJob:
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
        **names,
    )


def _step_flops(call: LinearCall) -> int:
    return 4 * call.features * (call.q.shape[-1] + call.v.shape[-1] + CHUNK)


def _segments(call: LinearCall, pieces: int) -> list[tuple[int, int]]:
    """The steps of a sweep, in runs short enough for Python to act on Ctrl-C between them."""
    steps = call.q.shape[-2] + (0 if call.causal else call.k.shape[-2])
    count = max(ceil_div(steps, pieces * CHUNK * (1 + int(FLOPS_PER_LAUNCH / (CHUNK * _step_flops(call))))), 1)
    return list(itertools.pairwise(_cuts(0, steps, [1.0] * count)))


def _cuts(first: int, end: int, shares: Sequence[float]) -> list[int]:
    """At whole chunks."""
    inner = itertools.accumulate(share / sum(shares) * (end - first) for share in shares[:-1])
    return [first, *(first + int(steps) // CHUNK * CHUNK for steps in inner), end]


def _pieces(call: LinearCall, threads: int) -> int:
    heads, length = math.prod(call.q.shape[:-2]), max(call.q.shape[-2], call.k.shape[-2])
    return max(min(threads // max(heads, 1), length // _LEAST_PIECE), 1)


def _scratch(call: LinearCall, pieces: int, needs_state: bool) -> dict[str, Result]:
    shapes = call.state_shapes if needs_state else ()
    results = {name: result(shape) for name, shape in zip(_LAST_STATE, shapes, strict=False) if shape}
    if pieces > 1:
        results["summaries"] = result((*call.q.shape[:-2], pieces * (call.v.shape[-1] + 3), padded(call.features)))
    return results


def _segment_jobs(call: LinearCall, job: LinearJob, first: int, end: int, pieces: int) -> list[LinearJob]:
    if pieces == 1:
        return [job.replace(cuts=Numbers((first, end)))]
    if call.causal:
        cuts = _cuts(first, end, [_SUMMARY_COST] + [1.0] * pieces)
        stages = cuts[:-1], cuts[1:]
    else:
        sources = (call.q if job.contents["sweep"] == KEYS else call.k).shape[-2]
        middle = min(max(sources, first), end)
        stages = _cuts(first, middle, [1.0] * pieces), _cuts(middle, end, [1.0] * pieces)
    return [job.replace(cuts=Numbers(cuts), pieces=pieces, joins=bool(index)) for index, cuts in enumerate(stages)]


def _stages(kernel: Kernel, call: LinearCall, job: LinearJob, sweeps: Sequence[int], pieces: int) -> Iterator[Stage]:
    for sweep, (first, end) in itertools.product(sweeps, _segments(call, pieces)):
        for each in _segment_jobs(call, job.replace(sweep=sweep), first, end, pieces):
            steps = (each.contents["cuts"][-1] - each.contents["cuts"][0]) / pieces
            # Moving the state through memory takes as long as several tokens' products.
            yield Stage(kernel, each, math.prod(call.q.shape[:-2]) * pieces, (steps + 4) * _step_flops(call))


def _plan_forward(call: LinearCall, wanted: Wanted, threads: int, facts: None) -> Program:
    pieces = _pieces(call, threads)
    resumes = len(_segments(call, pieces)) > 1 and not call.with_state
    results = output_results(SIGNATURE, call, wanted) | _scratch(call, pieces, resumes)
    names = {last: f"new_{name}" for last, name in zip(_LAST_STATE, STATE, strict=True) if call.with_state}
    kernel = STEP if call.causal and call.q.shape[-2] == 1 else SWEEP
    return Program(list(_stages(kernel, call, _job(call, **names), [OUTPUTS], pieces)), results, threads)


def _plan_tangents(call: LinearCall, threads: int, facts: None) -> Program:
    flops = 3 * (call.q.shape[-2] + call.k.shape[-2] + 4) * _step_flops(call) / 2
    stage = Stage(TANGENTS, TangentJob(**_job(call).contents), math.prod(call.q.shape[:-2]), flops)
    return Program([stage], tangent_results(SIGNATURE, call), threads)


def _plan_backward(call: LinearCall, saved: Collection[str], wanted: Wanted, threads: int, facts: None) -> Program:
    rows, key_rows = call.q.shape[:-1], (*call.q.shape[:-2], call.k.shape[-2])
    key_dtype = call.q.dtype if key_rows == call.k.shape[:-1] else "float32"
    pieces = _pieces(call, threads)
    results = {
        **_scratch(call, pieces, call.values is not None or len(_segments(call, pieces)) > 1),
        "d_q": result(call.q.shape, call.q.dtype, call.heads_last),
        "d_k": result((*key_rows, call.k.shape[-1]), key_dtype, call.heads_last),
        "d_v": result((*key_rows, call.v.shape[-1]), key_dtype, call.heads_last),
    }
    if "log_decay" in wanted:
        anchors = anchor_count(rows[-1])
        results |= dict.fromkeys(("q_shares", "k_shares"), result((*rows, 1)))
        results["checkpoints"] = result((*rows[:-1], anchors * (call.v.shape[-1] + 2), padded(call.features)))
        results["anchors"] = result((*rows[:-1], anchors, 1))
    has_state_gradient = "d_new_values" in saved or "d_new_feature_sums" in saved
    job = _job(call, end_max="new_feature_max") if has_state_gradient else _job(call)
    return Program(list(_stages(SWEEP, call, job, [QUERIES, KEYS], pieces)), results, threads)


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


def _finish_gradients(arrays: Arrays, call: LinearCall, results: dict[str, Array], wanted: Wanted) -> dict[str, Array]:
    gradients = {"q": results["d_q"]} | {name: _sum_groups(arrays.xp, call, results[f"d_{name}"]) for name in "kv"}
    if "log_decay" in wanted:
        gradients["log_decay"] = decay_gradient(
            arrays, call, results["q_shares"], results["k_shares"], results["anchors"]
        )
    return gradients | state_gradients(arrays, call, [results.get(name) for name in _LAST_STATE], wanted)


PLANS = Plans(SIGNATURE, _plan_forward, _plan_backward, finish_gradients=_finish_gradients, tangents=_plan_tangents)
