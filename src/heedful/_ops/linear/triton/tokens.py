"""Reading a chunk of queries or keys, and the decay between tokens."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, widen
from heedful._gpu.operands import Lanes, Tile, if_first, load_lanes, load_tile, only, products, unpadded
from heedful._ops.linear.triton.features import for_products, log_factor
from heedful._ops.linear.triton.job import (
    EXTRA,
    FAVOR,
    GAIN,
    KEYS,
    OFFSET,
    OUTPUTS,
    REMAINDER,
    LinearJob,
    Problem,
    Tokens,
)


@triton.jit
def locate(job: LinearJob, program: tl.tensor, feature_part: tl.tensor) -> Problem:
    value_part, program = (program % job.value_dim.parts).to(tl.int32), program // job.value_dim.parts
    head, feature_part = (program % job.heads).to(tl.int32), tl.cast(feature_part, tl.int32)
    feature = feature_part * job.features.width + tl.arange(0, job.features.width)
    valid = feature < job.features.size
    if job.features.size == job.features.width * job.features.parts:
        valid = tl.full(feature.shape, True, tl.int1)
    features = Lanes(head + tl.zeros_like(feature), feature, feature, valid)
    return Problem(program // job.heads, head, feature_part, value_part, features)


@triton.jit
def projection_rows(job: LinearJob, problem: Problem) -> Tile:
    return load_tile(job.projection, problem.sample, problem.features, job.dim, 0)


@triton.jit
def chunk_lanes(job: LinearJob, problem: Problem, step: tl.tensor, length: tl.tensor) -> Lanes:
    """Their `place` is their step."""
    steps = step + tl.arange(0, job.chunk)
    token = length - 1 - steps if job.sweep == KEYS else steps
    return Lanes(problem.head + tl.zeros_like(steps), token, steps, steps < length)


@triton.jit
def _inputs(job: LinearJob, problem: Problem, array: tl.tensor, lanes: Lanes) -> tuple[Tile, tl.tensor]:
    if job.projection is None:
        rows = load_tile(array, problem.sample, lanes, job.features, problem.feature_part)
        inputs = widen(rows.data)
    else:
        rows = load_tile(array, problem.sample, lanes, job.dim, 0)
        inputs = products(rows, projection_rows(job, problem), job.dim, job.precision)
        if job.projection_rest is not None:
            rest = load_tile(job.projection_rest, problem.sample, problem.features, job.dim, 0)
            inputs += products(rows, rest, job.dim, job.precision)
        inputs *= job.projection_scale
    return rows, inputs


@triton.jit
def read_keys(job: LinearJob, problem: Problem, lanes: Lanes) -> Tokens:
    real = unpadded(job.key_mask, problem.sample, Lanes(lanes.head // job.group, lanes.token, lanes.place, lanes.valid))
    rows, inputs = _inputs(job, problem, job.k, real)
    if job.feature_map == FAVOR:
        inputs += log_factor(job, rows)[:, None]
    values = for_products(job, load_tile(job.v, problem.sample, real, job.value_dim, problem.value_part).data)
    extra = tl.full(real.valid.shape, 1.0, tl.float32)
    if job.sweep != OUTPUTS:  # gradients are summed over the parts, so only one of them counts this column
        extra = tl.where(problem.value_part == 0, extra, 0.0)
    return Tokens(lanes, real.valid, rows, inputs, tl.zeros_like(extra), values, extra)


@triton.jit
def read_queries(job: LinearJob, problem: Problem, lanes: Lanes) -> Tokens:
    if job.sweep == OUTPUTS:
        rows, inputs = _inputs(job, problem, job.q, lanes)
        tokens = Tokens(lanes, lanes.valid, rows, inputs, inputs, inputs, inputs)  # nothing reads the last three
    else:
        offset = load_lanes(job.terms, problem.sample, lanes, OFFSET)
        seeing = only(lanes, offset != -INFINITY)
        rows, inputs = _inputs(job, problem, job.q, seeing)
        d_out = load_tile(job.d_out, problem.sample, seeing, job.value_dim, problem.value_part).data
        if job.feature_map == FAVOR:
            inputs += offset[:, None]
        if job.feature_map != FAVOR or not job.normalize:
            d_out = widen(d_out) * load_lanes(job.terms, problem.sample, seeing, GAIN)[:, None]
        extra = load_lanes(job.terms, problem.sample, if_first(seeing, problem.value_part), EXTRA)
        remainder = load_lanes(job.terms, problem.sample, seeing, REMAINDER)
        tokens = Tokens(lanes, seeing.valid, rows, inputs, remainder, for_products(job, d_out), extra)
    return tokens


@triton.jit
def decay_before(job: LinearJob, problem: Problem, step: tl.tensor) -> tl.tensor:
    """From the step before. Backwards, that is the decay of the token just left."""
    token = job.k_length - step if job.sweep == KEYS else step
    lanes = Lanes(problem.head + tl.zeros_like(token), token, step, (token >= 0) & (token < job.k_length))
    return load_lanes(job.log_decay, problem.sample, unpadded(job.key_mask, problem.sample, lanes), 0)
