"""The kernel for a fitted decoder's attention. `_models/linearizing/fitted.py` has the formula, and the cache's form.

An item takes one key head, with its queries' heads, through some tokens of a sample, a chunk at a time. Features lie
along the lanes, so one token costs little. Its *rows* are the first keys, those of the window, and then the chunk's.
So the row that leaves the window at the chunk's token t is FIRST_KEYS + t.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Matrix, Rows, Sizes, row_major
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.functions import INFINITY, exp, exp_of, log
from heedful._cpu.simd.lookahead import Lookahead
from heedful._cpu.simd.memory import Bytes, Floats, Longs
from heedful._cpu.simd.records import Record, batch_strides, record, size_of
from heedful._cpu.simd.rows import copy, dot, fill, read_row, transpose, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import (
    Vec,
    first_lane,
    fma,
    lane_maximum,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    minimum,
    select,
    signed_to_floats,
    smaller,
    splat,
    store,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import LINEARIZED_CHUNK as CHUNK
from heedful._ops.transformer.cpu.job import LinearizedJob
from heedful._ops.transformer.spec import FASTEST_DECAY, FIRST_KEYS, GATE_BOUND, QUERY_BOUND

record(LinearizedJob)
_LOOKAHEAD_BYTES = size_of(Lookahead)


@record
class Sweep(Record):
    sample: int
    head: int
    kept: int  # rows between chunks
    dim: int  # these sizes are whole vectors. This one has room for the lse
    value_dim: int
    features: int
    rows: int
    rate: float
    keys: Floats  # (rows, dim)
    far_keys: Floats
    values: Floats
    is_real: Floats
    keys_across: Floats  # (dim, rows)
    first_query: Floats  # of the chunk, for each row: those that see it exactly
    last_query: Floats
    key_map: Floats  # the weight's rows, and the bias
    key_centre: Floats  # and then the gate
    query_maps: Floats
    query_centres: Floats
    sums: Floats  # (features, value_dim)
    totals: Floats
    key_features: Floats  # (CHUNK, features), each divided by the decay since the chunk's start
    key_features_across: Floats
    log_decays: Floats  # for each token, since the chunk's start
    inputs: Floats  # (CHUNK, dim)
    query_features: Floats
    weights: Floats  # (CHUNK, rows)
    pairs: Floats  # (CHUNK, CHUNK)
    row_sums: Floats
    out: Floats
    ones: Floats
    ahead: Lookahead


@inline
def _lay_out(job: LinearizedJob, work: Sweep, arena: Arena) -> None:
    work.kept = FIRST_KEYS + job.window + 1
    dim, value_dim, features = whole_vectors(job.dim + 1), whole_vectors(job.value_dim), whole_vectors(job.features)
    rows = whole_vectors(work.kept + CHUNK)
    work.dim, work.value_dim, work.features, work.rows = dim, value_dim, features, rows
    work.keys, work.far_keys = take_floats(arena, rows * dim), take_floats(arena, rows * dim)
    work.keys_across, work.values = take_floats(arena, rows * dim), take_floats(arena, rows * value_dim)
    work.is_real, work.weights = take_floats(arena, rows), take_floats(arena, CHUNK * rows)
    work.first_query, work.last_query = take_floats(arena, rows), take_floats(arena, rows)
    work.key_map, work.key_centre = take_floats(arena, (job.dim + 1) * features), take_floats(arena, 2 * dim)
    work.query_maps = take_floats(arena, job.group * (job.dim + 2) * features)
    work.query_centres, work.inputs = take_floats(arena, job.group * dim), take_floats(arena, CHUNK * dim)
    work.sums, work.totals = take_floats(arena, features * value_dim), take_floats(arena, features)
    work.key_features = take_floats(arena, CHUNK * features)
    work.key_features_across = take_floats(arena, CHUNK * features)
    work.query_features, work.pairs = take_floats(arena, CHUNK * features), take_floats(arena, CHUNK * CHUNK)
    work.log_decays, work.row_sums = take_floats(arena, CHUNK), take_floats(arena, CHUNK)
    work.out, work.ones = take_floats(arena, CHUNK * value_dim), take_floats(arena, value_dim + features)
    work.ahead = Lookahead(take_bytes(arena, _LOOKAHEAD_BYTES))


@inline
def _row_in(operand: Operand, sample: int, head: int, row: int) -> int:
    return operand.address + sample * batch_strides(operand)[0] + head * operand.head_stride + row * operand.row_stride


@helper
def _read(target: Floats, operand: Operand, address: int, count: int) -> None:
    read_row(target, operand, address, count, 1.0)


@helper
def _write(operand: Operand, address: int, source: Floats, count: int, factor: float) -> None:
    write_row(operand, address, source, count, factor, False)


@helper
def _read_map(target: Floats, stride: int, operand: Operand, head: int, rows: int, columns: int) -> None:
    for row in range(rows):
        _read(
            target + row * stride,
            operand,
            operand.address + head * operand.head_stride + row * operand.row_stride,
            columns,
        )


@helper
def _read_maps(job: LinearizedJob, work: Sweep) -> None:
    features, bias = work.features, work.key_map + job.dim * work.features
    _read_map(work.key_map, features, job.key_weight, work.head, job.dim, job.features)
    _read_map(bias, 0, job.key_bias, work.head, 1, job.features)
    for index in range(job.features, features):
        bias[index] = -INFINITY
    fill(work.key_centre, 2 * work.dim, 0.0)
    _read_map(work.key_centre, 0, job.key_centre, work.head, 1, job.dim)
    for index in range(job.dim):
        address = job.key_gate.address + work.head * job.key_gate.head_stride + index * job.key_gate.row_stride
        _read(work.row_sums, job.key_gate, address, 1)
        work.key_centre[work.dim + index] = work.row_sums[0]
    _read_map(work.row_sums, 0, job.log_rate, work.head, 1, 1)
    work.rate = exp_of(work.row_sums[0]) if exp_of(work.row_sums[0]) < FASTEST_DECAY else FASTEST_DECAY
    for member in range(job.group if job.out.given else 0):
        head, own = work.head * job.group + member, work.query_maps + member * (job.dim + 2) * features
        _read_map(own, features, job.query_weight, head, job.dim + 1, job.features)
        _read_map(own + (job.dim + 1) * features, 0, job.query_bias, head, 1, job.features)
        _read_map(work.query_centres + member * work.dim, 0, job.query_centre, head, 1, job.dim + 1)


@helper
def _clear_row(work: Sweep, row: int) -> None:
    fill(work.keys + row * work.dim, work.dim, 0.0)
    fill(work.far_keys + row * work.dim, work.dim, 0.0)
    fill(work.values + row * work.value_dim, work.value_dim, 0.0)
    work.is_real[row] = 0.0


@helper
def _move_row(work: Sweep, target: int, source: int) -> None:
    copy(work.keys + target * work.dim, work.keys + source * work.dim, work.dim)
    copy(work.far_keys + target * work.dim, work.far_keys + source * work.dim, work.dim)
    copy(work.values + target * work.value_dim, work.values + source * work.value_dim, work.value_dim)
    work.is_real[target] = work.is_real[source]


@helper
def _read_past(job: LinearizedJob, work: Sweep, index: int) -> None:
    rows, sums, size = job.past_rows, job.past_sums, job.past_rows.column_stride
    fill(work.sums, 0 if sums.given else job.features * work.value_dim, 0.0)
    fill(work.totals, work.features, 0.0)
    for row in range(work.kept):
        _clear_row(work, row)
        if rows.given:
            address = _row_in(rows, index, work.head, row)
            _read(work.keys + row * work.dim, rows, address, job.dim)
            _read(work.far_keys + row * work.dim, rows, address + job.dim * size, job.dim)
            _read(work.values + row * work.value_dim, rows, address + 2 * job.dim * size, job.value_dim)
            work.is_real[row] = Floats(address + (2 * job.dim + job.value_dim) * size)[0]
    for feature in range(job.features if sums.given else 0):
        address = _row_in(sums, index, work.head, feature)
        _read(work.sums + feature * work.value_dim, sums, address, job.value_dim)
        work.totals[feature] = Floats(address + job.value_dim * sums.column_stride)[0]


@helper
def _write_past(job: LinearizedJob, work: Sweep, rows: Operand, sums: Operand, index: int) -> None:
    for row in range(work.kept):
        address, size = _row_in(rows, index, work.head, row), rows.column_stride
        _write(rows, address, work.keys + row * work.dim, job.dim, 1.0)
        _write(rows, address + job.dim * size, work.far_keys + row * work.dim, job.dim, 1.0)
        _write(rows, address + 2 * job.dim * size, work.values + row * work.value_dim, job.value_dim, 1.0)
        Floats(address + (2 * job.dim + job.value_dim) * size)[0] = work.is_real[row]
    for feature in range(job.features):
        address = _row_in(sums, index, work.head, feature)
        _write(sums, address, work.sums + feature * work.value_dim, job.value_dim, 1.0)
        Floats(address + job.value_dim * sums.column_stride)[0] = work.totals[feature]


@inline
def _bound(operand: Operand, sample: int, side: int) -> int:
    return Longs(_row_in(operand, sample, 0, 0) + side * operand.column_stride)[0]


@helper
def _read_keys(job: LinearizedJob, work: Sweep, first: int, count: int) -> None:
    sample, head, mask, earlier = work.sample, work.head, job.key_mask, 0
    if job.key_bounds.given:  # the mask spans the earlier tokens too
        earlier = _bound(job.key_bounds, sample, 1) - _bound(job.key_bounds, sample, 0) - _bound(job.bounds, sample, 1)
    for token in range(first, first + count):
        row = work.kept + token - first
        _clear_row(work, row)
        if not mask.given or Bytes(_row_in(mask, sample, 0, 0) + (earlier + token) * mask.column_stride)[0] != 0:
            _read(work.keys + row * work.dim, job.k, _row_in(job.k, sample, head, token), job.dim)
            _read(work.far_keys + row * work.dim, job.far_k, _row_in(job.far_k, sample, head, token), job.dim)
            _read(work.values + row * work.value_dim, job.v, _row_in(job.v, sample, head, token), job.value_dim)
            work.is_real[row] = 1.0


@inline
def _first_keys(work: Sweep) -> int:
    count = 0
    for row in range(FIRST_KEYS):
        count += work.is_real[row] != 0
    return count


@helper
def _sort_rows(job: LinearizedJob, work: Sweep, count: int) -> None:
    """Find who sees each exactly. A real row that leaves the window is one of the first keys, or else far."""
    fill(work.first_query, work.rows, INFINITY)
    for row in range(work.kept + count):
        work.first_query[row] = row - work.kept if work.is_real[row] != 0 else INFINITY
        work.last_query[row] = INFINITY if row < FIRST_KEYS else row - FIRST_KEYS - 1
    first_keys, far_keys = _first_keys(work), 0
    for token in range(count):
        is_real = work.is_real[FIRST_KEYS + token] != 0
        if is_real and first_keys < FIRST_KEYS:
            work.last_query[FIRST_KEYS + token], first_keys = INFINITY, first_keys + 1
        elif is_real:
            far_keys += 1
        work.log_decays[token] = -work.rate * far_keys


@helper
def _affine(work: Sweep, target: Floats, weight: Floats, count: int, depth: int) -> None:
    """Of `work.inputs`. The bias follows the weight."""
    features = work.features
    for token in range(count):
        copy(target + token * features, weight + depth * features, features)
    sizes = Sizes(count, features, depth)
    matmul(
        Rows(target, features), work.ones, row_major(work.inputs, work.dim), Rows(weight, features), sizes, work.ahead
    )


@inline
def _clamped(x: Vec, bound: float) -> Vec:
    return minimum(splat(bound), maximum(splat(-bound), x))


@inline
def _scale(row: Floats, count: int, factor: float) -> None:
    for index in range(0, count, LANES):
        store(row, index, load(row, index) * splat(factor))


@inline
def _subtract(target: Floats, row: Floats, centre: Floats, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, load(row, index) - load(centre, index))


@helper
def _softmax(row: Floats, count: int, factor: float) -> float:
    """In place, times the factor. It returns the lse; or 0, and leaves zeros, if all are -inf."""
    peaks, total = splat(-INFINITY), splat(0.0)
    for index in range(0, count, LANES):
        peaks = maximum(load(row, index), peaks)
    peak = lane_maximum(peaks)
    for index in range(0, count, LANES):
        weight = exp(load(row, index) - splat(peak if peak > -INFINITY else 0.0))
        store(row, index, weight)
        total = total + weight
    if lane_sum(total) == 0:
        return 0.0
    _scale(row, count, factor / lane_sum(total))
    return peak + first_lane(log(splat(lane_sum(total))))


@helper
def _find_key_features(job: LinearizedJob, work: Sweep, count: int) -> None:
    for token in range(count):
        _subtract(
            work.inputs + token * work.dim, work.far_keys + (FIRST_KEYS + token) * work.dim, work.key_centre, work.dim
        )
    _affine(work, work.key_features, work.key_map, count, job.dim)
    for token in range(count):
        row, features = FIRST_KEYS + token, work.key_features + token * work.features
        if work.is_real[row] == 0 or work.last_query[row] == INFINITY:
            fill(features, work.features, 0.0)
        else:
            gate = _clamped(splat(dot(work.inputs + token * work.dim, work.key_centre + work.dim, job.dim)), GATE_BOUND)
            _softmax(features, work.features, first_lane(exp(gate - splat(work.log_decays[token]))))


@helper
def _weigh_near_keys(job: LinearizedJob, work: Sweep, head: int, first: int, count: int) -> None:
    """Each query's weights add up to 1. Their lse goes to `row_sums`."""
    rows, half = whole_vectors(work.kept + count), splat(0.5)
    for token in range(count):
        _read(work.inputs + token * work.dim, job.q, _row_in(job.q, work.sample, head, first + token), job.dim)
    queries, keys = row_major(work.inputs, work.dim), Rows(work.keys_across, work.rows)
    matmul(Rows(work.weights, work.rows), Floats(0), queries, keys, Sizes(count, rows, job.dim), work.ahead)
    for token in range(count):
        scores, query = work.weights + token * work.rows, splat(token)
        for row in range(0, rows, LANES):
            is_seen = (load(work.first_query, row) < query + half) & (query - half < load(work.last_query, row))
            store(scores, row, select(is_seen, load(scores, row) * splat(job.scale), splat(-INFINITY)))
        work.row_sums[token] = _softmax(scores, rows, 1.0)


