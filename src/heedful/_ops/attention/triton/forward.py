"""The forward kernel. A program is a tile of rows, or with few tiles, a split of its keys."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import dot
from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import Lanes, Tile, load_tile, products
from heedful._ops.attention.triton import walk as walking
from heedful._ops.attention.triton.decode import save_split
from heedful._ops.attention.triton.dropout import is_kept
from heedful._ops.attention.triton.job import AttentionJob, Block, Problem, Softmax
from heedful._ops.attention.triton.scores import final_scores, weight_of
from heedful._ops.attention.triton.softmax import empty_softmax, finish


@triton.jit
def _absorb(
    job: AttentionJob, problem: Problem, rows: Lanes, q: Tile, block: Block, state: Softmax, phase: tl.constexpr
) -> Softmax:
    k, v = walking.keys_and_values(job, problem, block.lanes, phase)
    scores = final_scores(job, problem, rows, block, products(q, k, job.dim, job.precision), phase, False)[0]
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    weights, kept = weight_of(job, scores - row_max[:, None]), weight_of(job, state.row_max - row_max)
    row_sum = state.row_sum * kept + tl.sum(weights, 1)
    if job.seeds is not None:
        weights = tl.where(is_kept(job, problem, rows, block.lanes, False), weights, 0.0)
    return Softmax(row_max, row_sum, dot(weights, v.data, state.sums * kept[:, None], job.precision))


@kernel
def attention_forward(job: AttentionJob, first: tl.int64) -> None:
    problem, rows, walk = walking.start(job, program_index(first), False)
    q, state = load_tile(job.q, problem.sample, rows, job.dim, problem.part), empty_softmax(job)
    for phase in tl.static_range(job.first_phase, job.last_phase + 1):
        for step in range(walking.steps(job, walk, phase)):
            block = walking.meet(job, problem, rows, walk, step, phase, False)
            if job.mask is None or walking.is_seen(block):
                state = _absorb(job, problem, rows, q, block, state, phase)
    if job.splits is None:  # noqa: SIM114 (decided when compiling)
        finish(job, problem, rows, state)
    elif job.splits == 1:
        finish(job, problem, rows, state)
    else:
        save_split(job, problem, rows, state)
