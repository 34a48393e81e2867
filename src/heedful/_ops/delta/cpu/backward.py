"""The backward kernel. An item is a head of q and k in one sequence, with the heads of v that use it; or some of
their strips. Each part of the strips has its own copy of the gradients that are sums over them.

A write depends on the state, so going back needs each token's state again. They are recomputed from checkpoints at
three levels: one for each span of the sequence, one for each segment of a span, and for one strip, each token.

With S the state before a token, D its decay, e its error, u = beta e, and G the gradient of the state after it:

    G += q d_out'     d_u = G' k     d_v = beta d_u     d_beta = d_u . e     d_q = D S d_out + k (u . d_out)
    d_k = G u - D S d_v     G -= k d_v'     d_log_decay = the row sums of G * D S     G = D G
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import kernel_in_arena
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import copy, dot, fill, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, lane_sum, larger, load, smaller, splat, store, store_sums
from heedful._cpu.target import LANES
from heedful._ops.delta.cpu.job import SEGMENT, SPAN, STRIP, DeltaJob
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


@helper
def _reverse_strip(job: DeltaJob, work: Workspace, strip: int, count: int) -> None:
    """Take the strip's gradient back through the segment. `work.out` gets d_u."""
    gradient, dim, stride, sums = work.d_state + strip * work.strip_floats, job.dim, work.dim, work.strip_sums
    read_a, read_b = columns_times(gradient, work.k + (count - 1) * stride, dim)
    for token in range(count - 1, -1, -1):
        q, k, decays = work.q + token * stride, work.k + token * stride, work.decays + token * stride
        earlier_k, state = work.k + larger(token - 1, 0) * stride, work.history + token * work.strip_floats
        place, beta, overlap = token * work.width + strip * STRIP, splat(work.betas[token]), splat(dot(q, k, dim))
        d_out_a, d_out_b = load(work.d_out, place), load(work.d_out, place + LANES)
        d_written_a, d_written_b = fma(overlap, d_out_a, read_a), fma(overlap, d_out_b, read_b)
        store(work.out, place, d_written_a)
        store(work.out, place + LANES, d_written_b)
        written_a, written_b = load(work.errors, place) * beta, load(work.errors, place + LANES) * beta
        back = splat(-work.betas[token] if job.erases else 0.0)
        d_held_a, d_held_b = d_written_a * back, d_written_b * back
        read_a = read_b = splat(0.0)
        for row in range(dim):
            a, b = load(state, row * STRIP), load(state, row * STRIP + LANES)
            query, key, decay, earlier = splat(q[row]), splat(k[row]), splat(decays[row]), splat(earlier_k[row])
            d_a, d_b = (
                fma(query, d_out_a, load(gradient, row * STRIP)),
                fma(query, d_out_b, load(gradient, row * STRIP + LANES)),
            )
            by_writing = fma(d_a, written_a, d_b * written_b)
            d_a, d_b = fma(key, d_held_a, d_a), fma(key, d_held_b, d_b)
            by_query, by_erasing = fma(a, d_out_a, b * d_out_b), fma(a, d_held_a, b * d_held_b)
            store_sums(sums + 4 * row, by_query, by_writing, by_erasing, fma(a, d_a, b * d_b))
            d_a, d_b = d_a * decay, d_b * decay
            store(gradient, row * STRIP, d_a)
            store(gradient, row * STRIP + LANES, d_b)
            read_a, read_b = fma(d_a, earlier, read_a), fma(d_b, earlier, read_b)
        totals = work.sums + token * 4 * stride
        for index in range(0, 4 * dim, LANES):
            store(totals, index, load(totals, index) + load(sums, index))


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
    d_q, d_k, d_decays = work.rows, work.rows + work.dim, work.rows + 2 * work.dim
    k, decays, sums = work.k + row * work.dim, work.decays + row * work.dim, work.sums + row * 4 * work.dim
    place, beta, copied_token = row * work.width + work.first_column, work.betas[row], work.gradient_row + token
    own = beta * dot(work.errors + place, work.d_out + place, work.columns)
    fill(work.rows, 3 * work.dim, 0.0)
    for index in range(job.dim):
        d_q[index] = decays[index] * sums[4 * index] + k[index] * own
        if work.is_real[row]:
            d_k[index] = sums[4 * index + 1] + decays[index] * sums[4 * index + 2]
            d_decays[index] = decays[index] * sums[4 * index + 3]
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
    fill(work.sums, count * 4 * work.dim, 0.0)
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
        _keep_checkpoints(job, work, work.span_starts, work.first_token, work.end_token, SPAN) - 1, -1, -1
    ):
        start = work.first_token + span * SPAN
        end = smaller(start + SPAN, work.end_token)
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
