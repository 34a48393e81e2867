"""A chunk's readers: their features, their sums and their gradients. Without causality, `sources` is None."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, LOWEST, dot, widen
from heedful._gpu.operands import (
    Lanes,
    if_first,
    in_copy,
    load_lanes,
    only,
    part_of,
    store_lanes,
    store_tile,
)
from heedful._ops.linear.triton.features import bounded_exp, for_products, plain_features, plain_slopes
from heedful._ops.linear.triton.job import D_LSE, FAVOR, KEYS, OUTPUTS, QUERIES, LinearJob, Problem, State, Tokens
from heedful._ops.linear.triton.outputs import Sums, write_sums
from heedful._ops.linear.triton.sources import Sources
from heedful._ops.linear.triton.tokens import projection_rows, read_keys, read_queries


@triton.jit
def _features(
    job: LinearJob, problem: Problem, readers: Tokens, state: State, decays: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Relative to the state's scale, and divided by exp(shift); and the shifts."""
    shift = tl.zeros_like(decays)
    if job.feature_map != FAVOR:
        features = plain_features(job, readers.inputs) * tl.exp(decays)[:, None]
    elif job.sweep == OUTPUTS:  # with its largest feature near one, a query's sum of weights cannot vanish
        logs = tl.where(problem.features.valid[None, :], readers.inputs + state.scale[None, :], -INFINITY)
        # The backward pass must round alike, with the largest of all parts. So the shift is whole, and added first.
        largest = tl.ceil(tl.maximum(tl.max(logs, 1), LOWEST))
        features, shift = bounded_exp(readers.inputs - largest[:, None] + state.scale[None, :]), largest + decays
    else:
        features = bounded_exp(readers.inputs + state.scale[None, :] + (readers.remainder + decays)[:, None])
    return tl.where(readers.present[:, None] & problem.features.valid[None, :], features, 0.0), shift


@triton.jit
def _up_to_each(pairs: tl.tensor) -> tl.tensor:
    lane = tl.arange(0, pairs.shape[0])
    return tl.where(lane[:, None] >= lane[None, :], pairs, 0.0)


@triton.jit
def _sums(job: LinearJob, features: tl.tensor, sources: Sources, state: State) -> tuple[tl.tensor, tl.tensor]:
    features = for_products(job, features)
    values = dot(features, for_products(job, state.sums), None, job.precision)
    total = tl.sum(widen(features) * state.feature_sums[None, :], 1)
    if sources is not None:
        pairs = for_products(job, _up_to_each(dot(features, tl.trans(sources.features), None, job.precision)))
        values, total = dot(pairs, sources.carried, values, job.precision), total + tl.sum(widen(pairs), 1)
    return values, total


@triton.jit
def _write_shares(job: LinearJob, problem: Problem, readers: Tokens, terms: tl.tensor) -> None:
    part = problem.feature_part * job.value_dim.parts + problem.value_part
    shares = tl.sum(tl.where(readers.present[:, None], terms, 0.0), 1)
    store_lanes(job.shares, problem.sample, readers.lanes, part, shares)


@triton.jit
def _feature_gradients(
    job: LinearJob, problem: Problem, readers: Tokens, features: tl.tensor, sources: Sources, state: State
) -> tl.tensor:
    """Also writes the shares, before each token's pair with itself is added."""
    gradients = readers.extra[:, None] * state.feature_sums[None, :]
    gradients = dot(readers.carried, tl.trans(for_products(job, state.sums)), gradients, job.precision)
    if sources is not None:
        pairs = readers.extra[:, None] * sources.extra[None, :]
        pairs = dot(readers.carried, tl.trans(sources.carried), pairs, job.precision)
        if job.shares is None:
            gradients = dot(_up_to_each(pairs), sources.features, gradients, job.precision)
        else:
            lane = tl.arange(0, job.chunk)
            earlier = tl.where(lane[:, None] > lane[None, :], pairs, 0.0)
            gradients = dot(earlier, sources.features, gradients, job.precision)
            _write_shares(job, problem, readers, gradients * features)
            own = tl.sum(tl.where(lane[:, None] == lane[None, :], pairs, 0.0), 1)
            gradients += own[:, None] * widen(sources.features)
    return gradients


@triton.jit
def _write_projected(job: LinearJob, problem: Problem, readers: Tokens, d_inputs: tl.tensor, shares: tl.tensor) -> None:
    copy = problem.feature_part * job.value_dim.parts + problem.value_part
    lanes = in_copy(readers.lanes, copy, job.features.parts * job.value_dim.parts)
    if job.feature_map == FAVOR and job.normalize and job.sweep == QUERIES:
        # A query's own factor cancels in its output, whatever rounding says.
        shares = load_lanes(job.terms, problem.sample, if_first(readers.lanes, copy), D_LSE)
    projection, d_inputs = projection_rows(job, problem), d_inputs * job.projection_scale
    for part in tl.range(job.dim.parts, num_stages=1):
        d_rows = dot(d_inputs, for_products(job, part_of(projection, job.dim, part)), None, job.precision)
        if job.feature_map == FAVOR:
            d_rows -= widen(part_of(readers.rows, job.dim, part)) * (shares * job.norm_scale)[:, None]
        store_tile(job.d_rows, problem.sample, lanes, job.dim, part, tl.where(readers.present[:, None], d_rows, 0.0))


@triton.jit
def _write_gradients(
    job: LinearJob, problem: Problem, readers: Tokens, features: tl.tensor, gradients: tl.tensor, decays: tl.tensor
) -> None:
    d_inputs = tl.where(readers.present[:, None], gradients * features, 0.0)
    shares = tl.sum(d_inputs, 1)
    if job.feature_map != FAVOR:
        d_inputs = gradients * plain_slopes(job, readers.inputs) * tl.exp(decays)[:, None]
        d_inputs = tl.where(readers.present[:, None] & problem.features.valid[None, :], d_inputs, 0.0)
    if job.projection is None:
        lanes = in_copy(readers.lanes, problem.value_part, job.value_dim.parts)
        store_tile(job.d_rows, problem.sample, lanes, job.features, problem.feature_part, d_inputs)
    else:
        _write_projected(job, problem, readers, d_inputs, shares)


@triton.jit
def serve_readers(job: LinearJob, problem: Problem, lanes: Lanes, sources: Sources, state: State) -> None:
    decays = tl.zeros((job.chunk,), tl.float32)
    if sources is not None:
        lanes, decays = only(lanes, tl.arange(0, job.chunk) < sources.length), sources.decays
    readers = read_keys(job, problem, lanes) if job.sweep == KEYS else read_queries(job, problem, lanes)
    features, shift = _features(job, problem, readers, state, decays)
    if job.sweep == OUTPUTS:
        values, total = _sums(job, features, sources, state)
        write_sums(job, problem, lanes, Sums(values, total, shift))
    else:
        if job.sweep == KEYS:
            d_v = tl.where(readers.present[:, None], _sums(job, features, sources, state)[0], 0.0)
            copies = in_copy(lanes, problem.feature_part, job.features.parts)
            store_tile(job.out, problem.sample, copies, job.value_dim, problem.value_part, d_v)
        gradients = _feature_gradients(job, problem, readers, features, sources, state)
        _write_gradients(job, problem, readers, features, gradients, decays)