@helper
def _find_query_features(job: LinearizedJob, work: Sweep, member: int, first: int, count: int) -> None:
    """`row_sums` gets the weight of the near keys, and of the far ones before the chunk."""
    for token in range(count):
        own, address = (
            work.inputs + token * work.dim,
            _row_in(job.far_q, work.sample, work.head * job.group + member, first + token),
        )
        _read(own, job.far_q, address, job.dim)
        own[job.dim] = work.row_sums[token]
        _subtract(own, own, work.query_centres + member * work.dim, work.dim)
    _affine(work, work.query_features, work.query_maps + member * (job.dim + 2) * work.features, count, job.dim + 1)
    for token in range(count):
        features, log_decay, total = (
            work.query_features + token * work.features,
            splat(work.log_decays[token]),
            splat(0.0),
        )
        for index in range(0, work.features, LANES):
            feature = exp(_clamped(load(features, index), QUERY_BOUND) + log_decay)
            store(features, index, feature)
            total = fma(feature, load(work.totals, index), total)
        work.row_sums[token] = 1 + lane_sum(total)


@helper
def _attend(job: LinearizedJob, work: Sweep, member: int, first: int, count: int) -> None:
    head, out, features = (
        work.head * job.group + member,
        Rows(work.out, work.value_dim),
        row_major(work.query_features, work.features),
    )
    _weigh_near_keys(job, work, head, first, count)
    _find_query_features(job, work, member, first, count)
    sizes = Sizes(count, whole_vectors(count), job.features)
    matmul(Rows(work.pairs, CHUNK), Floats(0), features, Rows(work.key_features_across, CHUNK), sizes, work.ahead)
    for token in range(count):
        weights, total = work.weights + (token * work.rows + FIRST_KEYS), splat(0.0)
        for index in range(0, token + 1, LANES):
            has_left = signed_to_floats(lane_numbers()) < splat(token + 1 - index)
            weight = select(has_left, load(work.pairs, token * CHUNK + index), splat(0.0))
            store(weights, index, load(weights, index) + weight)
            total = total + weight
        work.row_sums[token] += lane_sum(total)
    matmul(
        out,
        Floats(0),
        features,
        Rows(work.sums, work.value_dim),
        Sizes(count, work.value_dim, job.features),
        work.ahead,
    )
    sizes = Sizes(count, work.value_dim, work.kept + count)
    matmul(out, work.ones, row_major(work.weights, work.rows), Rows(work.values, work.value_dim), sizes, work.ahead)
    for token in range(count):
        address = _row_in(job.out, work.sample, head, first + token)
        _write(job.out, address, work.out + token * work.value_dim, job.value_dim, 1 / work.row_sums[token])


