"""What a token brings to a sweep, as a key or as a query, and what a query takes from it.

A token's FAVOR log-features are (projection + offset) + remainder. The offset may be huge, so every sweep adds it first
and rounds alike: the backward pass then finds the forward pass's weights, whose sum is one. The remainder is small, and
is added only after the reference has cancelled the rest.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import INFINITY, exp_of, log
from heedful._cpu.simd.lookahead import prefetch_operand
from heedful._cpu.simd.memory import Bytes, Floats
from heedful._cpu.simd.rows import dot, read_row, write_row
from heedful._cpu.simd.vectors import first_lane, load, splat, store
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.job import FAVOR, OUTPUTS, LinearJob
from heedful._ops.linear.cpu.workspace import Workspace, address_in, row_address


@helper
def read_into(target: Floats, operand: Operand, address: int, count: int) -> None:
    read_row(target, operand, address, count, 1.0)


@helper
def write_from(operand: Operand, address: int, source: Floats, count: int, factor: float) -> None:
    write_row(operand, address, source, count, factor, False)


@inline
def number_at(job: LinearJob, work: Workspace, operand: Operand, token: int) -> Floats:
    return Floats(row_address(job, work, operand, token))


@inline
def token_at(work: Workspace, step: int, length: int) -> int:
    return length - 1 - step if work.reversed else step


@helper
def is_real(job: LinearJob, work: Workspace, token: int) -> bool:
    mask = job.key_mask
    return not mask.given or Bytes(row_address(job, work, mask, 0))[token * mask.column_stride] != 0


@helper
def decay_before(job: LinearJob, work: Workspace, step: int) -> float:
    """The log of the decay between this step of the sweep and the one before."""
    token = job.k_length - step if work.reversed else step
    if job.log_decay.given and token < job.k_length and is_real(job, work, token):
        return number_at(job, work, job.log_decay, token)[0]
    return 0.0


@inline
def _log_factor(job: LinearJob, row: Floats) -> float:
    """The term that all of a row's FAVOR log-features share."""
    return dot(row, row, job.dim) * job.norm_scale * -0.5


@helper
def read_key(job: LinearJob, work: Workspace, token: int, row: Floats, values: Floats) -> tuple[bool, float, float]:
    """Read k and [v, 1]. Tell whether the token takes part, then its offset and remainder."""
    if not is_real(job, work, token):
        return False, 0.0, 0.0
    read_into(row, job.k, address_in(job, work, job.k, work.kv_head, token), job.dim)
    read_into(values, job.v, address_in(job, work, job.v, work.kv_head, token), job.value_dim)
    values[job.value_dim] = 1.0
    return True, _log_factor(job, row) if job.feature_map == FAVOR else 0.0, 0.0


@helper
def read_query(job: LinearJob, work: Workspace, token: int, row: Floats, values: Floats) -> tuple[bool, float, float]:
    """Like `read_key`. In the backward pass its values are the gradient of [weighted sum of v, sum of weights].

    For FAVOR, the sum of weights is divided out of the log-features, where it cannot overflow.
    """
    read_into(row, job.q, row_address(job, work, job.q, token), job.dim)
    if job.sweep == OUTPUTS:
        return True, 0.0, 0.0
    favor, stats = job.feature_map == FAVOR, number_at(job, work, job.stats, token)
    offset, stat = stats[0], stats[job.stats.column_stride // 4]
    if stat == -INFINITY if favor else stat == 0 and job.normalize:
        return False, 0.0, 0.0
    read_into(values, job.d_out, row_address(job, work, job.d_out, token), job.value_dim)
    d_log_total = number_at(job, work, job.d_lse, token)[0] if job.d_lse.given else 0.0
    if job.normalize:
        read_into(work.out_row, job.out, row_address(job, work, job.out, token), job.value_dim)
        d_log_total -= dot(values, work.out_row, job.value_dim)
    if favor:
        factor = 1.0 if job.normalize else exp_of(_log_factor(job, row) - offset + stat - job.log_features)
    else:
        factor = 1.0 / stat if job.normalize else 1.0
        d_log_total = d_log_total / stat if stat != 0 else 0.0
    for column in range(0, job.value_dim, LANES):
        store(values, column, load(values, column) * splat(factor))
    values[job.value_dim] = d_log_total
    return True, offset, -stat if favor else 0.0


@helper
def write_output(
    job: LinearJob, work: Workspace, token: int, row: Floats, sums: Floats, offset: float, decay: float
) -> None:
    """Write the results of the query in `row`. Its `sums` of [v, 1] have the offset in them, and lack the decay."""
    total, favor, log_scale = sums[job.value_dim], job.feature_map == FAVOR, decay
    if favor and (job.lse.given or not job.normalize):
        log_scale += _log_factor(job, row) - offset - job.log_features
    factor = exp_of(log_scale) if not job.normalize else 1.0 / total if total != 0 else 0.0
    write_from(job.out, row_address(job, work, job.out, token), sums, job.value_dim, factor)
    if job.stats.given or job.lse.given:
        log_total = first_lane(log(splat(total)))
        if job.stats.given:
            stats = number_at(job, work, job.stats, token)
            stats[0], stats[1] = offset, log_total + decay if favor else total * exp_of(decay)
        if job.lse.given:
            number_at(job, work, job.lse, token)[0] = log_total + log_scale


@helper
def prefetch_keys(job: LinearJob, work: Workspace, step: int, count: int) -> None:
    """Prefetch what `read_key` needs for `count` steps from this one."""
    token = job.k_length - step - count if work.reversed else step
    prefetch_operand(work.ahead, job.v, address_in(job, work, job.v, work.kv_head, token), count, job.value_dim)
    prefetch_operand(work.ahead, job.k, address_in(job, work, job.k, work.kv_head, token), count, job.dim)


@helper
def prefetch_queries(job: LinearJob, work: Workspace, step: int, count: int) -> None:
    token = job.q_length - step - count if work.reversed else step
    prefetch_operand(work.ahead, job.out, row_address(job, work, job.out, token), count, job.value_dim)
    if job.d_out.given:
        prefetch_operand(work.ahead, job.d_out, row_address(job, work, job.d_out, token), count, job.value_dim)
    prefetch_operand(work.ahead, job.q, row_address(job, work, job.q, token), count, job.dim)
