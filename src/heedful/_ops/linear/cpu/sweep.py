"""The chunked kernel, forward and backward. An item is one head of one sample; `job.py` explains the sweeps."""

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
def _sweep(job: LinearJob, work: Workspace) -> None:
    if job.first > 0:
        _read_state(job, work, job.last_values, job.last_feature_sums, job.last_feature_max, 1.0)
    elif work.reversed:  # the returned sums were divided by exp(feature_max), so their gradient must be too
        _read_state(job, work, job.d_new_values, job.d_new_feature_sums, job.end_max, -1.0)
    else:
        _read_state(job, work, job.values, job.feature_sums, job.feature_max, 1.0)

    sources = job.q_length if work.reversed else job.k_length
    step, end = job.first, smaller(job.end, sources)
    if job.anchors.given and work.reversed and step == 0:
        write_anchor(job, work, step)
    while step < end:
        if job.anchors.given and not work.reversed and step % job.spacing == 0:
            save_checkpoint(job, work, step)
        select_chunk(job, work, step, smaller(smaller(end - step, CHUNK), steps_to_anchor(job, work, step)))
        _prefetch_tokens(
            job, work, step + work.count, end, job.causal or not work.reversed, job.causal or work.reversed
        )
        stage_sources(job, work)
        rescale_state(job, work)
        if job.causal:
            _serve_readers(job, work)
        absorb_sources(job, work)
        step += work.count
        if job.anchors.given and work.reversed and (sources - step) % job.spacing == 0:
            write_anchor(job, work, step)
    if job.anchors.given and not work.reversed and end == sources:
        save_checkpoint(job, work, end)
    if work.reversed and end == sources:
        work.pending += decay_before(job, work, end)  # from the first token to the state before it
    settle_state(job, work)

    work.slots, end = 0, job.end - sources
    for step in range(larger(job.first - sources, 0), end, CHUNK):  # only without causality
        select_chunk(job, work, step, smaller(end - step, CHUNK))
        _prefetch_tokens(job, work, step + CHUNK, end, work.reversed, not work.reversed)
        _serve_readers(job, work)

    if job.last_values.given:
        write_max(job, work)
        for row in range(job.value_dim + 1):
            write_state_row(job, work, work.state + row * work.stride, row)


linear_sweep = kernel_over(_sweep)
