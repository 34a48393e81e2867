"""The state: loading it, adding to it, saving it, and the decay's gradient at an anchor."""

import triton
import triton.language as tl

from heedful._gpu.arithmetic import LOWEST
from heedful._gpu.operands import Lanes, element, if_first, load_lanes, load_tile, store_lanes, store_tile
from heedful._ops.linear.triton.features import bounded_exp
from heedful._ops.linear.triton.job import FAVOR, KEYS, LinearJob, Problem, State, StoredState


@triton.jit
def _rows(job: LinearJob, problem: Problem, slot: tl.tensor) -> Lanes:
    features = problem.features
    return Lanes(features.head, features.token + slot * job.features.size, features.place, features.valid)


@triton.jit
def load_state(job: LinearJob, problem: Problem, stored: StoredState, slot: tl.tensor) -> State:
    rows, feature_sums = _rows(job, problem, slot), tl.zeros((job.features.width,), tl.float32)
    sums = tl.zeros((job.features.width, job.value_dim.width), tl.float32)
    feature_max = feature_sums + (LOWEST if job.feature_map == FAVOR else 0.0)
    if stored.sums is not None:
        sums = load_tile(stored.sums, problem.sample, rows, job.value_dim, problem.value_part).data
        feature_sums = load_lanes(stored.feature_sums, problem.sample, rows, 0)
        if job.sweep == KEYS:
            feature_sums = tl.where(problem.value_part == 0, feature_sums, 0.0)
    if stored.feature_max is not None:
        feature_max = tl.where(rows.valid, load_lanes(stored.feature_max, problem.sample, rows, 0), feature_max)
    return State(sums, feature_sums, feature_max, feature_max)


@triton.jit
def decayed(state: State, log_decay: tl.tensor) -> State:
    return State(state.sums, state.feature_sums, state.scale + log_decay, state.feature_max + log_decay)


@triton.jit
def rescaled(state: State, scale: tl.tensor) -> State:
    kept = tl.exp(state.scale - scale)
    return State(state.sums * kept[:, None], state.feature_sums * kept, scale, state.feature_max)


@triton.jit
def _settled(job: LinearJob, state: State) -> State:
    """In its stored form."""
    return rescaled(
        state, tl.maximum(state.feature_max, LOWEST) if job.feature_map == FAVOR else tl.zeros_like(state.scale)
    )


@triton.jit
def save_state(job: LinearJob, problem: Problem, stored: StoredState, slot: tl.tensor, state: State) -> None:
    rows, state = _rows(job, problem, slot), _settled(job, state)
    store_tile(stored.sums, problem.sample, rows, job.value_dim, problem.value_part, state.sums)
    rows = if_first(rows, problem.value_part)
    store_lanes(stored.feature_sums, problem.sample, rows, 0, state.feature_sums)
    if stored.feature_max is not None:
        store_lanes(stored.feature_max, problem.sample, rows, 0, state.scale)


@triton.jit
def save_anchor(job: LinearJob, problem: Problem, slot: tl.tensor, gradient: State) -> None:
    """The product of the state and its gradient. Between anchors, the host finds it by a running sum."""
    state, gradient = load_state(job, problem, job.checkpoints, slot), _settled(job, gradient)
    shares = tl.sum(state.sums * gradient.sums, 1) + state.feature_sums * gradient.feature_sums
    shares = tl.where(problem.features.valid, shares * bounded_exp(state.scale + gradient.scale), 0.0)
    part = problem.feature_part * job.value_dim.parts + problem.value_part
    tl.store(element(job.anchors, problem.sample, problem.head, slot, part), tl.sum(shares))
