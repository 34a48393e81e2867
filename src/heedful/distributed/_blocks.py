"""Attention between one span of queries and one of keys, as a share of the whole."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks import framework_of
from heedful._frameworks.torch.fused import gradients_of_a_share
from heedful._kernels.operations import EXACT
from heedful._ops.dispatch import choose, compute
from heedful._spec.call import FARTHEST, AttentionCall
from heedful.distributed._spans import Span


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


def _share(lse: Tensor, whole: Tensor) -> Tensor:
    return (lse - whole.masked_fill(whole == -math.inf, 0)).exp()


def add_block(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """Merge a block's results into the running ones, in place."""
    whole = torch.logaddexp(lse, block_lse)
    old, new = _share(lse, whole), _share(block_lse, whole)
    total = (old + new).clamp(min=0.5)  # one, unless nothing is seen, or the scores are too huge for lse to hold it
    out.mul_(old / total).addcmul_(block_out, new / total)
    lse.copy_(whole)


def block_gradients(call: AttentionCall, backend: Any, saved: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """For q, k, v, and if wanted, bias and scales. `saved` is the whole's out, lse and their gradients."""
    framework = framework_of(call.q)
    if (chosen := choose(framework, call, True, backend)) != "reference":
        return gradients_of_a_share(chosen, call, saved, wanted)
    out, lse, d_out, d_lse = saved
    given = {
        name: x.detach().requires_grad_()
        for name, x in zip(call._fields[:5], call.arrays, strict=False)
        if x is not None
    }
    with torch.enable_grad():
        own_out, own_lse = compute(framework, EXACT, call._replace(**given), True, backend)[:2]
    share = _share(own_lse, lse)
    d_own_lse = share * (d_lse + (d_out * (own_out.to(lse.dtype) - out)).sum(-1, keepdim=True))
    found = torch.autograd.grad((own_out, own_lse), list(given.values()), ((d_out * share).to(out.dtype), d_own_lse))
    return list(map(dict(zip(given, found, strict=True)).get, call._fields[:5]))
