"""The chunked kernel, forward and backward."""

import triton
import triton.language as tl

from heedful._gpu.launch import kernel, program_index
from heedful._ops.linear.triton.job import FAVOR, KEYS, QUERIES, LinearJob, Problem, State
from heedful._ops.linear.triton.readers import serve_readers
from heedful._ops.linear.triton.sources import absorb, stage_sources
from heedful._ops.linear.triton.state import decayed, load_state, save_anchor, save_state
from heedful._ops.linear.triton.tokens import chunk_lanes, decay_before, locate, read_keys, read_queries


@triton.jit
def _take_chunk(
    job: LinearJob, problem: Problem, step: tl.tensor, length: tl.tensor, state: State
) -> tuple[tl.tensor, State]:
    """The next step, and the state there."""
    step = tl.cast(step, tl.int32)
    count, lanes = tl.minimum(length - step, job.chunk), chunk_lanes(job, problem, step, length)
    if job.log_decay is not None:
        state = decayed(state, decay_before(job, problem, step))
    if job.spacing is not None and job.sweep == QUERIES:
        count = tl.minimum(count, job.spacing - step % job.spacing)
        if step % job.spacing == 0:
            save_state(job, problem, job.checkpoints, step // job.spacing, state)
    if job.spacing is not None and job.sweep == KEYS:
        count = tl.minimum(count, (length - step - 1) % job.spacing + 1)

    tokens = read_queries(job, problem, lanes) if job.sweep == KEYS else read_keys(job, problem, lanes)
    sources, state = stage_sources(job, problem, tokens, count, state)
    if job.causal:
        serve_readers(job, problem, lanes, sources, state)
    step, state = step + sources.length, absorb(job, sources, state)
    if job.spacing is not None and job.sweep == KEYS:  # noqa: SIM102 (the first is decided when compiling)
        if (length - step) % job.spacing == 0:
            save_anchor(job, problem, (length - step) // job.spacing, state)
    return step, state


@kernel
def linear_sweep(job: LinearJob, first: tl.int64) -> None:
    program = program_index(first)
    problem = locate(job, program // job.features.parts, program % job.features.parts)
    sources = tl.cast(job.q_length if job.sweep == KEYS else job.k_length, tl.int32)
    readers = tl.cast(job.k_length if job.sweep == KEYS else job.q_length, tl.int32)
    state = load_state(job, problem, job.first_state, 0)
    if job.spacing is not None and job.sweep == KEYS:
        save_anchor(job, problem, tl.cdiv(sources, job.spacing), state)
    if job.causal and (job.feature_map == FAVOR or job.log_decay is not None):  # the data decide where chunks end
        step = tl.cast(0, tl.int32)
        while step < sources:
            step, state = _take_chunk(job, problem, step, sources, state)
    else:
        for start in range(0, sources, job.chunk):
            state = _take_chunk(job, problem, start, sources, state)[1]
    if job.spacing is not None and job.sweep == QUERIES:
        save_state(job, problem, job.checkpoints, tl.cdiv(sources, job.spacing), state)
    if not job.causal:
        for start in range(0, readers, job.chunk):
            serve_readers(job, problem, chunk_lanes(job, problem, start, readers), None, state)
    if job.last_state.sums is not None:
        if job.log_decay is not None and job.sweep == KEYS:
            state = decayed(state, decay_before(job, problem, sources))
        save_state(job, problem, job.last_state, 0, state)
