"""Forward mode's workspace, and filling it with a chunk's features, values and decays, each beside its tangent."""

from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Rows, Sizes, row_major
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.arena import Arena, take_floats
from heedful._cpu.simd.functions import INFINITY
from heedful._cpu.simd.lookahead import Lookahead
from heedful._cpu.simd.memory import Bytes, Floats
from heedful._cpu.simd.records import Record, record, start_of_sample
from heedful._cpu.simd.rows import copy, dot, fill, read_row
from heedful._cpu.simd.vectors import load, splat, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.features import plain_feature, plain_slope
from heedful._ops.linear.cpu.job import CHUNK, FAVOR, TangentJob

record(TangentJob)


@record
class Moving(Record):
    """A matrix and its tangent, with rows of whole vectors."""

    x: Floats
    t: Floats
    stride: int


@record
class Workspace(Record):
    sample: int
    head: int
    queries: Annotated[Moving, 1]  # features; for FAVOR at first their logarithms
    keys: Annotated[Moving, 1]
    values: Annotated[Moving, 1]  # with a column of ones
    inputs: Annotated[Moving, 1]  # rows of q or k
    key_columns: Annotated[Moving, 1]
    weights: Annotated[Moving, 1]
    sums: Annotated[Moving, 1]  # for each query
    state: Annotated[Moving, 1]  # (features, values)
    decays: Annotated[Moving, 1]  # each token's; then its sum since the start of its run
    scales: Annotated[Moving, 1]  # the logarithm of a factor that each query's sums lack
    reference: Floats  # for FAVOR, each feature's state is divided by the exponential of this
    feature_max: Floats  # and this is its largest logarithm so far
    pending: float  # the decay that the state has yet to take
    t_pending: float
    projection: Floats  # (dim, features)
    ones: Floats
    ahead: Annotated[Lookahead, 1]


@helper
def _take(arena: Arena, matrix: Moving, rows: int, columns: int) -> None:
    matrix.stride = whole_vectors(columns)
    matrix.x, matrix.t = take_floats(arena, rows * matrix.stride), take_floats(arena, rows * matrix.stride)


@helper
def lay_out(job: TangentJob, work: Workspace, arena: Arena) -> None:
    features, columns = whole_vectors(job.features), job.value_dim + 1
    _take(arena, work.queries, CHUNK, features)
    _take(arena, work.keys, 2 * CHUNK, features)  # transposing reads whole vectors of rows, from any row on
    _take(arena, work.values, CHUNK, columns)
    _take(arena, work.inputs, CHUNK, job.dim)
    _take(arena, work.key_columns, features, CHUNK)
    _take(arena, work.weights, CHUNK, CHUNK)
    _take(arena, work.sums, CHUNK, columns)
    _take(arena, work.state, features, columns)
    _take(arena, work.decays, 1, CHUNK)
    _take(arena, work.scales, 1, CHUNK)
    work.reference, work.feature_max = take_floats(arena, features), take_floats(arena, features)
    work.projection = take_floats(arena, job.dim * features if job.projection.given else 0)
    work.ones = take_floats(arena, work.state.stride + CHUNK)


@helper
def address_in(job: TangentJob, work: Workspace, operand: Operand, head: int, row: int) -> int:
    start = start_of_sample(operand, job.batch_shape, job.batch_axes, work.sample)
    return start + head * operand.head_stride + row * operand.row_stride


@helper
def read_columns(job: TangentJob, work: Workspace, target: Rows, operand: Operand, rows: int, columns: int) -> None:
    """The current head's float32 matrix, if it is given, transposed."""
    address = address_in(job, work, operand, work.head, 0) if operand.given else 0
    for row in range(rows if operand.given else 0):
        for column in range(columns):
            source = address + row * operand.row_stride + column * operand.column_stride
            target.start[column * target.stride + row] = Floats(source)[0]


@inline
def _is_real(job: TangentJob, work: Workspace, token: int) -> bool:
    if not job.key_mask.given:
        return True
    return Bytes(address_in(job, work, job.key_mask, 0, 0))[token * job.key_mask.column_stride] != 0