@helper
def _absorb(job: LinearizedJob, work: Sweep, count: int) -> None:
    """The rows that have left the window."""
    decay, sums = exp_of(work.log_decays[count - 1]), Rows(work.sums, work.value_dim)
    _scale(work.key_features, count * work.features, decay)
    _scale(work.totals, work.features, decay)
    for token in range(count):
        for index in range(0, work.features, LANES):
            store(work.totals, index, load(work.totals, index) + load(work.key_features, token * work.features + index))
    fill(work.out, work.value_dim, decay)
    values, sizes = (
        Rows(work.values + FIRST_KEYS * work.value_dim, work.value_dim),
        Sizes(job.features, work.value_dim, count),
    )
    matmul(sums, work.out, Matrix(work.key_features, 1, work.features), values, sizes, work.ahead)
    for row in range(FIRST_KEYS, FIRST_KEYS + count):
        if work.last_query[row] == INFINITY:
            _move_row(work, _first_keys(work), row)
    for row in range(FIRST_KEYS, work.kept):
        _move_row(work, row, row + count)


@helper
def _take_chunk(job: LinearizedJob, work: Sweep, first: int, count: int) -> None:
    _read_keys(job, work, first, count)
    _sort_rows(job, work, count)
    _find_key_features(job, work, count)
    if job.out.given:
        transpose(work.keys_across, work.rows, work.keys, work.dim, work.kept + count, job.dim)
        transpose(work.key_features_across, CHUNK, work.key_features, work.features, count, job.features)
        for member in range(job.group):
            _attend(job, work, member, first, count)
    _absorb(job, work, count)


