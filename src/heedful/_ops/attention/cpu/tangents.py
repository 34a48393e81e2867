"""The arithmetic of forward mode, for one tile and one block. Neighborhood attention shares it.

With weights p from the saved statistics, and t_s the scores' tangents:

    t_lse = sum of p t_s          t_out = sum of p (t_s v + t_v) - t_lse out
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Matrix, Sizes, panel_rows, row_major, transposed
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, transpose
from heedful._cpu.simd.vectors import Vec, fma, load, minimum, select, splat, store
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import seen_keys, seen_values
from heedful._ops.attention.cpu.dropout import drop
from heedful._ops.attention.cpu.gradients import find_sink_weights, read_stats
from heedful._ops.attention.cpu.job import BLOCK_KEYS, TangentJob
from heedful._ops.attention.cpu.products import dense_rows, load_queries
from heedful._ops.attention.cpu.tiles import read_lanes, read_rows, write_lanes, write_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@inline
def queries_move(job: TangentJob) -> bool:
    return job.t_q.given or job.t_scales.given


@helper
def load_query_tangents(job: TangentJob, work: Workspace, tile: Tile) -> None:
    """Those of the scaled queries, in both their forms."""
    rows = tile.t_q_rows
    if job.t_q.given:
        read_rows(job, work, tile, rows, job.t_q, 0, job.dim, tile.scales)
    else:
        fill(rows, tile.count * work.dim, 0.0)
    if job.t_scales.given:
        read_lanes(job, work, tile, tile.t_scales, job.t_scales, 0)
        read_rows(job, work, tile, work.rows, job.q, 0, job.dim, tile.t_scales)
        for index in range(0, tile.count * work.dim, LANES):
            store(rows, index, load(rows, index) + load(work.rows, index))
    for lane in range(tile.count):
        if tile.row_sum[lane] == 0:  # it saw no key, so not even a NaN in it may reach one
            fill(rows + lane * work.dim, work.dim, 0.0)
    transpose(tile.t_q, PANEL, rows, work.dim, tile.count, job.dim)


@helper
def stage_tangents(job: TangentJob, work: Workspace, keys: Operand, values: Operand) -> None:
    """Call it just before the block itself is staged."""
    own = work.tangents
    if not work.block.staged:
        own.has_keys, own.has_values = keys.given, values.given
        if keys.given:
            own.keys, own.key_stride = dense_rows(job, work, keys, job.dim, own.spare)
        if values.given:
            spare = own.spare + BLOCK_KEYS * work.dim
            own.values, own.value_stride = dense_rows(job, work, values, job.value_dim, spare)


@inline
def seen_key_tangents(work: Workspace) -> Matrix:
    return row_major(work.tangents.keys + work.seen.first * work.tangents.key_stride, work.tangents.key_stride)


@inline
def seen_value_tangents(work: Workspace) -> Matrix:
    return row_major(work.tangents.values + work.seen.first * work.tangents.value_stride, work.tangents.value_stride)


@helper
def multiply_tangents(job: TangentJob, work: Workspace, tile: Tile) -> None:
    """Put those of q . k in `work.tangents.scores`."""
    target, sizes = panel_rows(work.tangents.scores), Sizes(work.seen.count, tile.width, job.dim)
    if queries_move(job):
        matmul(target, Floats(0), seen_keys(work), panel_rows(tile.t_q), sizes, work.ahead)
    else:
        fill(target.start, work.seen.count * PANEL, 0.0)
    if work.tangents.has_keys:
        matmul(target, work.ones, seen_key_tangents(work), panel_rows(tile.q), sizes, work.ahead)


@inline
def weight_of(score: Vec, row_max: Vec, inverse_sum: Vec) -> Vec:
    """The statistics may come from the bfloat16 product, whose scores differ in their last bits."""
    return exp(minimum(splat(0.0), score - row_max)) * inverse_sum


@inline
def times_weight(weight: Vec, value: Vec) -> Vec:
    """A hidden pair's value may be anything."""
    return select(weight == splat(0.0), weight, weight * value)


@helper
def start_tangents(job: TangentJob, work: Workspace, tile: Tile) -> None:
    read_stats(job, work, tile)
    load_queries(job, work, tile)
    load_query_tangents(job, work, tile)
    fill(tile.sums, PANEL * work.value_dim, 0.0)
    fill(tile.t_lse, tile.width, 0.0)


@helper
def add_output_tangents(job: TangentJob, work: Workspace, tile: Tile) -> None:
    """From the final scores and their tangents."""
    weights, terms = work.scores, work.tangents.scores
    for lane in range(0, tile.width, LANES):
        row_max, inverse, total = load(tile.row_max, lane), load(tile.inverse_sum, lane), splat(0.0)
        for index in range(lane, work.seen.count * PANEL, PANEL):
            weight = weight_of(load(weights, index), row_max, inverse)
            term = times_weight(weight, load(terms, index))
            store(weights, index, weight)
            store(terms, index, term)
            total = total + term
        store(tile.t_lse, lane, load(tile.t_lse, lane) + total)
    if job.seeds.given:
        drop(job, work, tile, weights, weights)
        drop(job, work, tile, terms, terms)
    sums, sizes = panel_rows(tile.sums), Sizes(job.value_dim, tile.width, work.seen.count)
    matmul(sums, work.ones, transposed(seen_values(work)), panel_rows(terms), sizes, work.ahead)
    if work.tangents.has_values:
        matmul(sums, work.ones, transposed(seen_value_tangents(work)), panel_rows(weights), sizes, work.ahead)


@helper
def finish_tangents(job: TangentJob, work: Workspace, tile: Tile) -> None:
    lanes, rows, width = work.lanes, work.rows, work.value_dim
    if job.t_sinks.given:
        find_sink_weights(job, work, tile, lanes.dots)
        read_lanes(job, work, tile, lanes.outgoing, job.t_sinks, 0)
        for lane in range(0, tile.width, LANES):
            from_sink = times_weight(load(lanes.dots, lane), load(lanes.outgoing, lane))
            store(tile.t_lse, lane, load(tile.t_lse, lane) + from_sink)
    write_lanes(job, work, tile, job.t_lse, 0, tile.t_lse)

    transpose(rows, width, tile.sums, PANEL, job.value_dim, tile.count)
    read_rows(job, work, tile, tile.d_out_rows, job.out, 0, job.value_dim, tile.t_lse)
    for index in range(0, tile.count * width, LANES):
        store(rows, index, fma(load(rows, index), splat(job.keep_scale), splat(0.0) - load(tile.d_out_rows, index)))
    for lane in range(tile.count):
        if tile.row_sum[lane] == 0:
            fill(rows + lane * width, width, 0.0)
    write_rows(job, work, tile, job.t_out, 0, job.value_dim, rows, work.ones, False)
