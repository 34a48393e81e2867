"""The backward kernel. An item is a head of q and k in one sequence, with the heads of v that use it; or some of
their strips. Each part of the strips has its own copy of the gradients that are sums over them.

A write depends on the state, so going back needs each token's state again. They are recomputed from checkpoints at
three levels: one for each span of the sequence, one for each segment of a span, and for one strip, each token.

With S the state before a token, D its decay, e its error, u = beta e, and G the gradient of the state after it:

    G += q d_out'     d_u = G' k     d_v = beta d_u     d_beta = d_u . e     d_q = D S d_out + k (u . d_out)
    d_k = G u - D S d_v     G -= k d_v'     d_log_decay = the row sums of G * D S     G = D G
"""

from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import copy, dot, fill, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import Vec, fma, lane_sum, larger, load, smaller, splat, store, store_sums
from heedful._cpu.target import LANES
from heedful._ops.delta.cpu.job import SEGMENT, STRIP, DeltaJob
from heedful._ops.delta.cpu.tokens import advance, advance_strip, columns_times, load_segment, read_rows
from heedful._ops.delta.cpu.workspace import (
    Workspace,
    address_in,
    copy_state,
    lay_out,
    read_state,
    select_head,
    write_columns,
    write_state,
)

Pair = tuple[Vec, Vec]


class _Token(NamedTuple):
    """Its rows, and its two vectors of each row of v's width."""

    q: Floats
    k: Floats
    decays: Floats
    earlier_k: Floats
    state: Floats
    d_out: Pair
    written: Pair
    d_held: Pair


@inline
def _dot(x: Pair, y: Pair) -> Vec:
    return fma(x[0], y[0], x[1] * y[1])


@inline
def _add_multiple(x: Pair, factor: float, y: Pair) -> Pair:
    return fma(splat(factor), y[0], x[0]), fma(splat(factor), y[1], x[1])


@inline
def _reverse_row(token: _Token, gradient: Floats, row: int, read: Pair) -> tuple[Vec, Vec, Vec, Pair]:
    """Its terms of d_q, of d_k and of d_log_decay; and G' k for the token before, so far."""
    decay = splat(token.decays[row])
    decayed = load(token.state, row * STRIP) * decay, load(token.state, row * STRIP + LANES) * decay
    d = _add_multiple((load(gradient, row * STRIP), load(gradient, row * STRIP + LANES)), token.q[row], token.d_out)
    by_key = fma(decayed[0], token.d_held[0], fma(decayed[1], token.d_held[1], _dot(d, token.written)))
    d = _add_multiple(d, token.k[row], token.d_held)
    by_decay, d = _dot(decayed, d), (d[0] * decay, d[1] * decay)
    store(gradient, row * STRIP, d[0])
    store(gradient, row * STRIP + LANES, d[1])
    return _dot(decayed, token.d_out), by_key, by_decay, _add_multiple(read, token.earlier_k[row], d)


@inline
def _reverse_token(job: DeltaJob, work: Workspace, token: _Token, gradient: Floats, totals: Floats) -> Pair:
    """Add to its `totals`: each row's d_q and d_k; then terms of d_log_decay, one for each row if it has channels."""
    sums, by_decays, zero, even = work.strip_sums, work.strip_sums + 2 * work.dim, splat(0.0), job.dim - job.dim % 2
    read, by_decay = (zero, zero), zero
    for row in range(0, even, 2):
        a, b, first, read = _reverse_row(token, gradient, row, read)
        c, d, second, read = _reverse_row(token, gradient, row + 1, read)
        store_sums(sums + 2 * row, a, b, c, d)
        if job.d_channel_log_decay.given:
            store_sums(by_decays + row, first, second, zero, zero)
        by_decay = by_decay + (first + second)
    if job.dim % 2:
        a, b, last, read = _reverse_row(token, gradient, even, read)
        store_sums(sums + 2 * even, a, b, zero, zero)
        by_decays[even], by_decay = lane_sum(last), by_decay + last
    if not job.d_channel_log_decay.given:
        fill(by_decays, job.dim, 0.0)
        store(by_decays, 0, by_decay)
    for index in range(0, 3 * work.dim, LANES):
        store(totals, index, load(totals, index) + load(sums, index))
    return read


@helper
def _reverse_strip(job: DeltaJob, work: Workspace, strip: int, count: int) -> None:
    """Take the strip's gradient back through the segment. `work.out` gets d_u."""
    gradient, stride = work.d_state + strip * work.strip_floats, work.dim
    read = columns_times(gradient, work.k + (count - 1) * stride, job.dim)
    for index in range(count - 1, -1, -1):
        q, k, place = work.q + index * stride, work.k + index * stride, index * work.width + strip * STRIP
        d_out, beta = (load(work.d_out, place), load(work.d_out, place + LANES)), splat(work.betas[index])
        d_written, back = (
            _add_multiple(read, dot(q, k, job.dim), d_out),
            splat(-work.betas[index] if job.erases else 0.0),
        )
        store(work.out, place, d_written[0])
        store(work.out, place + LANES, d_written[1])
        token = _Token(
            q,
            k,
            work.decays + index * stride,
            work.k + larger(index - 1, 0) * stride,
            work.history + index * work.strip_floats,
            d_out,
            (load(work.errors, place) * beta, load(work.errors, place + LANES) * beta),
            (d_written[0] * back, d_written[1] * back),
        )
        read = _reverse_token(job, work, token, gradient, work.sums + index * 3 * stride)


