"""The state: reading and writing it, decaying it, and moving its reference."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import exp, exp_of
from heedful._cpu.simd.memory import Floats, address_of
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.vectors import all_lanes, load, maximum, minimum, splat, store
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.job import FAVOR, LinearJob
from heedful._ops.linear.cpu.tokens import read_into, write_from
from heedful._ops.linear.cpu.workspace import Workspace, row_address
from heedful._ops.linear.spec import NO_MAX


@helper
def read_max(job: LinearJob, work: Workspace, feature_max: Operand, sign: float) -> None:
    if feature_max.given:
        read_into(work.feature_max, feature_max, row_address(job, work, feature_max, 0), job.features)
    for feature in range(0, job.features, LANES):
        largest = load(work.feature_max, feature) * splat(sign) if feature_max.given else splat(NO_MAX)
        store(work.feature_max, feature, largest)
        store(work.reference, feature, largest)


@helper
def read_state_row(
    job: LinearJob, work: Workspace, target: Floats, values: Operand, feature_sums: Operand, row: int
) -> None:
    """The last row is the feature_sums. A part that is not given is zeros."""
    part = values if row < job.value_dim else feature_sums
    if part.given:
        read_into(target, part, row_address(job, work, part, row), job.features)
    else:
        fill(target, job.features, 0.0)


@helper
def write_state_row(job: LinearJob, work: Workspace, source: Floats, row: int) -> None:
    part = job.last_values if row < job.value_dim else job.last_feature_sums
    write_from(part, row_address(job, work, part, row), source, job.features, 1.0)


@helper
def write_max(job: LinearJob, work: Workspace) -> None:
    if job.last_feature_max.given:
        write_from(
            job.last_feature_max, row_address(job, work, job.last_feature_max, 0), work.feature_max, job.features, 1.0
        )


@helper
def move_reference(job: LinearJob, work: Workspace, newcomer: Floats) -> None:
    """Find `work.rescale`: the pending decay, and for FAVOR a move of the reference up to the feature_max.

    `newcomer` is null, or the projection of the first source, which the feature_max should include.
    """
    pending, work.pending = work.pending, 0.0
    if job.feature_map != FAVOR:
        fill(work.rescale, job.features, exp_of(pending))
        return
    for feature in range(0, job.features, LANES):
        largest = maximum(load(work.feature_max, feature) + splat(pending), splat(NO_MAX))
        if address_of(newcomer):
            largest = maximum(load(newcomer, feature) + splat(work.offsets[0]) + splat(work.remainders[0]), largest)
        # Only rounding can make this positive, but with huge keys that is enough to overflow.
        exponent = minimum(splat(1.0), load(work.reference, feature) - largest + splat(pending))
        store(work.rescale, feature, exp(exponent))
        store(work.reference, feature, largest)
        store(work.feature_max, feature, largest)


@helper
def rescale_state(job: LinearJob, work: Workspace) -> None:
    state, stride = work.state, work.stride
    for feature in range(0, job.features, LANES):
        rescale = load(work.rescale, feature)
        if not all_lanes(rescale == splat(1.0)):  # without decay, feature_max soon stop moving
            for index in range(feature, (job.value_dim + 1) * stride, stride):
                store(state, index, load(state, index) * rescale)


@helper
def settle_state(job: LinearJob, work: Workspace) -> None:
    """Apply the pending decay, and make the reference the feature_max."""
    move_reference(job, work, Floats(0))
    rescale_state(job, work)
