"""With few heads, a sequence is cut into pieces, which run side by side.

Each piece first sums its own sources. A scan over those sums gives the state before each piece, and then every piece
sweeps its tokens from there. The boundaries depend only on sizes, so a later token still changes no earlier output.
"""

import triton.language as tl

from heedful._core.strides import ceil_div
from heedful._gpu.arithmetic import LOWEST
from heedful._gpu.launch import kernel, program_index
from heedful._gpu.operands import element
from heedful._ops.linear.triton.job import FAVOR, LinearJob, State
from heedful._ops.linear.triton.state import decayed, load_state, rescaled, save_state
from heedful._ops.linear.triton.tokens import locate

LEAST_PIECE = 128  # tokens. A state is about as large as these, so shorter pieces would mostly move states
_ENOUGH_PROGRAMS, _WANTED_PROGRAMS = 2, 8  # for each processor


def piece_length(length: int, programs: int, processors: int) -> int | None:
    """None if the `programs` of an uncut sequence fill the GPU, or if it is too short to repay the extra pass."""
    if not 0 < programs < _ENOUGH_PROGRAMS * processors or length <= 2 * LEAST_PIECE:
        return None
    pieces = ceil_div(_WANTED_PROGRAMS * processors, programs)
    return ceil_div(length, pieces * LEAST_PIECE) * LEAST_PIECE


@kernel
def linear_scan(job: LinearJob, first: tl.int64) -> None:
    """Fills `starts`, whose last slot is the state after all the pieces."""
    program = program_index(first)
    problem = locate(job, program // job.features.parts, program % job.features.parts)
    state = load_state(job, problem, job.first_state, 0)
    for piece in tl.range(job.pieces, num_stages=3):
        if job.causal:
            save_state(job, problem, job.starts, piece, state)
        if job.log_decay is not None:
            state = decayed(state, tl.load(element(job.piece_decays, problem.sample, problem.head, piece, 0)))
        own, scale = load_state(job, problem, job.piece_sums, piece), tl.zeros_like(state.scale)
        if job.feature_map == FAVOR:
            scale = tl.maximum(tl.maximum(state.feature_max, own.feature_max), LOWEST)
        state, own = rescaled(state, scale), rescaled(own, scale)
        state = State(state.sums + own.sums, state.feature_sums + own.feature_sums, scale, scale)
    save_state(job, problem, job.starts, job.pieces, state)