@helper
def _take_item(job: LinearizedJob, work: Sweep, item: int) -> None:
    """With an `out`, it is one of a sample's pieces. Without, it sweeps them all, and leaves each one's past."""
    own_pieces = job.pieces if job.out.given else 1
    index = item // job.kv_heads
    work.sample, work.head, piece = index // own_pieces, item % job.kv_heads, index % own_pieces
    _read_maps(job, work)
    _read_past(job, work, index)
    for own in range(piece, piece + job.pieces // own_pieces):
        if not job.out.given:
            _write_past(job, work, job.piece_rows, job.piece_sums, work.sample * job.pieces + own)
        end = smaller((own + 1) * job.piece_tokens, _bound(job.bounds, work.sample, 1))
        for first in range(own * job.piece_tokens, end, CHUNK):
            _take_chunk(job, work, first, smaller(end - first, CHUNK))
    if job.next_rows.given:
        _write_past(job, work, job.next_rows, job.next_sums, work.sample)


@inline
def _run(queue: Queue, job: LinearizedJob, work: Sweep) -> None:
    work.ahead.count = 0
    fill(work.ones, work.value_dim + work.features, 1.0)
    item = take_item(queue)
    while item >= 0:
        _take_item(job, work, item)
        item = take_item(queue)


attention_linearized = kernel_in_arena(_lay_out, _run)
