"""Forward mode: the forward pass, with a tangent beside every matrix. An item is a head.

A chunk is cut into *runs*, within which decays are factors on the keys and on the queries' sums, and FAVOR's features
have one reference. A run ends before either could leave float32's range.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Matrix, Rows, Sizes
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.functions import INFINITY, exp, exp_of
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import copy, fill, transpose, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, lane_maximum, load, maximum, smaller, splat, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.job import CHUNK, FAVOR, TangentJob
from heedful._ops.linear.cpu.tangent_chunks import (
    Moving,
    Workspace,
    address_in,
    lay_out,
    load_keys,
    load_queries,
    read_columns,
)
from heedful._ops.linear.spec import NO_MAX

_MOST_DECAY, _MOST_EXCESS = 16.0, 40.0
Run = tuple[int, int]  # its first row in the chunk, and how many it has
View = tuple[int, int, int]  # of a left factor: its first element, and the strides of its rows and columns


@helper
def _add_product(work: Workspace, c: Moving, a: Moving, view: View, b: Moving, first_row: int, sizes: Sizes) -> None:
    """c += a b, by the product rule. `first_row` is b's."""
    left, t_left = Matrix(a.x + view[0], view[1], view[2]), Matrix(a.t + view[0], view[1], view[2])
    right, t_right = Rows(b.x + first_row * b.stride, b.stride), Rows(b.t + first_row * b.stride, b.stride)
    matmul(Rows(c.x, c.stride), work.ones, left, right, sizes, work.ahead)
    matmul(Rows(c.t, c.stride), work.ones, t_left, right, sizes, work.ahead)
    matmul(Rows(c.t, c.stride), work.ones, left, t_right, sizes, work.ahead)


@helper
def _clear(matrix: Moving, rows: int) -> None:
    fill(matrix.x, rows * matrix.stride, 0.0)
    fill(matrix.t, rows * matrix.stride, 0.0)


@helper
def _scale_row(matrix: Moving, row: int, factor: float, t_log_factor: float) -> None:
    for index in range(row * matrix.stride, (row + 1) * matrix.stride, LANES):
        x = load(matrix.x, index)
        store(matrix.x, index, x * splat(factor))
        store(matrix.t, index, fma(x, splat(t_log_factor), load(matrix.t, index)) * splat(factor))


@helper
def _settle_state(job: TangentJob, work: Workspace) -> None:
    """Apply the pending decay, and make `feature_max` the reference."""
    is_favor = job.feature_map == FAVOR
    for feature in range(job.features):
        change = work.reference[feature] - work.feature_max[feature] + work.pending if is_favor else work.pending
        if change != 0 or work.t_pending != 0:
            _scale_row(work.state, feature, exp_of(change), work.t_pending)
    copy(work.reference, work.feature_max, job.features)
    work.pending = work.t_pending = 0.0


@helper
def _decay_maxima(job: TangentJob, work: Workspace) -> None:
    for index in range(0, job.features, LANES):
        store(work.feature_max, index, maximum(load(work.feature_max, index) + splat(work.pending), splat(NO_MAX)))


@inline
def _excess(job: TangentJob, work: Workspace, key: Floats) -> float:
    most = splat(-INFINITY)
    for index in range(0, job.features, LANES):
        most = maximum(load(key, index) - load(work.reference, index), most)
    return lane_maximum(most)


@helper
def _start_run(job: TangentJob, work: Workspace, first: int, end: int) -> int:
    """Bring the state to the run's first token, and the run's keys to the state's scale. Give the run's length."""
    keys, decays, is_favor = work.keys, work.decays, job.feature_map == FAVOR
    work.pending, work.t_pending = work.pending + decays.x[first], work.t_pending + decays.t[first]
    if is_favor:
        _decay_maxima(job, work)
        for index in range(0, job.features, LANES):
            store(
                work.feature_max,
                index,
                maximum(load(keys.x + first * keys.stride, index), load(work.feature_max, index)),
            )
    _settle_state(job, work)
    for row in range(first, end):
        key, t_key = keys.x + row * keys.stride, keys.t + row * keys.stride
        if row > first:
            decay = work.pending + decays.x[row]
            if decay < -_MOST_DECAY or (is_favor and _excess(job, work, key) - decay > _MOST_EXCESS):
                return row - first
            work.pending, work.t_pending = decay, work.t_pending + decays.t[row]
        decays.x[row], decays.t[row] = work.pending, work.t_pending
        if is_favor:
            for index in range(0, job.features, LANES):
                logarithm, undecay = load(key, index), splat(-work.pending)
                feature = exp(logarithm - load(work.reference, index) + undecay)
                store(work.feature_max, index, maximum(logarithm + undecay, load(work.feature_max, index)))
                store(key, index, feature)
                store(t_key, index, feature * (load(t_key, index) - splat(work.t_pending)))
        elif job.log_decay.given:
            _scale_row(keys, row, exp_of(-work.pending), -work.t_pending)
    return end - first


@helper
def _absorb(job: TangentJob, work: Workspace, run: Run) -> None:
    view, sizes = (run[0] * work.keys.stride, 1, work.keys.stride), Sizes(job.features, work.state.stride, run[1])
    _add_product(work, work.state, work.keys, view, work.values, run[0], sizes)


