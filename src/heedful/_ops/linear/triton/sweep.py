"""The chunked kernels, forward and backward."""

import triton
import triton.language as tl

from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import element
from heedful._ops.linear.triton.job import FAVOR, KEYS, OUTPUTS, QUERIES, LinearJob, Problem, State
from heedful._ops.linear.triton.readers import serve_readers
from heedful._ops.linear.triton.sources import absorb, stage_sources
from heedful._ops.linear.triton.state import decayed, load_state, save_anchor, save_state
from heedful._ops.linear.triton.tokens import chunk_lanes, decay_before, locate, read_keys, read_queries


@triton.jit
def _take_chunk(
    job: LinearJob, problem: Problem, step: tl.tensor, end: tl.tensor, length: tl.tensor, state: State
) -> tuple[tl.tensor, State]:
    """The next step, and the state there."""
    step = tl.cast(step, tl.int32)
    count = tl.minimum(end - step, job.chunk)
    lanes = chunk_lanes(job, problem, step, end if job.sweep == OUTPUTS else length)  # that one needs the register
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


@triton.jit
def _take_chunks(
    job: LinearJob, problem: Problem, begin: tl.tensor, end: tl.tensor, length: tl.tensor, state: State
) -> State:
    if job.log_decay is not None or (job.causal and job.feature_map == FAVOR):  # the data decide where chunks end
        step = begin
        while step < end:
            step, state = _take_chunk(job, problem, step, end, length, state)
    else:
        for start in range(begin, end, job.chunk):
            state = _take_chunk(job, problem, start, end, length, state)[1]
    return state


@triton.jit
def _locate_piece(job: LinearJob, program: tl.tensor) -> tuple[Problem, tl.tensor]:
    """The parts of one piece are neighbours, so they find its tokens in the cache."""
    feature_part, program = program % job.features.parts, program // job.features.parts
    piece = tl.cast(0, tl.int32)
    if job.pieces is not None:
        piece, program = (program % job.pieces).to(tl.int32), program // job.pieces
    return locate(job, program, feature_part), piece


@triton.jit
def _steps_of(job: LinearJob, piece: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    begin, end = tl.cast(0, tl.int32), length
    if job.pieces is not None:
        begin = piece * job.piece_length
        end = tl.minimum(begin + job.piece_length, length)
    return begin, end


@triton.jit
def _save_end(job: LinearJob, problem: Problem, length: tl.tensor, state: State) -> None:
    if job.spacing is not None and job.sweep == QUERIES:
        save_state(job, problem, job.checkpoints, tl.cdiv(length, job.spacing), state)
    if job.last_state.sums is not None:
        if job.log_decay is not None and job.sweep == KEYS:
            state = decayed(state, decay_before(job, problem, length))
        save_state(job, problem, job.last_state, 0, state)


@kernel
def linear_sum_piece(job: LinearJob, first: tl.int64) -> None:
    """Its job has no first state and is not causal, so its chunks serve no readers."""
    problem, piece = _locate_piece(job, program_index(first))
    sources = tl.cast(job.q_length if job.sweep == KEYS else job.k_length, tl.int32)
    begin, end = _steps_of(job, piece, sources)
    state = _take_chunks(job, problem, begin, end, sources, load_state(job, problem, job.first_state, 0))
    save_state(job, problem, job.piece_sums, piece, state)
    if job.log_decay is not None:
        decays = tl.zeros((job.chunk,), tl.float32)
        for start in range(begin, end, job.chunk):
            steps = start + tl.arange(0, job.chunk)
            decays += tl.where(steps < end, decay_before(job, problem, steps), 0.0)
        is_first_part = (problem.feature_part == 0) & (problem.value_part == 0)
        tl.store(element(job.piece_decays, problem.sample, problem.head, piece, 0), tl.sum(decays), is_first_part)


@kernel
def linear_sweep(job: LinearJob, first: tl.int64) -> None:
    problem, piece = _locate_piece(job, program_index(first))
    sources = tl.cast(job.q_length if job.sweep == KEYS else job.k_length, tl.int32)
    readers = tl.cast(job.k_length if job.sweep == KEYS else job.q_length, tl.int32)
    if job.pieces is None:
        state, is_last = load_state(job, problem, job.first_state, 0), True
    else:
        state, is_last = (
            load_state(job, problem, job.starts, piece if job.causal else job.pieces),
            piece == job.pieces - 1,
        )
    if job.spacing is not None and job.sweep == KEYS:  # noqa: SIM102 (the first is decided when compiling)
        if piece == 0:
            save_anchor(job, problem, tl.cdiv(sources, job.spacing), state)
    if job.causal or job.pieces is None:
        begin, end = _steps_of(job, piece, sources)
        state = _take_chunks(job, problem, begin, end, sources, state)
    if not job.causal:
        begin, end = _steps_of(job, piece, readers)
        for start in range(begin, end, job.chunk):
            serve_readers(job, problem, chunk_lanes(job, problem, start, readers), None, state)
    if is_last:
        _save_end(job, problem, sources, state)
