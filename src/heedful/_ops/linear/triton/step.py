"""One token, in one pass over the state. A program is a head, and a part of its values; its chunk is that token."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, LOWEST, widen
from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import Lanes, Operand, load_tile, part_of, unpadded
from heedful._ops.linear.triton.features import log_factor, plain_features
from heedful._ops.linear.triton.job import FAVOR, LinearJob, Problem, State
from heedful._ops.linear.triton.outputs import Sums, finish, merged, no_sums
from heedful._ops.linear.triton.state import decayed, load_state, rescaled, save_state
from heedful._ops.linear.triton.tokens import chunk_lanes, decay_before, locate, projection_rows


@triton.jit
def _inputs(job: LinearJob, problem: Problem, array: Operand, token: Lanes, is_key: tl.constexpr) -> tl.tensor:
    """Of the feature map, for this part of the features."""
    if job.projection is None:
        inputs = tl.sum(widen(load_tile(array, problem.sample, token, job.features, problem.feature_part).data), 0)
    else:
        row, projection = load_tile(array, problem.sample, token, job.dim, 0), projection_rows(job, problem)
        inputs = tl.zeros((job.features.width,), tl.float32)
        for part in tl.range(job.dim.parts, num_stages=1):
            inputs += tl.sum(widen(part_of(projection, job.dim, part)) * widen(part_of(row, job.dim, part)), 1)
        inputs *= job.projection_scale
        if job.feature_map == FAVOR and is_key:
            inputs += tl.sum(log_factor(job, row))
    return inputs


@kernel
def linear_step(job: LinearJob, first: tl.int64) -> None:
    head, sums = locate(job, program_index(first), 0), no_sums(job)
    query = chunk_lanes(job, head, 0, 1)
    key = unpadded(job.key_mask, head.sample, Lanes(query.head // job.group, query.token, query.place, query.valid))
    value = widen(load_tile(job.v, head.sample, key, job.value_dim, head.value_part).data)
    for part in range(job.features.parts):
        problem = locate(job, program_index(first), part)
        state, valid = load_state(job, problem, job.first_state, 0), problem.features.valid
        if job.log_decay is not None:
            state = decayed(state, decay_before(job, problem, tl.cast(0, tl.int32)))
        source, reader = _inputs(job, problem, job.k, key, True), _inputs(job, problem, job.q, query, False)
        scale, shift = tl.zeros_like(source), tl.zeros((1,), tl.float32)
        if job.feature_map == FAVOR:
            source = tl.where(valid & key.valid, source, -INFINITY)
            scale = tl.maximum(tl.maximum(state.feature_max, source), LOWEST)
            reader = tl.where(valid, reader + scale, -INFINITY)
            shift += tl.maximum(tl.max(reader), LOWEST)
            source, reader = tl.exp(source - scale), tl.exp(reader - shift)
        else:
            source = tl.where(valid & key.valid, plain_features(job, source), 0.0)
            reader = tl.where(valid, plain_features(job, reader), 0.0)
        state = rescaled(state, scale)
        state = State(state.sums + source[:, None] * value, state.feature_sums + source, scale, scale)
        if job.last_state.sums is not None:
            save_state(job, problem, job.last_state, 0, state)
        values, total = tl.sum(state.sums * reader[:, None], 0), tl.sum(state.feature_sums * reader, 0, keep_dims=True)
        sums = merged(sums, Sums(values[None, :], total, shift))
    finish(job, head, query, sums)
