"""The host's side of exact attention: results, jobs and launches. It never reads a tensor's values."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from heedful._core import dropout
from heedful._core.operation import Wanted
from heedful._core.signature import Takes, gradients_in
from heedful._core.strides import ceil_div
from heedful._frameworks.torch import tuning
from heedful._gpu import devices
from heedful._gpu.launch import Tiling, launch
from heedful._gpu.operands import allocate, columns_of, operand
from heedful._ops.attention.spec import SIGNATURE, AttentionCall
from heedful._ops.attention.triton import tilings
from heedful._ops.attention.triton.backward import attention_backward_keys, attention_backward_queries
from heedful._ops.attention.triton.decode import attention_merge
from heedful._ops.attention.triton.forward import attention_forward
from heedful._ops.attention.triton.job import EDGE, WHOLE, AttentionJob
from heedful._ops.attention.triton.samples import checked_sample as checked_sample
from heedful._ops.attention.triton.samples import timed_sample as timed_sample

_LEAST_SPLIT_KEYS, _MOST_SPLITS = 256, 64
_PER_PAIR = "bias", "mask", "softcap", "alibi", "seeds", "rpb", "axes"
_SCALING_LATE_TAKES = Takes(
    SIGNATURE,
    "mask key_mask offsets seeds q_bounds k_bounds q_offset left right scale dropout first_query first_key heads_last",
)


def with_tensors(job: AttentionJob, **tensors: Tensor | None) -> AttentionJob:
    batch = job.q.pointer.shape[:-3]
    return job._replace(**{name: operand(tensor, batch) for name, tensor in tensors.items()})


def _scales_late(call: AttentionCall) -> bool:
    """Nothing is added to the scores, so their scale can join the exponential's own factor."""
    return 1e-30 < call.scalar_scale < 1e30 and not _SCALING_LATE_TAKES.untaken(call)


def converted(call: AttentionCall, stats: Tensor, to_own: bool) -> Tensor:
    """Between these kernels' `stats` and the CPU's, which are each row's largest score and its sum of weights."""
    (row_max, row_sum), unit = stats.split(1, -1), call.scalar_scale if _scales_late(call) else 1.0
    return torch.cat([row_max / unit if to_own else row_max * unit, torch.where(row_sum == 0, 0.0, 1 / row_sum)], -1)


