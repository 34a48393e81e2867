"""The arithmetic of the backward pass, for one tile and one block."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._gpu.arithmetic import narrow
from heedful._gpu.operands import Lanes, Tile, element, if_first, load_lanes, load_tile, only, products
from heedful._ops.attention.triton.dropout import is_kept
from heedful._ops.attention.triton.job import EXTRA, AttentionJob, Block, Problem
from heedful._ops.attention.triton.scores import by_query, final_scores, pair_element, weight_of

RPB_COPIES = tl.constexpr(32)  # of its gradient, so that few programs add to one address at a time


class Queries(NamedTuple):
    q: Tile
    d_out: Tile
    row_max: tl.tensor
    inverse: tl.tensor


@triton.jit
def load_queries(job: AttentionJob, problem: Problem, rows: Lanes, may_be_empty: tl.constexpr) -> Queries:
    row_max, inverse = load_lanes(job.stats, problem.sample, rows, 0), load_lanes(job.stats, problem.sample, rows, 1)
    if may_be_empty:  # not even a NaN in a row that saw no key may reach one
        rows = only(rows, inverse != 0)
    q = load_tile(job.q, problem.sample, rows, job.dim, problem.part)
    return Queries(q, load_tile(job.d_out, problem.sample, rows, job.value_dim, problem.part), row_max, inverse)


@triton.jit
def _add_to_biases(
    job: AttentionJob, problem: Problem, rows: Lanes, block: Block, d_scores: tl.tensor, phase: tl.constexpr
) -> None:
    inside = if_first(rows, problem.part).valid[:, None] & block.lanes.valid[None, :]
    if job.d_bias is not None:
        cells = pair_element(job.d_bias, problem, rows, block.lanes, False)
        if job.shares_bias:
            tl.atomic_add(cells, d_scores, inside, sem="relaxed")
        else:
            tl.store(cells, narrow(d_scores, cells.dtype.element_ty), inside)
    if job.d_rpb is not None and phase != EXTRA:
        cells = element(job.d_rpb, problem.sample, rows.head[:, None], problem.tile % RPB_COPIES, block.entries)
        tl.atomic_add(cells, d_scores, inside & block.visible, sem="relaxed")


@triton.jit
def differentiate(
    job: AttentionJob,
    problem: Problem,
    own: Lanes,
    block: Block,
    queries: Queries,
    delta: tl.tensor,
    k: Tile,
    v: Tile,
    phase: tl.constexpr,
    owns_keys: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout keeps, and the gradients of the scaled q . k."""
    if owns_keys:
        scores = products(k, queries.q, job.dim, job.precision)
        d_weights = products(v, queries.d_out, job.value_dim, job.precision)
    else:
        scores = products(queries.q, k, job.dim, job.precision)
        d_weights = products(queries.d_out, v, job.value_dim, job.precision)
    scores, visible, slopes = final_scores(job, problem, own, block, scores, phase, owns_keys)
    weights = weight_of(job, scores - by_query(queries.row_max, owns_keys)) * by_query(queries.inverse, owns_keys)
    kept_weights = weights
    if job.seeds is not None:
        kept = is_kept(job, problem, block.lanes if owns_keys else own, own if owns_keys else block.lanes, owns_keys)
        kept_weights, d_weights = tl.where(kept, weights, 0.0), tl.where(kept, d_weights * job.keep_scale, 0.0)
    d_scores = tl.where(visible, weights * (d_weights - by_query(delta, owns_keys)), 0.0)  # hidden ones may be inf
    if not owns_keys:
        _add_to_biases(job, problem, own, block, d_scores, phase)
    if job.softcap is not None:
        d_scores = tl.where(visible, d_scores * slopes, 0.0)
    return kept_weights, d_scores