@helper
def _read_rows(
    job: TangentJob, work: Workspace, target: Rows, operand: Operand, tokens: tuple[int, int], size: int, of_keys: bool
) -> None:
    """Zeros for padding, and for an operand that is absent."""
    first, count = tokens
    fill(target.start, count * target.stride, 0.0)
    if operand.given:
        address = address_in(job, work, operand, work.head // job.group if of_keys else work.head, first)
        for row in range(count):
            if not of_keys or _is_real(job, work, first + row):
                read_row(target.start + row * target.stride, operand, address + row * operand.row_stride, size, 1.0)


@helper
def _find_features(job: TangentJob, work: Workspace, first: int, count: int, of_keys: bool) -> None:
    inputs, own = work.inputs, work.keys if of_keys else work.queries
    x, t = job.k if of_keys else job.q, job.t_k if of_keys else job.t_q
    _read_rows(job, work, Rows(inputs.x, inputs.stride), x, (first, count), job.dim, of_keys)
    _read_rows(job, work, Rows(inputs.t, inputs.stride), t, (first, count), job.dim, of_keys)
    if job.projection.given:
        projection, sizes = Rows(work.projection, own.stride), Sizes(count, own.stride, job.dim)
        matmul(Rows(own.x, own.stride), Floats(0), row_major(inputs.x, inputs.stride), projection, sizes, work.ahead)
        matmul(Rows(own.t, own.stride), Floats(0), row_major(inputs.t, inputs.stride), projection, sizes, work.ahead)
    else:
        copy(own.x, inputs.x, count * own.stride)
        copy(own.t, inputs.t, count * own.stride)
    if job.feature_map != FAVOR:
        for index in range(0, count * own.stride, LANES):
            feature = plain_feature(job.feature_map, load(own.x, index))
            store(own.t, index, load(own.t, index) * plain_slope(job.feature_map, load(own.x, index), feature))
            store(own.x, index, feature)


@inline
def _log_factor(job: TangentJob, work: Workspace, row: int) -> tuple[float, float]:
    """FAVOR's -|x|^2 / 2, and its tangent."""
    x, t = work.inputs.x + row * work.inputs.stride, work.inputs.t + row * work.inputs.stride
    return -0.5 * job.norm_scale * dot(x, x, job.dim), -job.norm_scale * dot(x, t, job.dim)


@helper
def load_queries(job: TangentJob, work: Workspace, first: int, count: int) -> None:
    _find_features(job, work, first, count, False)
    for row in range(count):
        work.scales.x[row] = work.scales.t[row] = 0.0
        if job.feature_map == FAVOR:
            factor, work.scales.t[row] = _log_factor(job, work, row)
            work.scales.x[row] = factor - job.log_features
            for feature in range(job.features, work.queries.stride):
                work.queries.x[row * work.queries.stride + feature] = -INFINITY


@helper
def load_keys(job: TangentJob, work: Workspace, first: int, count: int) -> None:
    """With their values and decays."""
    keys, values, decays = work.keys, work.values, work.decays
    _find_features(job, work, first, count, True)
    _read_rows(job, work, Rows(values.x, values.stride), job.v, (first, count), job.value_dim, True)
    _read_rows(job, work, Rows(values.t, values.stride), job.t_v, (first, count), job.value_dim, True)
    for row in range(count):
        values.x[row * values.stride + job.value_dim], decays.x[row], decays.t[row] = 1.0, 0.0, 0.0
        if not _is_real(job, work, first + row):
            fill(keys.x + row * keys.stride, keys.stride, -INFINITY if job.feature_map == FAVOR else 0.0)
            continue
        if job.log_decay.given:
            decays.x[row] = Floats(address_in(job, work, job.log_decay, work.head, first + row))[0]
        if job.t_log_decay.given and decays.x[row] != -INFINITY:
            decays.t[row] = Floats(address_in(job, work, job.t_log_decay, work.head, first + row))[0]
        if job.feature_map == FAVOR:
            factor, t_factor = _log_factor(job, work, row)
            for index in range(row * keys.stride, (row + 1) * keys.stride, LANES):
                store(keys.x, index, load(keys.x, index) + splat(factor))
                store(keys.t, index, load(keys.t, index) + splat(t_factor))