@helper
def _write_key_row(
    job: DeltaJob,
    work: Workspace,
    operand: Operand,
    token: int,
    gradient: Floats,
    unit: Floats,
    norm: float,
    scale: float,
) -> None:
    """For q or k, whose row `unit` is the input's times both factors: the normalising one, and a scale."""
    if job.normalize_qk and scale != 0:
        along = splat(-dot(gradient, unit, job.dim) / (scale * scale))
        for index in range(0, job.dim, LANES):
            store(gradient, index, fma(along, load(unit, index), load(gradient, index)))
    address = address_in(job, work, operand, work.head // job.group, work.gradient_row + token)
    write_row(operand, address, gradient, job.dim, norm * scale, work.head % job.group > 0)


@helper
def _write_token(job: DeltaJob, work: Workspace, token: int, row: int) -> None:
    k, sums = work.k + row * work.dim, work.sums + row * 3 * work.dim
    d_q, d_k, d_decays = work.rows, work.rows + work.dim, sums + 2 * work.dim
    place, beta, copied_token = row * work.width + work.first_column, work.betas[row], work.gradient_row + token
    own = beta * dot(work.errors + place, work.d_out + place, work.columns)
    fill(work.rows, 2 * work.dim, 0.0)
    for index in range(job.dim):
        d_q[index], d_k[index] = sums[2 * index] + k[index] * own, sums[2 * index + 1]
    if not work.is_real[row]:
        fill(d_k, work.dim, 0.0)
        fill(d_decays, work.dim, 0.0)
    _write_key_row(job, work, job.d_q, token, d_q, work.q + row * work.dim, work.q_factors[row], job.scale)
    _write_key_row(job, work, job.d_k, token, d_k, k, work.k_factors[row], 1.0)
    write_columns(job, work, job.d_v, token, work.out + row * work.width, beta)
    if job.d_beta.given:
        d_beta = dot(work.out + place, work.errors + place, work.columns)
        Floats(address_in(job, work, job.d_beta, work.head, copied_token))[0] = d_beta
    if job.d_channel_log_decay.given:
        address = address_in(job, work, job.d_channel_log_decay, work.head, copied_token)
        write_row(job.d_channel_log_decay, address, d_decays, job.dim, 1.0, False)
    if job.d_log_decay.given:
        total = splat(0.0)
        for index in range(0, job.dim, LANES):
            total = total + load(d_decays, index)
        Floats(address_in(job, work, job.d_log_decay, work.head, copied_token))[0] = lane_sum(total)


@helper
def _reverse_segment(job: DeltaJob, work: Workspace, start: Floats, first: int, count: int) -> None:
    load_segment(job, work, first, count)
    read_rows(job, work, work.d_out, job.d_out, first, count, False)
    for row in range(count):
        d_out = work.d_out + row * work.width
        if not work.is_real[row] and dot(d_out, d_out, job.value_dim) == 0:  # padding that no one reads may be NaN
            fill(work.q + row * work.dim, job.dim, 0.0)
            work.q_factors[row] = 0.0
    fill(work.sums, count * 3 * work.dim, 0.0)
    for strip in range(work.first_strip, work.end_strip):
        copy(work.history, start + strip * work.strip_floats, work.strip_floats)
        advance_strip(job, work, work.history, work.strip_floats, strip, count)
        _reverse_strip(job, work, strip, count)
    for row in range(count):
        _write_token(job, work, first + row, row)


@helper
def _keep_checkpoints(job: DeltaJob, work: Workspace, target: Floats, first: int, end: int, spacing: int) -> int:
    """Of `work.state` before every `spacing`-th of these tokens. Give their number."""
    count = (end - first + spacing - 1) // spacing
    for index in range(count):
        copy_state(work, target + index * work.state_floats, work.state)
        for start in range(0, spacing if index + 1 < count else 0, SEGMENT):
            advance(job, work, first + index * spacing + start, SEGMENT)
    return count


@helper
def _reverse_head(job: DeltaJob, work: Workspace) -> None:
    read_state(job, work, work.state, job.state)
    read_state(job, work, work.d_state, job.d_new_state)
    for span in range(
        _keep_checkpoints(job, work, work.span_starts, work.first_token, work.end_token, job.span) - 1, -1, -1
    ):
        start = work.first_token + span * job.span
        end = smaller(start + job.span, work.end_token)
        copy_state(work, work.state, work.span_starts + span * work.state_floats)
        for segment in range(_keep_checkpoints(job, work, work.segment_starts, start, end, SEGMENT) - 1, -1, -1):
            first = start + segment * SEGMENT
            _reverse_segment(
                job, work, work.segment_starts + segment * work.state_floats, first, smaller(end - first, SEGMENT)
            )
    if job.d_state.given:
        write_state(job, work, job.d_state, work.d_state)


@inline
def _run(queue: Queue, job: DeltaJob, work: Workspace) -> None:
    fill(work.strip_sums, 4 * work.dim, 0.0)
    item = take_item(queue)
    while item >= 0:
        for member in range(job.group):
            select_head(job, work, item // job.parts * job.group + member, item % job.parts)
            _reverse_head(job, work)
        item = take_item(queue)


delta_backward = kernel_in_arena(lay_out, _run)
