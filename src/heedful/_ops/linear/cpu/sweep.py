"""The chunked kernel, forward and backward. An item is one head, or a piece of it; `job.py` explains the sweeps."""

from heedful._cpu.compiler.language import helper
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.vectors import larger, smaller
from heedful._ops.linear.cpu.anchors import save_checkpoint, steps_to_anchor, write_anchor
from heedful._ops.linear.cpu.job import CHUNK, OUTPUTS, QUERIES, LinearJob
from heedful._ops.linear.cpu.readers import stage_readers, write_gradients, write_sums
from heedful._ops.linear.cpu.sources import absorb_sources, select_chunk, stage_sources
from heedful._ops.linear.cpu.state import (
    read_max,
    read_state_row,
    rescale_state,
    settle_state,
    write_max,
    write_state_row,
)
from heedful._ops.linear.cpu.summaries import empty_state, join_summaries, write_summary
from heedful._ops.linear.cpu.tokens import decay_before, prefetch_keys, prefetch_queries
from heedful._ops.linear.cpu.workspace import Workspace, kernel_over


@helper
def _read_state(
    job: LinearJob, work: Workspace, values: Operand, feature_sums: Operand, feature_max: Operand, sign: float
) -> None:
    read_max(job, work, feature_max, sign)
    for row in range(job.value_dim + 1):
        read_state_row(job, work, work.state + row * work.stride, values, feature_sums, row)


@helper
def _serve_readers(job: LinearJob, work: Workspace) -> None:
    stage_readers(job, work)
    if job.sweep != OUTPUTS:
        write_gradients(job, work)
    if job.sweep != QUERIES:
        write_sums(job, work)


@helper
def _prefetch_tokens(job: LinearJob, work: Workspace, step: int, end: int, keys: bool, queries: bool) -> None:
    work.ahead.count, count = 0, smaller(end - step, CHUNK)
    if queries:
        prefetch_queries(job, work, step, count)
    if keys:
        prefetch_keys(job, work, step, count)


@helper
def _start_state(job: LinearJob, work: Workspace) -> None:
    if job.joins:
        join_summaries(job, work, work.piece + 1 if job.causal else job.pieces)
    elif work.piece > 0:
        empty_state(job, work)
    elif job.cuts[0] > 0:
        _read_state(job, work, job.last_values, job.last_feature_sums, job.last_feature_max, 1.0)
    elif work.reversed:  # the returned sums were divided by exp(feature_max), so their gradient must be too
        _read_state(job, work, job.d_new_values, job.d_new_feature_sums, job.end_max, -1.0)
    else:
        _read_state(job, work, job.values, job.feature_sums, job.feature_max, 1.0)


@helper
def _take_sources(job: LinearJob, work: Workspace, step: int, end: int, sources: int) -> None:
    serves = job.causal and (job.joins or work.piece == 0)
    saves_checkpoints = job.anchors.given and serves and not work.reversed
    writes_anchors = job.anchors.given and serves and work.reversed
    if writes_anchors and step == 0:
        write_anchor(job, work, step)
    while step < end:
        if saves_checkpoints and step % job.spacing == 0:
            save_checkpoint(job, work, step)
        select_chunk(job, work, step, smaller(smaller(end - step, CHUNK), steps_to_anchor(job, work, step)))
        _prefetch_tokens(job, work, step + work.count, end, serves or not work.reversed, serves or work.reversed)
        stage_sources(job, work)
        rescale_state(job, work)
        if serves:
            _serve_readers(job, work)
        absorb_sources(job, work)
        step += work.count
        if writes_anchors and (sources - step) % job.spacing == 0:
            write_anchor(job, work, step)
    if saves_checkpoints and end == sources:
        save_checkpoint(job, work, end)
    if work.reversed and end == sources:
        work.pending += decay_before(job, work, end)  # from the first token to the state before it
    settle_state(job, work)


@helper
def _sweep(job: LinearJob, work: Workspace) -> None:
    first, end = job.cuts[work.piece], job.cuts[work.piece + 1]
    sources = job.q_length if work.reversed else job.k_length
    _start_state(job, work)
    _take_sources(job, work, first, smaller(end, sources), sources)
    if job.pieces > 1 and not job.joins:
        write_summary(job, work, first, end)
        return

    work.slots, readers = 0, end - sources
    for step in range(larger(first - sources, 0), readers, CHUNK):  # only without causality
        select_chunk(job, work, step, smaller(readers - step, CHUNK))
        _prefetch_tokens(job, work, step + CHUNK, readers, work.reversed, not work.reversed)
        _serve_readers(job, work)

    if job.last_values.given and work.piece == job.pieces - 1:
        write_max(job, work)
        for row in range(job.value_dim + 1):
            write_state_row(job, work, work.state + row * work.stride, row)


linear_sweep = kernel_over(_sweep)
