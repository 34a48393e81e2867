"""Decoding has too few rows to fill a GPU, so their keys are split over programs, and the results merged."""

import triton
import triton.language as tl

from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import Lanes, in_copy, load_lanes, load_tile, store_lanes, store_tile
from heedful._ops.attention.triton import ranges
from heedful._ops.attention.triton.job import AttentionJob, Problem, Softmax
from heedful._ops.attention.triton.scores import weight_of
from heedful._ops.attention.triton.softmax import empty_softmax, finish


@triton.jit
def save_split(job: AttentionJob, problem: Problem, rows: Lanes, state: Softmax) -> None:
    lanes = in_copy(rows, problem.split, job.splits)
    store_tile(job.partial_sums, problem.sample, lanes, job.value_dim, problem.part, state.sums)
    store_lanes(job.partial_stats, problem.sample, lanes, 0, state.row_max)
    store_lanes(job.partial_stats, problem.sample, lanes, 1, state.row_sum)


@kernel
def attention_merge(job: AttentionJob, first: tl.int64) -> None:
    program = program_index(first)
    problem = ranges.locate(job, program // job.parts * job.splits * job.parts + program % job.parts, False)
    rows, state = ranges.own_lanes(job, problem, False)[0], empty_softmax(job)
    for split in tl.range(job.splits):
        lanes = in_copy(rows, split, job.splits)
        own_max = load_lanes(job.partial_stats, problem.sample, lanes, 0)
        own_sum = load_lanes(job.partial_stats, problem.sample, lanes, 1)
        own_sums = load_tile(job.partial_sums, problem.sample, lanes, job.value_dim, problem.part).data
        row_max = tl.maximum(state.row_max, own_max)
        old, new = weight_of(job, state.row_max - row_max), weight_of(job, own_max - row_max)
        state = Softmax(
            row_max, state.row_sum * old + own_sum * new, state.sums * old[:, None] + own_sums * new[:, None]
        )
    finish(job, problem, rows, state)
