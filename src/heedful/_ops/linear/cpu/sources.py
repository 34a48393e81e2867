"""Choosing a chunk, forming its sources' features, and adding them to the state.

A FAVOR feature is exp(log-feature - reference), with a reference for each feature. That is the largest log-feature up
to the chunk's first token, so no later token affects it, and every reader sees a source that attains it. A source that
exceeds it by too much starts the next chunk. Decay within a chunk is a factor on each source and its inverse on each
reader, so a chunk also ends before that factor gets too large.
"""

from heedful._cpu.compiler.language import helper
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Rows, Sizes, row_major, transposed
from heedful._cpu.simd.functions import INFINITY, exp, exp_of, log
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import all_lanes, lane_maximum, load, maximum, splat, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.features import plain_feature
from heedful._ops.linear.cpu.job import FAVOR, LinearJob
from heedful._ops.linear.cpu.state import move_reference
from heedful._ops.linear.cpu.tokens import decay_before, read_key, read_query, token_at
from heedful._ops.linear.cpu.workspace import Workspace

# A reader's features underflow below exp(-87). Against sources of up to exp(40), that loses under exp(-47) of its sum.
_MOST_EXCESS = 40.0
_MOST_DECAY = 16.0  # up to here, float32 holds an exponent to a millionth


@helper
def select_chunk(job: LinearJob, work: Workspace, start: int, most: int) -> None:
    """Take up to `most` steps from `start`: fewer, if they decay too fast."""
    work.start, work.count, total = start, most, 0.0
    if job.log_decay.given:
        work.pending += decay_before(job, work, start)
    for place in range(most):
        if place and job.log_decay.given:
            total += decay_before(job, work, start + place)
        if not -_MOST_DECAY <= total <= _MOST_DECAY:
            work.count = place
            return
        work.decays[place] = total


@helper
def project_rows(job: LinearJob, work: Workspace, target: Floats, rows: Floats, count: int) -> None:
    projection, sizes = Rows(work.projection, work.stride), Sizes(count, whole_vectors(job.features), job.dim)
    matmul(Rows(target, work.stride), Floats(0), row_major(rows, work.dim), projection, sizes, work.ahead)


@helper
def _read_sources(job: LinearJob, work: Workspace) -> None:
    slot = 0
    for place in range(work.count):
        row = work.rows + slot * work.dim if job.projection.given else work.sources + slot * work.stride
        values, step = work.values + slot * work.width, work.start + place
        if work.reversed:
            present, offset, remainder = read_query(job, work, token_at(work, step, job.q_length), row, values)
        else:
            present, offset, remainder = read_key(job, work, step, row, values)
        if present:
            work.places[slot], work.offsets[slot] = place, offset
            work.remainders[slot] = remainder - work.decays[place]
            slot += 1
    work.slots = slot
    if job.projection.given:
        project_rows(job, work, work.sources, work.rows, slot)


@helper
def _exponentiate(job: LinearJob, work: Workspace) -> None:
    reference, features = work.reference, job.features
    for slot in range(work.slots):
        row, excess = work.sources + slot * work.stride, splat(-INFINITY)
        offset, remainder = splat(work.offsets[slot]), splat(work.remainders[slot])
        for feature in range(0, features, LANES):
            exponent = load(row, feature) + offset - load(reference, feature) + remainder
            store(row, feature, exp(exponent))
            excess = maximum(exponent, excess)
        if lane_maximum(excess) > _MOST_EXCESS and work.places[slot] > 0:
            work.count, work.slots = work.places[slot], slot
            return


@helper
def _raise_max(job: LinearJob, work: Workspace) -> None:
    sources, stride, end = work.sources, work.stride, work.slots * work.stride
    for feature in range(0, job.features, LANES):
        largest = splat(1.0)
        for index in range(feature, end, stride):
            largest = maximum(load(sources, index), largest)
        if not all_lanes(largest == splat(1.0)):
            store(work.feature_max, feature, load(work.reference, feature) + log(largest))


@helper
def stage_sources(job: LinearJob, work: Workspace) -> None:
    """Fill `work.sources` and `work.values`, which may shorten the chunk, and find the state's `work.rescale`."""
    _read_sources(job, work)
    starts_with_source = work.slots > 0 and work.places[0] == 0
    move_reference(job, work, work.sources if starts_with_source else Floats(0))
    if job.feature_map == FAVOR:
        _exponentiate(job, work)
        _raise_max(job, work)
    else:
        for slot in range(work.slots):
            row, factor = work.sources + slot * work.stride, splat(exp_of(work.remainders[slot]))
            for feature in range(0, job.features, LANES):
                store(row, feature, plain_feature(job.feature_map, load(row, feature)) * factor)


@helper
def absorb_sources(job: LinearJob, work: Workspace) -> None:
    values, sources = transposed(row_major(work.values, work.width)), Rows(work.sources, work.stride)
    sizes = Sizes(job.value_dim + 1, whole_vectors(job.features), work.slots)
    matmul(Rows(work.state, work.stride), work.ones, values, sources, sizes, work.ahead)
    work.pending = work.decays[work.count - 1]
