"""The forward and backward kernels."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import INFINITY, LOWEST, exp, log
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import dot, fill, write_row
from heedful._cpu.simd.vectors import (
    first_lane,
    fma,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    select,
    splat,
    store,
    store_sums,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.sparse.cpu.job import BLOCK_KEYS, SparseJob
from heedful._ops.sparse.cpu.products import add_weighted_rows, find_dots
from heedful._ops.sparse.cpu.query import (
    Query,
    add_to_gradient,
    find_scores,
    kernel_over,
    list_rows,
    next_block,
    own_row,
    read_own_row,
    scale_of,
)


@inline
def _number(job: SparseJob, work: Query, operand: Operand, head: int, column: int) -> Floats:
    return Floats(own_row(job, work, operand, head) + column * operand.column_stride)


@inline
def _sink(job: SparseJob, work: Query, head: int) -> float:
    return _number(job, work, job.sinks, head, 0)[0] if job.sinks.given else -INFINITY


@inline
def _weigh(job: SparseJob, work: Query, head: int) -> None:
    """One step of the online softmax."""
    scores, width, old_max = work.scores + head * BLOCK_KEYS, whole_vectors(job.value_dim), splat(work.row_max[head])
    row_max, total = old_max, splat(0.0)
    for slot in range(0, work.count, LANES):
        row_max = maximum(load(scores, slot), row_max)
    row_max = splat(lane_maximum(row_max))
    for slot in range(0, work.count, LANES):
        weights = exp(load(scores, slot) - row_max)
        store(scores, slot, weights)
        total = total + weights
    rescale = exp(old_max - row_max)
    for index in range(head * width, (head + 1) * width, LANES):
        store(work.sums, index, load(work.sums, index) * rescale)
    work.row_max[head] = first_lane(row_max)
    work.row_sum[head] = work.row_sum[head] * first_lane(rescale) + lane_sum(total)


@helper
def _attend(job: SparseJob, work: Query) -> None:
    width = whole_vectors(job.value_dim)
    fill(work.sums, job.group * width, 0.0)
    for head in range(job.group):
        sink = splat(_sink(job, work, head))
        row_max = maximum(sink, splat(LOWEST))  # a finite maximum: -inf minus -inf would be NaN
        work.row_max[head], work.row_sum[head] = first_lane(row_max), first_lane(exp(sink - row_max))
    while next_block(job, work):
        keys = list_rows(job, work, job.k, job.dim, work.key_rows, work.key_spare)
        values = list_rows(job, work, job.v, job.value_dim, work.other_rows, work.other_spare)
        find_scores(job, work, keys)
        for head in range(job.group):
            _weigh(job, work, head)
        add_weighted_rows(work.sums, values, work.scores, job.group)
    for head in range(job.group):
        total, address = work.row_sum[head], own_row(job, work, job.out, head)
        write_row(job.out, address, work.sums + head * width, job.value_dim, 0.0 if total == 0 else 1 / total, False)
        if job.stats.given:
            _number(job, work, job.stats, head, 0)[0], _number(job, work, job.stats, head, 1)[0] = (
                work.row_max[head],
                total,
            )
        if job.lse.given:
            _number(job, work, job.lse, head, 0)[0] = work.row_max[head] + first_lane(log(splat(total)))


@inline
def _start_gradients(job: SparseJob, work: Query, head: int) -> None:
    """`row_sum` gets its inverse. The delta adds in `find_dots`'s order, so that one key gives a gradient of zero."""
    width, total, products = whole_vectors(job.value_dim), _number(job, work, job.stats, head, 1)[0], splat(0.0)
    work.row_max[head], work.row_sum[head] = _number(job, work, job.stats, head, 0)[0], 0.0 if total == 0 else 1 / total
    read_own_row(job, work, work.d_out, job.d_out, head, job.value_dim, 1.0)
    read_own_row(job, work, work.sums, job.out, head, job.value_dim, 1.0)
    for index in range(head * width, (head + 1) * width, LANES):
        products = fma(load(work.sums, index), load(work.d_out, index), products)
    store_sums(work.scores, products, products, products, products)
    work.deltas[head] = work.scores[0] - (_number(job, work, job.d_lse, head, 0)[0] if job.d_lse.given else 0.0)
    if job.d_sinks.given:
        weight = first_lane(exp(splat(_sink(job, work, head) - work.row_max[head]))) * work.row_sum[head]
        _number(job, work, job.d_sinks, head, 0)[0] = 0.0 if weight == 0 else -weight * work.deltas[head]


@inline
def _differentiate_softmax(job: SparseJob, work: Query, head: int) -> None:
    """Scores become weights, and the weights' gradients those of the products."""
    row_max, inverse, delta, zero = (
        splat(work.row_max[head]),
        splat(work.row_sum[head]),
        splat(work.deltas[head]),
        splat(0.0),
    )
    for index in range(head * BLOCK_KEYS, head * BLOCK_KEYS + work.count, LANES):
        weight = exp(load(work.scores, index) - row_max) * inverse
        gradient = weight * (load(work.d_scores, index) - delta)
        gradient = gradient * load(work.slopes, index) if job.softcap else gradient
        store(work.scores, index, weight)
        store(work.d_scores, index, select(weight == zero, zero, gradient))


@helper
def _differentiate(job: SparseJob, work: Query) -> None:
    width, has_keys = whole_vectors(job.dim), False
    for head in range(job.group):
        _start_gradients(job, work, head)
    fill(work.sums, job.group * width, 0.0)
    while next_block(job, work):
        keys, has_keys = list_rows(job, work, job.k, job.dim, work.key_rows, work.key_spare), True
        values = list_rows(job, work, job.v, job.value_dim, work.other_rows, work.other_spare)
        find_scores(job, work, keys)
        find_dots(work.d_scores, values, work.d_out, job.group)
        for head in range(job.group):
            _differentiate_softmax(job, work, head)
        add_weighted_rows(work.sums, keys, work.d_scores, job.group)
        add_to_gradient(job, work, job.d_v, job.value_dim, work.d_out, work.scores)
        add_to_gradient(job, work, job.d_k, job.dim, work.q, work.d_scores)
    for head in range(job.group):
        d_q = work.sums + head * width
        write_row(job.d_q, own_row(job, work, job.d_q, head), d_q, job.dim, scale_of(job, work, head), False)
        if job.d_scales.given:
            read_own_row(job, work, work.q, job.q, head, job.dim, 1.0)
            _number(job, work, job.d_scales, head, 0)[0] = dot(work.q + head * width, d_q, job.dim) if has_keys else 0.0


sparse_forward, sparse_backward = kernel_over(_attend), kernel_over(_differentiate)
