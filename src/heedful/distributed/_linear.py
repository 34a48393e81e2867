"""Linear attention on a sliced sequence. Only states travel, and their size is fixed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._core.qkv import lse_if
from heedful._frameworks import framework_of
from heedful._frameworks.torch import arrays
from heedful._ops.dispatch import choose, compute
from heedful._ops.linear import FeatureMap
from heedful._ops.linear.api import linear_results
from heedful._ops.linear.fingerprints import with_checked_projection
from heedful._ops.linear.operation import LINEAR
from heedful._ops.linear.options import check_lse, linear_call
from heedful._ops.linear.spec import NO_MAX, LinearCall, LinearOutputs
from heedful.distributed._agreement import Proposal, agree, check_split, check_tensor, facts_of
from heedful.distributed._group import Group, Ranks, from_all, ranks_of


class _State(NamedTuple):
    sums: Tensor  # the values' sums, then the features' as one more row
    feature_max: Tensor  # zeros, but for FAVOR+


def _own_summary(call: LinearCall, backend: Any) -> Tensor:
    """The state after this slice alone, with two more rows: its feature_max, and the decay over the whole slice."""
    alone = call._replace(values=None, feature_sums=None, feature_max=None, with_state=True)
    if call.log_decay is None:  # then the order does not matter, and no query is needed
        alone = alone._replace(q=call.q[..., :0, :], causal=False)
    values, feature_sums, feature_max = compute(framework_of(call.q), LINEAR, alone, (), backend).state
    decay = zeros = torch.zeros_like(feature_sums)
    if call.log_decay is not None:
        decays = call.log_decay.expand(*call.q.shape[:-1], 1)
        decay = zeros + (decays if call.key_mask is None else decays.where(call.key_mask.mT, 0)).sum(-2, keepdim=True)
    return torch.cat([values, feature_sums, feature_max if call.feature_map == "favor" else zeros, decay], -2)


def _continued(state: _State, summary: Tensor, has_max: bool) -> _State:
    sums, own_max, decay = summary[..., :-2, :], summary[..., -2:-1, :].detach(), summary[..., -1:, :]
    feature_max = torch.maximum(state.feature_max + decay.detach(), own_max) if has_max else own_max
    kept = (state.feature_max - feature_max + decay).clamp(max=1).exp()  # only rounding can make the exponent positive
    return _State(state.sums * kept + sums * (own_max - feature_max).exp(), feature_max)


def _states(ranks: Ranks, call: LinearCall, backend: Any) -> tuple[list[Any], list[Any]]:
    """The state that this rank's queries start from; and the one after the whole sequence."""
    summary, has_max = _own_summary(call, backend), call.feature_map == "favor"
    sums, zeros = torch.zeros_like(summary[..., :-2, :]), torch.zeros_like(summary[..., :1, :])
    states = [_State(sums, zeros + NO_MAX * has_max)]
    if call.values is not None:
        states = [_State(torch.cat([call.values, call.feature_sums], -2), call.feature_max if has_max else zeros)]
    for each in from_all(ranks, summary, -2, [summary.shape[-2]] * ranks.size):
        states.append(_continued(states[-1], each, has_max))
    # Through the stack, even the first rank's result depends on the exchange, whose backward pass needs all ranks.
    stacked = torch.stack([state.sums for state in states])

    def parts(index: int) -> list[Any]:
        return [
            stacked[index, ..., :-1, :],
            stacked[index, ..., -1:, :],
            states[index].feature_max if has_max else None,
        ]

    return parts(ranks.own if call.causal else -1), parts(-1)


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    feature_map: FeatureMap = "elu",
    projection: Any = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
    log_decay: Tensor | None = None,
    normalize: bool = True,
    state: Mapping[str, Tensor] | None = None,
    return_state: bool = False,
    return_lse: bool = False,
    layout: str = "bhld",
    backend: str | None = None,
    group: Group = None,
    split: str = "contiguous",
) -> Any:
    """`heedful.linear_attention` on this rank's slice, with `key_mask` and `log_decay` sliced likewise.

    Every rank passes the same `state`, from before the whole sequence, and gets the one after it.
    """

    def propose() -> Proposal:
        options = feature_map, projection, causal, key_mask, log_decay, normalize, state, return_state, layout
        call = linear_call(arrays, check_tensor("q", q), k, v, *options)
        choose(framework_of(q), LINEAR, call, check_lse(return_lse, feature_map), backend)
        facts = facts_of(call, split=check_split(split), return_lse=return_lse, backend=backend)
        return Proposal(with_checked_projection(arrays, call, projection, state), facts, ())

    ranks = ranks_of(group)
    (call, fingerprint), _ = agree(ranks, "linear_attention", q, propose)
    (values, feature_sums, feature_max), last = _states(ranks, call, backend)
    reading = call._replace(values=values, feature_sums=feature_sums, feature_max=feature_max, with_state=False)
    if not causal:
        reading = reading._replace(k=call.k[..., :0, :], v=call.v[..., :0, :], key_mask=None)
    outputs = compute(framework_of(q), LINEAR, reading, lse_if(return_lse), backend)
    return linear_results(
        framework_of(q),
        LinearOutputs(outputs.out, outputs.lse, *last),
        v,
        feature_map,
        projection,
        fingerprint,
        return_lse,
        return_state,
    )
