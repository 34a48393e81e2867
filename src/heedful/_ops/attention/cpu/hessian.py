"""The arithmetic of second derivatives, for one tile and one block. Neighborhood attention shares it.

It finds the tangents of the backward pass, with `d_out` held fixed. The Hessian is symmetric, so they are also the
gradients of the backward pass. With p the weights, and d_p = d_out . v their gradients:

    t_p = p (t_s - t_lse)        d_s = p (d_p - delta)        t_d_s = t_p (d_p - delta) + p (t_d_p - t_delta)
"""

from heedful._cpu.compiler.language import helper
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Sizes, panel_rows, transposed
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import copy, fill, transpose
from heedful._cpu.simd.vectors import fma, load, splat, store
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import seen_keys, seen_values
from heedful._ops.attention.cpu.dropout import drop
from heedful._ops.attention.cpu.gradients import find_sink_weights
from heedful._ops.attention.cpu.gradients import start_tile as start_gradients
from heedful._ops.attention.cpu.job import TangentJob
from heedful._ops.attention.cpu.products import add_to_slots, differentiate_product
from heedful._ops.attention.cpu.tangents import (
    load_query_tangents,
    queries_move,
    seen_key_tangents,
    seen_value_tangents,
    times_weight,
    weight_of,
)
from heedful._ops.attention.cpu.tiles import lane_dots, read_lanes, write_lanes, write_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@helper
def start_hessian(job: TangentJob, work: Workspace, tile: Tile) -> None:
    start_gradients(job, work, tile)
    load_query_tangents(job, work, tile)
    read_lanes(job, work, tile, tile.t_lse, job.t_lse, 0)
    lane_dots(job, work, tile, job.t_out, job.value_dim, tile.d_out)
    copy(tile.t_deltas, work.lanes.dots, tile.width)
    if job.scales.given:
        fill(tile.first_d_q, PANEL * work.dim, 0.0)


@helper
def differentiate_weights_twice(job: TangentJob, work: Workspace, tile: Tile) -> None:
    """From the final scores and their tangents: add to the values' results, and find d_s and t_d_s."""
    first, second, t_scores = work.tangents.first_d_scores, work.d_scores, work.tangents.scores
    d_out, sizes = panel_rows(tile.d_out), Sizes(work.seen.count, tile.width, job.value_dim)
    matmul(panel_rows(first), Floats(0), seen_values(work), d_out, sizes, work.ahead)
    if work.tangents.has_values:
        matmul(panel_rows(second), Floats(0), seen_value_tangents(work), d_out, sizes, work.ahead)
    else:
        fill(second, work.seen.count * PANEL, 0.0)
    if job.seeds.given:
        drop(job, work, tile, first, first)
        drop(job, work, tile, second, second)

    keep_scale, scores = splat(job.keep_scale), work.scores
    for lane in range(0, tile.width, LANES):
        row_max, inverse, t_lse = load(tile.row_max, lane), load(tile.inverse_sum, lane), load(tile.t_lse, lane)
        minus_delta, minus_t_delta = splat(0.0) - load(tile.deltas, lane), splat(0.0) - load(tile.t_deltas, lane)
        for index in range(lane, work.seen.count * PANEL, PANEL):
            weight, relative = weight_of(load(scores, index), row_max, inverse), load(t_scores, index) - t_lse
            excess = fma(load(first, index), keep_scale, minus_delta)
            t_excess = fma(load(second, index), keep_scale, minus_t_delta)
            store(t_scores, index, times_weight(weight, relative))
            store(first, index, times_weight(weight, excess))
            store(second, index, times_weight(weight, fma(relative, excess, t_excess)))
    if job.seeds.given:
        drop(job, work, tile, t_scores, t_scores)
    add_to_slots(work, tile, work.block.d_values, t_scores, tile.d_out_rows, work.value_dim)


@helper
def differentiate_product_twice(job: TangentJob, work: Workspace, tile: Tile) -> None:
    """From the gradients of q . k and their tangents, add to the results of the keys and the queries."""
    first, sizes = work.tangents.first_d_scores, Sizes(job.dim, tile.width, work.seen.count)
    differentiate_product(job, work, tile)
    if queries_move(job):
        add_to_slots(work, tile, work.block.d_keys, first, tile.t_q_rows, work.dim)
    if work.tangents.has_keys:
        keys = transposed(seen_key_tangents(work))
        matmul(panel_rows(tile.d_q), work.ones, keys, panel_rows(first), sizes, work.ahead)
    if job.scales.given:
        keys = transposed(seen_keys(work))
        matmul(panel_rows(tile.first_d_q), work.ones, keys, panel_rows(first), sizes, work.ahead)


@helper
def _write_scales(job: TangentJob, work: Workspace, tile: Tile) -> None:
    terms = work.lanes.outgoing
    lane_dots(job, work, tile, job.q, job.dim, tile.d_q)
    copy(terms, work.lanes.dots, tile.width)
    if job.t_q.given:
        lane_dots(job, work, tile, job.t_q, job.dim, tile.first_d_q)
    for lane in range(tile.count):
        total = terms[lane] + work.lanes.dots[lane] if job.t_q.given else terms[lane]
        terms[lane] = total if tile.inverse_sum[lane] != 0 else 0.0
    write_lanes(job, work, tile, job.d_scales, job.rotation, terms)


@helper
def _write_sinks(job: TangentJob, work: Workspace, tile: Tile) -> None:
    weights, terms = work.lanes.dots, work.lanes.outgoing
    find_sink_weights(job, work, tile, weights)
    if job.t_sinks.given:
        read_lanes(job, work, tile, terms, job.t_sinks, 0)
    else:
        fill(terms, tile.width, 0.0)
    for lane in range(0, tile.width, LANES):
        change = fma(load(terms, lane) - load(tile.t_lse, lane), load(tile.deltas, lane), load(tile.t_deltas, lane))
        store(terms, lane, splat(0.0) - times_weight(load(weights, lane), change))
    write_lanes(job, work, tile, job.d_sinks, 0, terms)


@helper
def finish_hessian(job: TangentJob, work: Workspace, tile: Tile) -> None:
    """The panels are those of the scaled queries."""
    if job.d_scales.given:
        _write_scales(job, work, tile)
    if job.d_sinks.given and job.rotation == 0:
        _write_sinks(job, work, tile)
    for lane in range(0, tile.width, LANES):
        for index in range(lane, job.dim * PANEL, PANEL):
            result = load(tile.d_q, index) * load(tile.scales, lane)
            if job.t_scales.given:
                result = fma(load(tile.first_d_q, index), load(tile.t_scales, lane), result)
            store(tile.d_q, index, result)
    transpose(work.rows, work.dim, tile.d_q, PANEL, job.dim, tile.count)
    write_rows(job, work, tile, job.d_q, 0, job.dim, work.rows, work.ones, job.rotation > 0)
