"""From the sums of each part of the features to the queries' results."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, LOWEST
from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import Lanes, in_copy, load_lanes, load_tile, store_lanes, store_tile
from heedful._ops.linear.triton.features import log_factor
from heedful._ops.linear.triton.job import FAVOR, LinearJob, Problem
from heedful._ops.linear.triton.tokens import chunk_lanes, locate


class Sums(NamedTuple):
    """Each query's weighted sum of values and its sum of weights, both divided by exp(shift)."""

    weighted: tl.tensor
    total: tl.tensor
    shift: tl.tensor


@triton.jit
def no_sums(job: LinearJob) -> Sums:
    zeros = tl.zeros((job.chunk,), tl.float32)
    shift = zeros + (LOWEST if job.feature_map == FAVOR else 0.0)
    return Sums(tl.zeros((job.chunk, job.value_dim.width), tl.float32), zeros, shift)


@triton.jit
def merged(a: Sums, b: Sums) -> Sums:
    shift = tl.maximum(a.shift, b.shift)
    old, new = tl.exp(a.shift - shift), tl.exp(b.shift - shift)
    return Sums(a.weighted * old[:, None] + b.weighted * new[:, None], a.total * old + b.total * new, shift)


@triton.jit
def finish(job: LinearJob, problem: Problem, lanes: Lanes, sums: Sums) -> None:
    out, total, is_empty = sums.weighted, sums.total, sums.total == 0
    lse, offset = tl.log(total), -sums.shift
    if job.feature_map == FAVOR and (job.lse is not None or not job.normalize):
        q = load_tile(job.q, problem.sample, lanes, job.dim, 0)
        lse += sums.shift + log_factor(job, q) - job.log_features
    if job.normalize or job.feature_map == FAVOR:
        out, offset = (
            tl.where(is_empty[:, None], 0.0, out * (1 / total)[:, None]),
            tl.where(is_empty, -INFINITY, offset),
        )
    if job.feature_map == FAVOR and not job.normalize:
        out *= tl.where(is_empty, 0.0, tl.exp(lse))[:, None]
    store_tile(job.out, problem.sample, lanes, job.value_dim, problem.value_part, out)
    if job.lse is not None:
        store_lanes(job.lse, problem.sample, lanes, 0, tl.where(is_empty, -INFINITY, lse))
    if job.stats is not None:
        store_lanes(job.stats, problem.sample, lanes, 0, offset)
        store_lanes(job.stats, problem.sample, lanes, 1, total)


@triton.jit
def write_sums(job: LinearJob, problem: Problem, lanes: Lanes, sums: Sums) -> None:
    if job.features.parts == 1:
        finish(job, problem, lanes, sums)
    else:
        lanes = in_copy(lanes, problem.feature_part, job.features.parts)
        store_tile(job.partial_sums, problem.sample, lanes, job.value_dim, problem.value_part, sums.weighted)
        store_lanes(job.partial_stats, problem.sample, lanes, 0, sums.total)
        store_lanes(job.partial_stats, problem.sample, lanes, 1, sums.shift)


@kernel
def linear_merge(job: LinearJob, first: tl.int64) -> None:
    program, chunks = program_index(first), tl.cdiv(tl.cast(job.q_length, tl.int32), job.chunk)
    problem, sums = locate(job, program // chunks, 0), no_sums(job)
    queries = chunk_lanes(job, problem, (program % chunks).to(tl.int32) * job.chunk, job.q_length)
    for part in range(job.features.parts):
        lanes = in_copy(queries, part, job.features.parts)
        values = load_tile(job.partial_sums, problem.sample, lanes, job.value_dim, problem.value_part).data
        total = load_lanes(job.partial_stats, problem.sample, lanes, 0)
        sums = merged(sums, Sums(values, total, load_lanes(job.partial_stats, problem.sample, lanes, 1)))
    finish(job, problem, queries, sums)
