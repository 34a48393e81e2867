"""The online softmax of a tile's rows, and their results."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, LOWEST
from heedful._gpu.operands import Lanes, store_lanes, store_tile
from heedful._ops.attention.triton.job import AttentionJob, Problem, Softmax
from heedful._ops.attention.triton.scores import per_head


@triton.jit
def empty_softmax(job: AttentionJob) -> Softmax:
    nothing = tl.zeros((job.own,), tl.float32)
    return Softmax(nothing + LOWEST, nothing, tl.zeros((job.own, job.value_dim.width), tl.float32))


@triton.jit
def finish(job: AttentionJob, problem: Problem, rows: Lanes, state: Softmax) -> None:
    row_max, row_sum, factor, saw_keys = state.row_max, state.row_sum, job.keep_scale, state.row_sum != 0
    if job.sinks is not None:
        sink = per_head(job.sinks, problem, rows)
        row_max = tl.maximum(row_max, sink)
        kept = tl.exp(state.row_max - row_max)
        row_sum, factor = row_sum * kept + tl.exp(sink - row_max), factor * kept
    inverse = tl.where(saw_keys, 1 / row_sum, 0.0)
    out = tl.where(saw_keys[:, None], state.sums * (inverse * factor)[:, None], 0.0)
    store_tile(job.out, problem.sample, rows, job.value_dim, problem.part, out)
    if job.lse is not None:
        lse = tl.where(row_sum == 0, -INFINITY, row_max * job.score_unit + tl.log(row_sum))
        store_lanes(job.lse, problem.sample, rows, 0, lse)
    if job.stats is not None:
        store_lanes(job.stats, problem.sample, rows, 0, row_max)
        store_lanes(job.stats, problem.sample, rows, 1, inverse)