@helper
def _read_state(job: TangentJob, work: Workspace, run: Run) -> None:
    queries = work.queries
    for row in range(run[0], run[0] + run[1] if job.feature_map == FAVOR else 0):
        query, t_query, most = queries.x + row * queries.stride, queries.t + row * queries.stride, splat(NO_MAX)
        for index in range(0, job.features, LANES):
            most = maximum(load(query, index) + load(work.reference, index), most)
        shift = lane_maximum(most)
        for index in range(0, job.features, LANES):
            feature = exp(load(query, index) + load(work.reference, index) - splat(shift))
            store(query, index, feature)
            store(t_query, index, feature * load(t_query, index))
        work.scales.x[row] += shift
    _clear(work.sums, run[1])
    view, sizes = (run[0] * queries.stride, queries.stride, 1), Sizes(run[1], work.state.stride, job.features)
    _add_product(work, work.sums, queries, view, work.state, 0, sizes)


@helper
def _read_own_run(job: TangentJob, work: Workspace, run: Run) -> None:
    (first, count), keys, columns, weights = run, work.keys, work.key_columns, work.weights
    transpose(columns.x, columns.stride, keys.x + first * keys.stride, keys.stride, count, job.features)
    transpose(columns.t, columns.stride, keys.t + first * keys.stride, keys.stride, count, job.features)
    _clear(weights, count)
    sizes = Sizes(count, whole_vectors(count), job.features)
    _add_product(work, weights, work.queries, (first * keys.stride, keys.stride, 1), columns, 0, sizes)
    for row in range(count):
        work.scales.x[first + row] += work.decays.x[first + row]
        work.scales.t[first + row] += work.decays.t[first + row]
        for later in range(row * CHUNK + row + 1, row * CHUNK + count):
            weights.x[later] = weights.t[later] = 0.0
    _add_product(work, work.sums, weights, (0, CHUNK, 1), work.values, first, Sizes(count, work.sums.stride, count))


@helper
def _write_results(job: TangentJob, work: Workspace, start: int, run: Run) -> None:
    sums = work.sums
    for row in range(run[1]):
        token, t_scale = start + run[0] + row, work.scales.t[run[0] + row]
        total, t_total = sums.x[row * sums.stride + job.value_dim], sums.t[row * sums.stride + job.value_dim]
        Floats(address_in(job, work, job.t_lse, work.head, token))[0] = t_total / total + t_scale if total != 0 else 0.0
        if not job.normalize:
            _scale_row(sums, row, exp_of(work.scales.x[run[0] + row]), t_scale)
        elif total != 0:
            _scale_row(sums, row, 1.0 / total, -t_total / total)
        else:
            fill(sums.t + row * sums.stride, sums.stride, 0.0)
        place = address_in(job, work, job.t_out, work.head, token)
        write_row(job.t_out, place, sums.t + row * sums.stride, job.value_dim, 1.0, False)


@helper
def _start_head(job: TangentJob, work: Workspace) -> None:
    state, stride = work.state, work.keys.stride
    if job.projection.given:
        fill(work.projection, job.dim * stride, 0.0)
        read_columns(job, work, Rows(work.projection, stride), job.projection, job.features, job.dim)
        for index in range(0, job.dim * stride, LANES):
            store(work.projection, index, load(work.projection, index) * splat(job.projection_scale))
    _clear(state, job.features)
    read_columns(job, work, Rows(state.x, state.stride), job.values, job.value_dim, job.features)
    read_columns(job, work, Rows(state.t, state.stride), job.t_values, job.value_dim, job.features)
    read_columns(job, work, Rows(state.x + job.value_dim, state.stride), job.feature_sums, 1, job.features)
    read_columns(job, work, Rows(state.t + job.value_dim, state.stride), job.t_feature_sums, 1, job.features)
    fill(work.feature_max, job.features, NO_MAX)
    read_columns(job, work, Rows(work.feature_max, 1), job.feature_max, 1, job.features)
    copy(work.reference, work.feature_max, job.features)
    work.pending = work.t_pending = 0.0


@helper
def _write_columns(job: TangentJob, work: Workspace, operand: Operand, first: int, count: int) -> None:
    for row in range(count):
        target = Floats(address_in(job, work, operand, work.head, row))
        for feature in range(job.features):
            target[feature] = work.state.t[feature * work.state.stride + first + row]


@helper
def _run_head(job: TangentJob, work: Workspace) -> None:
    _start_head(job, work)
    for start in range(0, job.k_length, CHUNK):
        first, count = 0, smaller(job.k_length - start, CHUNK)
        load_keys(job, work, start, count)
        if job.causal:
            load_queries(job, work, start, count)
        while first < count:
            run = first, _start_run(job, work, first, count)
            if job.causal:
                _read_state(job, work, run)
                _read_own_run(job, work, run)
                _write_results(job, work, start, run)
            _absorb(job, work, run)
            first += run[1]
    # The state that the forward pass returned has its own reference, which takes no tangent.
    read_columns(job, work, Rows(work.feature_max, 1), job.new_feature_max, 1, job.features)
    _settle_state(job, work)
    for start in range(0, 0 if job.causal else job.q_length, CHUNK):
        run = 0, smaller(job.q_length - start, CHUNK)
        load_queries(job, work, start, run[1])
        _read_state(job, work, run)
        _write_results(job, work, start, run)
    if job.t_new_values.given:
        _write_columns(job, work, job.t_new_values, 0, job.value_dim)
        _write_columns(job, work, job.t_new_feature_sums, job.value_dim, 1)


@inline
def _run(queue: Queue, job: TangentJob, work: Workspace) -> None:
    work.ahead.count = 0
    fill(work.ones, work.state.stride + CHUNK, 1.0)
    item = take_item(queue)
    while item >= 0:
        work.sample, work.head = item // job.heads, item % job.heads
        _run_head(job, work)
        item = take_item(queue)


linear_tangents = kernel_in_arena(lay_out, _run)
