"""The delta rule on a sliced sequence. Only states travel, and their size is fixed.

A slice takes the state S to M S + B. Each rank finds its M and B at once, as the state that an identity matrix and
zeros become, so no rank waits for the one before it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks import framework_of
from heedful._frameworks.torch import arrays
from heedful._ops.delta.api import run_delta
from heedful._ops.delta.operation import DELTA
from heedful._ops.delta.options import STATE_KEY, delta_call, state_array
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.dispatch import choose
from heedful.distributed._agreement import Proposal, agree, check_split, check_tensor, facts_of
from heedful.distributed._group import Group, from_all, ranks_of


def _own_summary(call: DeltaCall, backend: Any) -> Tensor:
    """M, with B beside it."""
    dim, dtype = call.q.shape[-1], torch.promote_types(call.q.dtype, torch.float32)
    start = torch.eye(dim, dim + call.v.shape[-1], dtype=dtype, device=call.q.device).expand(*call.v.shape[:-2], -1, -1)
    wider = call._replace(v=torch.nn.functional.pad(call.v, (dim, 0)), state=start, with_state=True)
    return run_delta(framework_of(call.q), wider, backend)[1]


def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    *,
    log_decay: Tensor | None = None,
    channel_log_decay: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    key_mask: Tensor | None = None,
    state: Mapping[str, Tensor] | None = None,
    return_state: bool = False,
    layout: str = "bhld",
    backend: str | None = None,
    group: Group = None,
    split: str = "contiguous",
) -> Any:
    """`heedful.delta_attention` on this rank's slice, with `beta`, the decays and `key_mask` sliced likewise.

    Every rank passes the same `state`, from before the whole sequence, and gets the one after it.
    """

    def propose() -> Proposal:
        options = log_decay, channel_log_decay, scale, normalize_qk, key_mask, None
        call = delta_call(arrays, check_tensor("q", q), k, v, beta, *options, state_array(state), return_state, layout)
        choose(framework_of(q), DELTA, call, (), backend)
        return Proposal(call, facts_of(call, split=check_split(split), backend=backend), ())

    ranks = ranks_of(group)
    call, _ = agree(ranks, "delta_attention", q, propose)
    summary, dim = _own_summary(call, backend), call.q.shape[-1]
    states = [torch.zeros_like(summary[..., dim:]) if call.state is None else call.state]
    with arrays.exact_arithmetic(q):
        for each in from_all(ranks, summary, -2, [dim] * ranks.size):
            states.append(each[..., :dim] @ states[-1] + each[..., dim:])
    # Through the stack, even the first rank's result depends on the exchange, whose backward pass needs all ranks.
    stacked = torch.stack(states)
    out, _ = run_delta(framework_of(q), call._replace(state=stacked[ranks.own], with_state=False), backend)
    return (out, {STATE_KEY: stacked[-1]}) if return_state else out
