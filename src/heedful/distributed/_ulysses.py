"""Exact attention by trading a slice of every head for the whole of a few."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from heedful._core.qkv import lse_if
from heedful._frameworks import framework_of
from heedful._ops.attention.operation import EXACT
from heedful._ops.dispatch import compute
from heedful.distributed._exact import as_asked, sliced_call
from heedful.distributed._group import Group, exchange, from_all, ranks_of, resized
from heedful.distributed._spans import even_shares


def _repeats(heads: int, kv_heads: int, ranks: int) -> int:
    """Of each key head: the fewest that give every rank as many, or failing that, at least one."""
    if heads < ranks:
        raise ValueError(
            f"ulysses_attention needs a head for each of the {ranks} ranks, got {heads}; use ring_attention"
        )
    counts = [count for count in range(1, heads // kv_heads + 1) if heads // kv_heads % count == 0]
    return min((count for count in counts if kv_heads * count >= ranks), key=lambda n: (kv_heads * n % ranks > 0, n))


def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: Group = None, split: str = "contiguous", **attention_options: Any
) -> Any:
    """`heedful.attention` on this rank's slice, through an all-to-all over the heads. See `ring_attention`."""
    ranks = ranks_of(group)
    sliced = sliced_call(ranks, "ulysses_attention", (q, k, v), attention_options, split, ["contiguous"])
    call, q_lengths = sliced.call, sliced.q_lengths
    heads, kv_heads = call.q.shape[-3], call.k.shape[-3]
    repeats = _repeats(heads, kv_heads, ranks.size)
    kv_shares = even_shares(kv_heads * repeats, ranks.size)
    shares = [share * heads // (kv_heads * repeats) for share in kv_shares]

    def own_heads(x: Tensor, counts: list[int], lengths: list[int]) -> Tensor:
        shape = resized(x.shape, -3, counts[ranks.own])
        return torch.cat(exchange(ranks, x.split(counts, -3), [resized(shape, -2, n) for n in lengths]), -2)

    def own_queries(x: Tensor) -> Tensor:
        shape = resized(x.shape, -2, q_lengths[ranks.own])
        return torch.cat(exchange(ranks, x.split(q_lengths, -2), [resized(shape, -3, n) for n in shares]), -3)

    whole: dict[str, Any] = {"q": own_heads(call.q, shares, q_lengths)}
    for name in "k", "v":
        x = getattr(call, name)
        whole[name] = own_heads(x if repeats == 1 else x.repeat_interleave(repeats, -3), kv_shares, sliced.k_lengths)
    for name in "mask", "bias", "scales", "sinks", "alibi", "seeds":
        if (x := getattr(call, name)) is None:
            continue
        if name in ("mask", "bias") and name not in sliced.shared_rows:
            x = x.expand(resized(x.shape, -2, q_lengths[ranks.own]))
            has_heads = x.shape[-3] > 1
            whole[name] = (
                own_heads(x, shares, q_lengths) if has_heads else torch.cat(from_all(ranks, x, -2, q_lengths), -2)
            )
        elif x.shape[-3] > 1:
            whole[name] = x.narrow(-3, [0, *accumulate(shares)][ranks.own], shares[ranks.own])
    call = call._replace(**whole, heads_last=False)
    outputs = compute(framework_of(call.q), EXACT, call, lse_if(sliced.with_lse), sliced.backend)
    return as_asked(sliced, own_queries(outputs.out), own_queries(outputs.lse) if sliced.with_lse else None)
