"""The kernel for one new token: each row of the state is read, updated, used and written in a single pass."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.simd.functions import LOWEST, exp
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.vectors import (
    fma,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    minimum,
    splat,
    store,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.features import plain_feature
from heedful._ops.linear.cpu.job import FAVOR, LinearJob
from heedful._ops.linear.cpu.sources import project_rows, select_chunk, stage_sources
from heedful._ops.linear.cpu.state import read_max, read_state_row, write_max, write_state_row
from heedful._ops.linear.cpu.tokens import read_query, write_output
from heedful._ops.linear.cpu.workspace import Workspace, kernel_over


@helper
def _stage_query(job: LinearJob, work: Workspace) -> float:
    """Put the query's features in a row at `work.readers`, and return its offset."""
    row, features, offset = work.readers, job.features, 0.0
    read_query(job, work, 0, work.reader_rows if job.projection.given else row, work.probes)
    if job.projection.given:
        project_rows(job, work, row, work.reader_rows, 1)
    if job.feature_map == FAVOR:
        for feature in range(features, whole_vectors(features)):
            row[feature] = LOWEST
        largest = splat(LOWEST)
        for feature in range(0, features, LANES):
            largest = maximum(load(row, feature) + load(work.reference, feature), largest)
        offset = -lane_maximum(largest)
    for feature in range(0, features, LANES):
        x = load(row, feature)
        if job.feature_map == FAVOR:
            store(row, feature, exp(minimum(splat(1.0), x + splat(offset) + load(work.reference, feature))))
        else:
            store(row, feature, plain_feature(job.feature_map, x))
    for feature in range(features, whole_vectors(features)):
        row[feature] = 0.0
    return offset


@helper
def _step(job: LinearJob, work: Workspace) -> None:
    read_max(job, work, job.feature_max, 1.0)
    select_chunk(job, work, 0, 1)
    stage_sources(job, work)
    if work.slots == 0:
        fill(work.sources, job.features, 0.0)
        fill(work.values, work.width, 0.0)
    offset = _stage_query(job, work)

    state, rescale, key, query, features = work.state, work.rescale, work.sources, work.readers, job.features
    for row in range(job.value_dim + 1):
        read_state_row(job, work, state, job.values, job.feature_sums, row)
        value, total = splat(work.values[row]), splat(0.0)
        for feature in range(0, features, LANES):
            updated = fma(load(state, feature), load(rescale, feature), load(key, feature) * value)
            store(state, feature, updated)
            total = fma(updated, load(query, feature), total)
        work.rows[row] = lane_sum(total)
        if job.last_values.given:
            write_state_row(job, work, state, row)
    write_max(job, work)
    write_output(job, work, 0, work.reader_rows, work.rows, offset, 0.0)


linear_step = kernel_over(_step)
