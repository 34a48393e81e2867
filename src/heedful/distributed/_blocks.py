"""Attention between one span of queries and one of keys, as a share of the whole."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._core.fallback import CompileFailure
from heedful._core.operation import Wanted
from heedful._frameworks import framework_of
from heedful._frameworks.torch.gpu import give_up, raise_if_failed
from heedful._frameworks.torch.registry import operators_for
from heedful._ops.attention.operation import EXACT
from heedful._ops.attention.spec import FARTHEST, AttentionCall
from heedful._ops.dispatch import choose, compute
from heedful.distributed._spans import Span

_LSE = ("lse",)


def pairs_of(x: Tensor | None, queries: Span, keys: Span) -> Tensor | None:
    """Of a tensor with this rank's queries and all the keys, either of which may broadcast."""
    if x is None:
        return None
    x = x if x.shape[-2] == 1 else queries.of(x)
    return x if x.shape[-1] == 1 else x.narrow(-1, keys.start, keys.length)


def block_call(call: AttentionCall, queries: Span, keys: Span, k: Tensor, v: Tensor) -> AttentionCall:
    ahead = queries.start - keys.start
    changes: dict[str, Any] = {
        name: pairs_of(getattr(call, name), queries, keys) for name in ("mask", "bias", "key_mask")
    }
    if call.offsets is None:
        changes["q_offset"] = (call.q_offset or 0) + ahead
    else:
        changes["offsets"] = call.offsets.clamp(-FARTHEST, FARTHEST) + ahead
    if call.dropout:
        changes |= {"first_query": queries.start, "first_key": keys.start}
    return call._replace(q=queries.of(call.q), k=k, v=v, **changes)


def _weights(stats: Tensor, row_max: Tensor) -> Tensor:
    """The sum of a block's weights, relative to a maximum that is at least its own."""
    return torch.where(stats[..., 1:] == 0, 0.0, stats[..., 1:] * (stats[..., :1] - row_max).exp())


def add_block(out: Tensor, stats: Tensor, block_out: Tensor, block_stats: Tensor) -> None:
    """Merge a block's results into the running ones, in place."""
    row_max = torch.maximum(stats[..., :1], block_stats[..., :1].masked_fill(block_stats[..., 1:] == 0, -math.inf))
    old, new = _weights(stats, row_max), _weights(block_stats, row_max)
    row_sum = (old + new).clamp(min=0.5)  # it is zero, or at least one
    out.mul_(old / row_sum).addcmul_(block_out, new / row_sum)
    stats.copy_(torch.cat([row_max, old + new], -1))


def _by_reference(call: AttentionCall, backend: Any) -> tuple[Tensor, Tensor]:
    out, lse, _ = compute(framework_of(call.q), EXACT, call, _LSE, backend)
    return out, torch.cat([lse, (lse != -math.inf).to(lse.dtype)], -1)


def _converted(backend: str, call: AttentionCall, stats: Tensor, to_own: bool) -> Tensor:
    if backend == "cpu":
        return stats
    from heedful._ops.attention.triton.plan import converted

    return converted(call, stats, to_own)


def block_results(call: AttentionCall, backend: Any) -> tuple[Tensor, Tensor]:
    """The output and its `stats`: each row's largest score, and its sum of weights, which lse may round away."""
    if (chosen := choose(framework_of(call.q), EXACT, call, _LSE, backend)) != "reference":
        try:
            out, _, stats = operators_for(chosen, EXACT).by_operator(call, with_stats=True)
            return out, _converted(chosen, call, stats, to_own=False)
        except CompileFailure as failure:
            give_up(EXACT, call, failure)
    return _by_reference(call, backend)


def block_gradients(call: AttentionCall, backend: Any, saved: Sequence[Tensor], wanted: Wanted) -> dict[str, Any]:
    """For q, k, v, and the inputs that are `wanted`. `saved` is the whole's out and stats, d_out and d_lse."""
    out, stats, d_out, d_lse = saved
    if (chosen := choose(framework_of(call.q), EXACT, call, _LSE, backend)) != "reference":
        try:
            known = {"out": out, "stats": _converted(chosen, call, stats, to_own=True), "d_out": d_out, "d_lse": d_lse}
            gradients = operators_for(chosen, EXACT).fused_gradients(call, known, wanted)
            if chosen == "triton":
                raise_if_failed(EXACT, call)  # the operator's own fallback knows nothing of the other blocks
            return gradients
        except CompileFailure as failure:
            give_up(EXACT, call, failure)
    inputs = {name: getattr(call, name).detach().requires_grad_() for name in ("q", "k", "v", *wanted)}
    with torch.enable_grad():
        own_out, own_stats = _by_reference(call._replace(**inputs), backend)
        results = own_out, own_stats[..., :1]
    share = _weights(own_stats, stats[..., :1]) / stats[..., 1:].clamp(min=0.5)
    d_own_lse = share * (d_lse + (d_out * (own_out.to(stats.dtype) - out)).sum(-1, keepdim=True))
    found = torch.autograd.grad(results, list(inputs.values()), ((d_out * share).to(out.dtype), d_own_lse))
    return dict(zip(inputs, found, strict=True))
