"""The states that a sweep's pieces hand to the later ones."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.functions import exp, exp_of
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import copy, fill
from heedful._cpu.simd.vectors import fma, load, maximum, minimum, smaller, splat, store
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.job import CHUNK, FAVOR, LinearJob
from heedful._ops.linear.cpu.tokens import decay_before
from heedful._ops.linear.cpu.workspace import Workspace, row_address
from heedful._ops.linear.spec import NO_MAX


@inline
def _row(job: LinearJob, work: Workspace, piece: int, row: int) -> Floats:
    return Floats(row_address(job, work, job.summaries, piece * (job.value_dim + 3) + row))


@helper
def empty_state(job: LinearJob, work: Workspace) -> None:
    fill(work.state, (job.value_dim + 1) * work.stride, 0.0)
    fill(work.feature_max, job.features, NO_MAX)
    fill(work.reference, job.features, NO_MAX)


@helper
def write_summary(job: LinearJob, work: Workspace, first: int, end: int) -> None:
    """Of a settled state, whose sources are those of these steps."""
    for row in range(job.value_dim + 1):
        copy(_row(job, work, work.piece, row), work.state + row * work.stride, job.features)
    copy(_row(job, work, work.piece, job.value_dim + 1), work.feature_max, job.features)
    total = 0.0
    for start in range(first, end if job.log_decay.given else 0, CHUNK):  # one long sum would round each small term
        decay = 0.0
        for step in range(start, smaller(start + CHUNK, end)):
            decay += decay_before(job, work, step)
        total += decay
    _row(job, work, work.piece, job.value_dim + 2)[0] = total


@helper
def _join_summary(job: LinearJob, work: Workspace, piece: int) -> None:
    own_max, decay = _row(job, work, piece, job.value_dim + 1), _row(job, work, piece, job.value_dim + 2)[0]
    sums, stride = _row(job, work, piece, 0), job.summaries.row_stride // 4
    for feature in range(0, job.features, LANES):
        kept, added = splat(exp_of(decay)), splat(1.0)
        if job.feature_map == FAVOR:
            earlier = load(work.feature_max, feature)
            largest = maximum(earlier + splat(decay), load(own_max, feature))
            kept = exp(minimum(splat(1.0), earlier - largest + splat(decay)))
            added = exp(load(own_max, feature) - largest)
            store(work.feature_max, feature, largest)
            store(work.reference, feature, largest)
        for row in range(job.value_dim + 1):
            place = row * work.stride + feature
            store(work.state, place, fma(load(sums, row * stride + feature), added, load(work.state, place) * kept))


@helper
def join_summaries(job: LinearJob, work: Workspace, count: int) -> None:
    """Make the state that follows the first `count` pieces."""
    empty_state(job, work)
    for piece in range(count):
        _join_summary(job, work, piece)
