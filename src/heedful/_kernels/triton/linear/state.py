"""The state: loading it, adding to it, saving it, and the decay's gradient at an anchor."""

import triton
import triton.language as tl

from heedful._kernels.triton.arithmetic import LOWEST
from heedful._kernels.triton.linear.features import bounded_exp
from heedful._kernels.triton.linear.job import FAVOR, KEYS, LinearJob, Problem, State, StoredState
from heedful._kernels.triton.operands import Lanes, element, if_first, load_lanes, load_tile, store_lanes, store_tile


@triton.jit
def _rows(job: LinearJob, problem: Problem, slot: tl.tensor) -> Lanes:
    features = problem.features
    return Lanes(features.head, features.token + slot * job.features.size, features.place, features.valid)


@triton.jit
def load_state(job: LinearJob, problem: Problem, stored: StoredState, slot: tl.tensor) -> State:
    rows, totals = _rows(job, problem, slot), tl.zeros((job.features.width,), tl.float32)
    sums = tl.zeros((job.features.width, job.value_dim.width), tl.float32)
    peaks = totals + (LOWEST if job.feature_map == FAVOR else 0.0)
    if stored.sums is not None:
        sums = load_tile(stored.sums, problem.sample, rows, job.value_dim, problem.value_part).data
        totals = load_lanes(stored.totals, problem.sample, rows, 0)
        if job.sweep == KEYS:
            totals = tl.where(problem.value_part == 0, totals, 0.0)
    if stored.peaks is not None:
        peaks = tl.where(rows.valid, load_lanes(stored.peaks, problem.sample, rows, 0), peaks)
    return State(sums, totals, peaks, peaks)


@triton.jit
def decayed(state: State, log_decay: tl.tensor) -> State:
    return State(state.sums, state.totals, state.scale + log_decay, state.peaks + log_decay)


@triton.jit
def rescaled(state: State, scale: tl.tensor) -> State:
    kept = tl.exp(state.scale - scale)
    return State(state.sums * kept[:, None], state.totals * kept, scale, state.peaks)


@triton.jit
def _settled(job: LinearJob, state: State) -> State:
    """In its stored form."""
    return rescaled(state, tl.maximum(state.peaks, LOWEST) if job.feature_map == FAVOR else tl.zeros_like(state.scale))


@triton.jit
def save_state(job: LinearJob, problem: Problem, stored: StoredState, slot: tl.tensor, state: State) -> None:
    rows, state = _rows(job, problem, slot), _settled(job, state)
    store_tile(stored.sums, problem.sample, rows, job.value_dim, problem.value_part, state.sums)
    rows = if_first(rows, problem.value_part)
    store_lanes(stored.totals, problem.sample, rows, 0, state.totals)
    if stored.peaks is not None:
        store_lanes(stored.peaks, problem.sample, rows, 0, state.scale)


@triton.jit
def save_anchor(job: LinearJob, problem: Problem, slot: tl.tensor, gradient: State) -> None:
    """The product of the state and its gradient. Between anchors, the host finds it by a running sum."""
    state, gradient = load_state(job, problem, job.checkpoints, slot), _settled(job, gradient)
    shares = tl.sum(state.sums * gradient.sums, 1) + state.totals * gradient.totals
    shares = tl.where(problem.features.valid, shares * bounded_exp(state.scale + gradient.scale), 0.0)
    part = problem.feature_part * job.value_dim.parts + problem.value_part
    tl.store(element(job.anchors, problem.sample, problem.head, slot, part), tl.sum(shares))