def job_for(call: AttentionCall, has_rpb: bool = False) -> AttentionJob:
    *batch, heads, q_length, dim = call.q.shape
    kv_heads, k_length, value_dim = call.v.shape[-3:]
    widths = [columns_of(size, tilings.WIDEST_BYTES // call.q.dtype.itemsize) for size in (dim, value_dim)]
    scales_late = _scales_late(call) and not has_rpb
    return AttentionJob(
        **{name: operand(tensor, batch) for name, tensor in SIGNATURE.arrays(call).items()},
        kv_heads=kv_heads,
        q_length=q_length,
        k_length=k_length,
        sequences=call.sequences,
        q_offset=call.q_offset,
        left=call.left,
        right=call.right,
        scale=call.scalar_scale,
        softcap=call.softcap,
        score_unit=call.scalar_scale if scales_late else 1.0,
        drop_below=dropout.threshold(call.dropout) - 2**31 if call.dropout else None,
        keep_scale=dropout.keep_scale(call.dropout),
        first_query=call.first_query,
        first_key=call.first_key,
        group=tl.constexpr(heads // kv_heads),
        dim=widths[0],
        value_dim=widths[1],
        parts=tl.constexpr(max(columns.parts.value for columns in widths)),
        scales_late=tl.constexpr(scales_late),
        precision=tl.constexpr(devices.precision(devices.describe(call.q.device), call.q.dtype)),
        first_phase=WHOLE if call.mask is None else EDGE,
    )


def _options_of(job: AttentionJob) -> tuple[str, ...]:
    return tuple([name for name in _PER_PAIR if getattr(job, name) is not None])


def tilings_of(job: AttentionJob, kernel: int) -> Sequence[Tiling]:
    q, width = job.q.pointer, max(job.dim.width.value, job.value_dim.width.value) * job.parts.value
    product = "half" if q.dtype.itemsize == 2 else job.precision.value
    return tilings.candidates(devices.describe(q.device).family, len(_options_of(job)), width, product, kernel)


def best_tiling(
    job: AttentionJob, kernel: int, walk: Hashable, candidates: Sequence[Tiling], start: Callable[[Tiling], None]
) -> Tiling:
    """`walk` tells which blocks a tile meets. Calls that differ only in their lengths and heads share one timing."""
    if len(candidates) == 1 or job.pages is not None:
        return candidates[0]
    q, sizes = job.q.pointer, (job.dim.size.value, job.value_dim.size.value)
    question = kernel, q.dtype, job.precision.value, sizes, _options_of(job), walk, tuple(candidates)
    return tuning.choose(q.device, question, candidates, start)


def _with_best_tiling(job: AttentionJob, kernel: int, start: Callable[[Tiling], None]) -> None:
    walk = job.left is None, job.right is None, job.key_mask is None, job.q_bounds is None
    start(best_tiling(job, kernel, walk, tilings_of(job, kernel), start))


def _tiled(job: AttentionJob, tiling: Tiling, owns_keys: bool) -> AttentionJob:
    count = job.k_length if owns_keys else job.q_length * job.group.value
    tiles = ceil_div(count, tiling.own) if job.q_bounds is None else count // tiling.own + job.sequences
    tiles = tiles if count and job.sequences else 0
    return job._replace(own=tl.constexpr(tiling.own), other=tl.constexpr(tiling.other), tiles=tiles)


def programs_of(job: AttentionJob) -> int:
    return math.prod(job.k.pointer.shape[:-2]) * job.tiles * job.parts.value


def _gap_fill(call: AttentionCall, value: float = 0.0) -> float | None:
    """Rows outside every packed sequence belong to no program."""
    return None if call.q_bounds is None else value


def forward_results(call: AttentionCall, wanted: Wanted) -> dict[str, Tensor | None]:
    q, rows = call.q, call.q.shape[:-1]
    return {
        "out": allocate(q, (*rows, call.v.shape[-1]), q.dtype, call.heads_last, _gap_fill(call)),
        "lse": allocate(q, (*rows, 1), fill=_gap_fill(call, -math.inf)) if "lse" in wanted else None,
        "stats": allocate(q, (*rows, 2)) if "stats" in wanted else None,
    }


def forward(call: AttentionCall, wanted: Wanted) -> dict[str, Any]:
    return run_forward(call, job_for(call), wanted, call.k.shape[-2] // max(call.sequences, 1))


def run_forward(call: AttentionCall, job: AttentionJob, wanted: Wanted, keys: int) -> dict[str, Any]:
    """`keys` is a guess at the length of one sequence."""
    results = forward_results(call, wanted)
    job = with_tensors(job, **results)
    # Training keeps to one tiling, so that a batch of short sequences compiles nothing new.
    decodes = "stats" not in wanted and tilings.has_few_rows(job.q_length * job.group.value, job.sequences)
    kernel = tilings.DECODE if decodes else tilings.FORWARD
    _with_best_tiling(job, kernel, functools.partial(_start_forward, job, keys, decodes))
    return results


def most_splits(keys: int) -> int:
    return min(keys // _LEAST_SPLIT_KEYS, _MOST_SPLITS)


def forward_job(job: AttentionJob, keys: int, decodes: bool, tiling: Tiling) -> AttentionJob:
    """With its tiles, and if they are too few to fill the GPU, with its keys split."""
    job, q = _tiled(job, tiling, owns_keys=False), job.q.pointer
    enough = 2 * devices.describe(q.device).processors
    splits = max(min(enough // max(programs_of(job), 1), most_splits(keys)), 1)
    if splits > 1 or decodes:  # one kernel then serves a cache of any length
        *batch, heads, length, _ = q.shape
        sums, stats = (allocate(q, (*batch, heads * splits, length, size)) for size in (job.value_dim.size.value, 2))
        job = with_tensors(job._replace(splits=splits), partial_sums=sums, partial_stats=stats)
    return job


def _start_forward(job: AttentionJob, keys: int, decodes: bool, tiling: Tiling) -> None:
    job = forward_job(job, keys, decodes, tiling)
    programs, splits = programs_of(job), job.splits or 1
    launch(attention_forward, job, programs * splits, tiling)
    if splits > 1:
        launch(attention_merge, job, programs, tiling)


def check_order_is_free(name: str) -> None:
    if torch.are_deterministic_algorithms_enabled():
        message = f"on a GPU the gradient of {name} is summed in no fixed order; pass backend='reference' for one"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


def with_saved(job: AttentionJob, saved: Mapping[str, Tensor]) -> AttentionJob:
    return with_tensors(job, **saved, deltas=allocate(saved["out"], (*saved["out"].shape[:-1], 1)))


def gradient_results(call: AttentionCall, job: AttentionJob, for_scales: bool) -> dict[str, Tensor | None]:
    results: dict[str, Tensor | None] = {
        f"d_{name}": allocate(x, x.shape, x.dtype, call.heads_last, _gap_fill(call))
        for name, x in (("q", call.q), ("k", call.k), ("v", call.v))
    }
    shape = *call.q.shape[:-1], job.dim.parts.value
    return results | {"d_scales": allocate(call.q, shape, fill=0) if for_scales else None}


def _start_backward(job: AttentionJob, owns_keys: bool, tiling: Tiling) -> None:
    job = _tiled(job, tiling, owns_keys)
    launch(attention_backward_keys if owns_keys else attention_backward_queries, job, programs_of(job), tiling)


def differentiate_keys(job: AttentionJob) -> None:
    _with_best_tiling(job, tilings.KEYS, functools.partial(_start_backward, job, True))


def backward(call: AttentionCall, saved: Mapping[str, Tensor], wanted: Wanted) -> dict[str, Any]:
    job, rows = with_saved(job_for(call), saved), call.q.shape[:-1]
    results = gradient_results(call, job, "scales" in wanted)
    results |= {"d_bias": None, "d_sinks": allocate(call.q, (*rows, 1), fill=0) if "sinks" in wanted else None}
    if "bias" in wanted:
        is_shared = call.bias.shape != (*rows, job.k_length)
        if is_shared:
            check_order_is_free("a shared bias")
        results["d_bias"] = allocate(call.q, call.bias.shape, torch.float32 if is_shared else call.bias.dtype, fill=0)
        job = job._replace(shares_bias=tl.constexpr(is_shared))
    job = with_tensors(job, **results)
    _with_best_tiling(job, tilings.QUERIES, functools.partial(_start_backward, job, False))
    differentiate_keys(job)
    return gradients_in(results)
