"""The online softmax of a tile's rows, and their results."""

import triton
import triton.language as tl

from heedful._kernels.triton.arithmetic import INFINITY, LOWEST
from heedful._kernels.triton.attention.job import AttentionJob, Problem, Softmax
from heedful._kernels.triton.attention.scores import per_head
from heedful._kernels.triton.operands import Lanes, store_lanes, store_tile


@triton.jit
def empty_softmax(job: AttentionJob) -> Softmax:
    nothing = tl.zeros((job.own,), tl.float32)
    return Softmax(nothing + LOWEST, nothing, tl.zeros((job.own, job.value_dim.width), tl.float32))


@triton.jit
def finish(job: AttentionJob, problem: Problem, rows: Lanes, state: Softmax) -> None:
    peak, total, factor, saw_keys = state.peak, state.total, job.keep_scale, state.total != 0
    if job.sinks is not None:
        sink = per_head(job.sinks, problem, rows)
        peak = tl.maximum(peak, sink)
        kept = tl.exp(state.peak - peak)
        total, factor = total * kept + tl.exp(sink - peak), factor * kept
    inverse = tl.where(saw_keys, 1 / total, 0.0)
    out = tl.where(saw_keys[:, None], state.sums * (inverse * factor)[:, None], 0.0)
    store_tile(job.out, problem.sample, rows, job.value_dim, problem.part, out)
    if job.lse is not None:
        lse = tl.where(total == 0, -INFINITY, peak * job.score_unit + tl.log(total))
        store_lanes(job.lse, problem.sample, rows, 0, lse)
    if job.stats is not None:
        store_lanes(job.stats, problem.sample, rows, 0, peak)
        store_lanes(job.stats, problem.sample, rows, 1, inverse)
