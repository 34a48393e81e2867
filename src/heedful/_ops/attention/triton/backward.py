"""The backward kernels: first for tiles of queries, then for tiles of keys.

Both recompute the weights. That is seven products where five would do, but no two programs add to one gradient.
"""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, any_of, dot, widen
from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import Lanes, load_lanes, load_tile, products, store_lanes, store_tile, unpadded
from heedful._ops.attention.triton import walk as walking
from heedful._ops.attention.triton.gradients import Queries, differentiate, load_queries
from heedful._ops.attention.triton.job import AttentionJob, Problem
from heedful._ops.attention.triton.scores import per_head


@triton.jit
def _deltas(job: AttentionJob, problem: Problem, rows: Lanes, queries: Queries) -> tl.tensor:
    """A score's gradient is weight * (d_out . value - delta), with delta = d_out . out - d_lse.

    It takes a product's diagonal, which rounds as d_out . value does: a row that attends to one key then gets zero.
    """
    out, lane = load_tile(job.out, problem.sample, rows, job.value_dim, problem.part), tl.arange(0, job.own)
    pairs = products(queries.d_out, out, job.value_dim, job.precision)
    delta = tl.sum(tl.where(lane[:, None] == lane[None, :], pairs, 0.0), 1)
    if job.d_lse is not None:
        delta -= load_lanes(job.d_lse, problem.sample, rows, 0)
    if job.d_sinks is not None:
        sink = per_head(job.sinks, problem, rows)
        weight = tl.where(
            queries.inverse == 0,
            tl.where(sink == -INFINITY, 0.0, 1.0),
            tl.exp(sink - queries.row_max) * queries.inverse,
        )
        store_lanes(job.d_sinks, problem.sample, rows, 0, -weight * delta)
    store_lanes(job.deltas, problem.sample, rows, 0, delta)
    return delta


@kernel
def attention_backward_queries(job: AttentionJob, first: tl.int64) -> None:
    problem, rows, walk = walking.start(job, program_index(first), False)
    queries = load_queries(job, problem, rows, True)
    delta, d_q = _deltas(job, problem, rows, queries), tl.zeros((job.own, job.dim.width), tl.float32)
    for phase in tl.static_range(job.first_phase, job.last_phase + 1):
        for step in range(walking.steps(job, walk, phase)):
            block = walking.meet(job, problem, rows, walk, step, phase, False)
            if job.mask is None or walking.is_seen(block):
                k, v = walking.keys_and_values(job, problem, block.lanes, phase)
                d_scores = differentiate(job, problem, rows, block, queries, delta, k, v, phase, False)[1]
                d_q = dot(d_scores, k.data, d_q, job.precision)
    d_q, scale = tl.where(queries.inverse[:, None] == 0, 0.0, d_q), job.scale
    if job.d_scales is not None:
        q = load_queries(job, problem, rows, True).q.data  # again, so that it need not stay in registers
        store_lanes(job.d_scales, problem.sample, rows, problem.part % job.dim.parts, tl.sum(d_q * widen(q), 1))
    if job.scales is not None:
        scale = per_head(job.scales, problem, rows)[:, None]
    store_tile(job.d_q, problem.sample, rows, job.dim, problem.part, d_q * scale)


@kernel
def attention_backward_keys(job: AttentionJob, first: tl.int64) -> None:
    problem, all_keys, walk = walking.start(job, program_index(first), True)
    keys = unpadded(job.key_mask, problem.sample, all_keys)
    k, v = walking.keys_and_values(job, problem, keys)
    d_k, d_v = tl.zeros(k.data.shape, tl.float32), tl.zeros(v.data.shape, tl.float32)
    hides: tl.constexpr = job.key_mask is not None or job.mask is not None or job.bias is not None
    for phase in tl.static_range(job.first_phase, job.last_phase + 1):
        steps = walking.steps(job, walk, phase)
        if job.key_mask is not None:
            steps = tl.where(any_of(keys.valid), steps, 0)
        for step in range(steps):
            block = walking.meet(job, problem, keys, walk, step, phase, True)
            if job.mask is None or walking.is_seen(block):
                queries = load_queries(job, problem, block.lanes, hides)
                delta = load_lanes(job.deltas, problem.sample, block.lanes, 0)
                weights, d_scores = differentiate(job, problem, keys, block, queries, delta, k, v, phase, True)
                if job.scales is not None:
                    d_scores *= per_head(job.scales, problem, block.lanes)[None, :]
                d_v = dot(weights, queries.d_out.data, d_v, job.precision)
                d_k = dot(d_scores, queries.q.data, d_k, job.precision)
    if job.scales is None:
        d_k *= job.scale
    real = keys.valid[:, None]
    store_tile(job.d_k, problem.sample, all_keys, job.dim, problem.part, tl.where(real, d_k, 0.0))
    store_tile(
        job.d_v, problem.sample, all_keys, job.value_dim, problem.part, tl.where(real, d_v * job.keep_scale, 0.0)
    )
