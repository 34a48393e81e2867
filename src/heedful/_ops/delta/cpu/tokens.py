"""Reading a segment's tokens, and taking a strip of the state through them."""

import math

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.dtypes import element_bytes, read_element
from heedful._cpu.simd.memory import CACHE_LINE, Bytes, Floats, prefetch
from heedful._cpu.simd.rows import dot, fill, read_row
from heedful._cpu.simd.steps import on_floats
from heedful._cpu.simd.vectors import Vec, first_lane, fma, load, splat, square_root, store
from heedful._cpu.target import LANES
from heedful._ops.delta.cpu.job import SEGMENT, STRIP, DeltaJob
from heedful._ops.delta.cpu.workspace import Workspace, address_in
from heedful._ops.delta.spec import NORM_EPSILON

_LOG2_E = math.log2(math.e)
_exp2 = on_floats("exp2")  # correctly rounded: a mild decay's error is repeated at every token


@helper
def read_rows(
    job: DeltaJob, work: Workspace, target: Floats, operand: Operand, first: int, count: int, of_keys: bool
) -> None:
    """Of q or k; or else of v's heads, as wide as v. The next segment's are prefetched."""
    size, stride = job.dim if of_keys else job.value_dim, work.dim if of_keys else work.width
    address = address_in(job, work, operand, work.head // job.group if of_keys else work.head, first)
    for row in range(count):
        store(target, (row + 1) * stride - LANES, splat(0.0))
        read_row(target + row * stride, operand, address + row * operand.row_stride, size, 1.0)
        for offset in range(0, size * element_bytes(operand.dtype), CACHE_LINE):
            prefetch(address + (row + SEGMENT) * operand.row_stride + offset)


@inline
def _gate(job: DeltaJob, work: Workspace, operand: Operand, token: int, default: float) -> float:
    if not operand.given:
        return default
    return first_lane(read_element(address_in(job, work, operand, work.head, token), operand.dtype))


@helper
def _normalize(job: DeltaJob, row: Floats, scale: float) -> float:
    factor = 1.0 / first_lane(square_root(splat(dot(row, row, job.dim) + NORM_EPSILON))) if job.normalize_qk else 1.0
    for index in range(0, job.dim, LANES):
        store(row, index, load(row, index) * splat(factor * scale))
    return factor


@helper
def _find_decays(job: DeltaJob, work: Workspace, factors: Floats, token: int) -> None:
    shared, channels = splat(_gate(job, work, job.log_decay, token, 0.0)), job.channel_log_decay
    if not channels.given:
        fill(factors, job.dim, first_lane(_exp2(shared * splat(_LOG2_E))))
        return
    read_row(factors, channels, address_in(job, work, channels, work.head, token), job.dim, 1.0)
    for index in range(0, job.dim, LANES):
        store(factors, index, _exp2((load(factors, index) + shared) * splat(_LOG2_E)))


@helper
def load_segment(job: DeltaJob, work: Workspace, first: int, count: int) -> None:
    read_rows(job, work, work.q, job.q, first, count, True)
    read_rows(job, work, work.k, job.k, first, count, True)
    read_rows(job, work, work.v, job.v, first, count, False)
    key_mask = Bytes(address_in(job, work, job.key_mask, 0, 0) if job.key_mask.given else 0)
    for row in range(count):
        k, decays, token = work.k + row * work.dim, work.decays + row * work.dim, first + row
        work.is_real[row] = key_mask[token * job.key_mask.column_stride] if job.key_mask.given else 1
        if work.is_real[row]:
            work.betas[row] = _gate(job, work, job.beta, token, 1.0)
            _find_decays(job, work, decays, token)
        else:
            work.betas[row] = 0.0
            fill(k, job.dim, 0.0)
            fill(decays, job.dim, 1.0)
            fill(work.v + row * work.width, work.width, 0.0)
        work.q_factors[row], work.k_factors[row] = (
            _normalize(job, work.q + row * work.dim, job.scale),
            _normalize(job, k, 1.0),
        )
        for index in range(0, job.dim, LANES):
            store(
                work.erasers + row * work.dim, index, load(k, index) * load(decays, index) if job.erases else splat(0.0)
            )
    fill(work.erasers + count * work.dim, job.dim, 0.0)


@inline
def columns_times(strip: Floats, row: Floats, dim: int) -> tuple[Vec, Vec]:
    a = b = splat(0.0)
    for index in range(dim):
        x = splat(row[index])
        a, b = fma(load(strip, index * STRIP), x, a), fma(load(strip, index * STRIP + LANES), x, b)
    return a, b


@inline
def _take_tokens(
    job: DeltaJob, work: Workspace, state: Floats, step: int, strip: int, count: int, reads: bool, erases: bool
) -> None:
    """One pass over the strip decays it, writes to it, and reads it for the query and for the next token's key."""
    dim, stride = job.dim, work.dim
    held_a, held_b = columns_times(state, work.erasers, dim if erases else 0)
    for token in range(count):
        q, k, decays = work.q + token * stride, work.k + token * stride, work.decays + token * stride
        next_eraser, place = work.erasers + (token + 1) * stride, token * work.width + strip * STRIP
        error_a, error_b = load(work.v, place) - held_a, load(work.v, place + LANES) - held_b
        store(work.errors, place, error_a)
        store(work.errors, place + LANES, error_b)
        written_a, written_b = error_a * splat(work.betas[token]), error_b * splat(work.betas[token])
        out_a = out_b = held_a = held_b = splat(0.0)
        source, target = state + token * step, state + (token + 1) * step
        for row in range(dim):
            decay, key, query, eraser = splat(decays[row]), splat(k[row]), splat(q[row]), splat(next_eraser[row])
            a = fma(key, written_a, load(source, row * STRIP) * decay)
            b = fma(key, written_b, load(source, row * STRIP + LANES) * decay)
            store(target, row * STRIP, a)
            store(target, row * STRIP + LANES, b)
            if reads:
                out_a, out_b = fma(a, query, out_a), fma(b, query, out_b)
            if erases:
                held_a, held_b = fma(a, eraser, held_a), fma(b, eraser, held_b)
        store(work.out, place, out_a)
        store(work.out, place + LANES, out_b)


@helper
def advance_strip(job: DeltaJob, work: Workspace, state: Floats, step: int, strip: int, count: int) -> None:
    """Each token's state goes `step` floats after the one before."""
    if job.d_out.given:  # as constants, so that each gets a loop with only its own products
        _take_tokens(job, work, state, step, strip, count, False, True)
    elif job.erases:
        _take_tokens(job, work, state, step, strip, count, True, True)
    else:
        _take_tokens(job, work, state, step, strip, count, True, False)


@helper
def advance(job: DeltaJob, work: Workspace, first: int, count: int) -> None:
    """Take `work.state` through a segment."""
    load_segment(job, work, first, count)
    for strip in range(work.first_strip, work.end_strip):
        advance_strip(job, work, work.state + strip * work.strip_floats, 0, strip, count)
