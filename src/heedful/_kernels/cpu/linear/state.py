"""The state: reading and writing it, decaying it, and moving its reference."""

from heedful._kernels.cpu.jobs import Operand
from heedful._kernels.cpu.linear.job import FAVOR, LinearJob
from heedful._kernels.cpu.linear.tokens import read_into, write_from
from heedful._kernels.cpu.linear.workspace import Workspace, row_address
from heedful._kernels.cpu.simd.functions import exp, exp_of
from heedful._kernels.cpu.simd.language import helper
from heedful._kernels.cpu.simd.memory import Floats, address_of
from heedful._kernels.cpu.simd.rows import fill
from heedful._kernels.cpu.simd.vectors import all_lanes, load, maximum, minimum, splat, store
from heedful._kernels.cpu.target import LANES
from heedful._spec.linear import NO_PEAK


@helper
def read_peaks(job: LinearJob, work: Workspace, peaks: Operand, sign: float) -> None:
    if peaks.given:
        read_into(work.peaks, peaks, row_address(job, work, peaks, 0), job.features)
    for feature in range(0, job.features, LANES):
        peak = load(work.peaks, feature) * splat(sign) if peaks.given else splat(NO_PEAK)
        store(work.peaks, feature, peak)
        store(work.reference, feature, peak)


@helper
def read_state_row(job: LinearJob, work: Workspace, target: Floats, values: Operand, totals: Operand, row: int) -> None:
    """The last row is the totals. A part that is not given is zeros."""
    part = values if row < job.value_dim else totals
    if part.given:
        read_into(target, part, row_address(job, work, part, row), job.features)
    else:
        fill(target, job.features, 0.0)


@helper
def write_state_row(job: LinearJob, work: Workspace, source: Floats, row: int) -> None:
    part = job.last_values if row < job.value_dim else job.last_totals
    write_from(part, row_address(job, work, part, row), source, job.features, 1.0)


@helper
def write_peaks(job: LinearJob, work: Workspace) -> None:
    if job.last_peaks.given:
        write_from(job.last_peaks, row_address(job, work, job.last_peaks, 0), work.peaks, job.features, 1.0)


@helper
def move_reference(job: LinearJob, work: Workspace, newcomer: Floats) -> None:
    """Find `work.keep`: the pending decay, and for FAVOR a move of the reference up to the peaks.

    `newcomer` is null, or the projection of the first source, which the peaks should include.
    """
    pending, work.pending = work.pending, 0.0
    if job.feature_map != FAVOR:
        fill(work.keep, job.features, exp_of(pending))
        return
    for feature in range(0, job.features, LANES):
        peak = maximum(load(work.peaks, feature) + splat(pending), splat(NO_PEAK))
        if address_of(newcomer):
            peak = maximum(load(newcomer, feature) + splat(work.offsets[0]) + splat(work.remainders[0]), peak)
        # Only rounding can make this positive, but with huge keys that is enough to overflow.
        exponent = minimum(splat(1.0), load(work.reference, feature) - peak + splat(pending))
        store(work.keep, feature, exp(exponent))
        store(work.reference, feature, peak)
        store(work.peaks, feature, peak)


@helper
def rescale_state(job: LinearJob, work: Workspace) -> None:
    state, stride = work.state, work.stride
    for feature in range(0, job.features, LANES):
        keep = load(work.keep, feature)
        if not all_lanes(keep == splat(1.0)):  # without decay, peaks soon stop moving
            for index in range(feature, (job.value_dim + 1) * stride, stride):
                store(state, index, load(state, index) * keep)


@helper
def settle_state(job: LinearJob, work: Workspace) -> None:
    """Apply the pending decay, and make the reference the peaks."""
    move_reference(job, work, Floats(0))
    rescale_state(job, work)
