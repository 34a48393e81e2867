"""A chunk's sources: how many tokens it may take, their features, and adding them to the state."""

from typing import NamedTuple

import triton
import triton.language as tl

from heedful._gpu.arithmetic import INFINITY, LOWEST, dot, widen
from heedful._ops.linear.triton.features import for_products, plain_features
from heedful._ops.linear.triton.job import FAVOR, LinearJob, Problem, State, Tokens
from heedful._ops.linear.triton.state import decayed, rescaled
from heedful._ops.linear.triton.tokens import decay_before

# A chunk ends before a log-feature this far above its reference, and before it has decayed by this much.
_HEADROOM, _MOST_DECAY = tl.constexpr(40.0), tl.constexpr(16.0)


class Sources(NamedTuple):
    length: tl.tensor
    decays: tl.tensor  # from the first token to each
    features: tl.tensor  # relative to the state's scale, with those decays undone
    carried: tl.tensor
    extra: tl.tensor


@triton.jit
def _until(flags: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(flags, tl.arange(0, flags.shape[0]), count), 0).to(tl.int32)


@triton.jit
def stage_sources(
    job: LinearJob, problem: Problem, tokens: Tokens, count: tl.tensor, state: State
) -> tuple[Sources, State]:
    """The state comes back at the features' scale. That is set by the first token and those before it, never later."""
    lane, decays = tl.arange(0, job.chunk), tl.zeros((job.chunk,), tl.float32)
    if job.log_decay is not None:
        decays = tl.cumsum(tl.where(lane > 0, decay_before(job, problem, tokens.lanes.place), 0.0), 0)
        count = tl.minimum(count, _until(decays < -_MOST_DECAY, count))
    present = (tokens.present & (lane < count))[:, None] & problem.features.valid[None, :]
    if job.feature_map == FAVOR:
        small = (tokens.remainder - decays)[:, None]
        logs = tl.where(present, tokens.inputs + small, -INFINITY)
        leading = tl.where(lane[:, None] == 0, logs, -INFINITY) if job.causal else logs
        scale = tl.maximum(tl.maximum(state.feature_max, tl.max(leading, 0)), LOWEST)
        above, feature_max = tl.where(present, tokens.inputs - scale[None, :] + small, -INFINITY), scale
        if job.causal:
            count = tl.minimum(count, _until((tl.max(above, 1) > _HEADROOM) & (lane > 0), count))
            above = tl.where(lane[:, None] < count, above, -INFINITY)
            feature_max = tl.maximum(scale, tl.max(tl.where(lane[:, None] < count, logs, -INFINITY), 0))
        features, state = (
            tl.exp(above),
            rescaled(State(state.sums, state.feature_sums, state.scale, feature_max), scale),
        )
    else:
        features = plain_features(job, tokens.inputs)
        if job.log_decay is not None:
            features, state = features * tl.exp(-decays)[:, None], rescaled(state, tl.zeros_like(state.scale))
        features = tl.where(present, features, 0.0)
    decays = tl.where(lane < count, decays, 0.0)
    return Sources(count, decays, for_products(job, features), tokens.carried, tokens.extra), state


@triton.jit
def absorb(job: LinearJob, sources: Sources, state: State) -> State:
    sums = dot(tl.trans(sources.features), sources.carried, state.sums, job.precision)
    feature_sums = state.feature_sums + tl.sum(widen(sources.features) * sources.extra[:, None], 0)
    state = State(sums, feature_sums, state.scale, state.feature_max)
    if job.log_decay is not None:
        state = decayed(state, tl.sum(tl.where(tl.arange(0, job.chunk) == sources.length - 1, sources.decays, 0.0)))
    return state
