"""Neighborhood attention on a map that is sliced along its first spatial axis. Only the halo travels."""

import math
from collections.abc import Sequence
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._core.qkv import lse_if
from heedful._frameworks import framework_of, front_end
from heedful._frameworks.torch import arrays
from heedful._ops.attention.operation import EXACT
from heedful._ops.attention.options import seeds_for
from heedful._ops.dispatch import choose, compute
from heedful._ops.merge import merge_attention
from heedful._ops.neighborhood import PerAxis
from heedful._ops.neighborhood.api import neighborhood_results
from heedful._ops.neighborhood.operation import NEIGHBORHOOD
from heedful._ops.neighborhood.options import check_fit, neighborhood_call
from heedful._ops.neighborhood.spec import NeighborhoodCall, Window, key_range
from heedful.distributed._agreement import Proposal, agree, check_split, check_tensor, facts_of, proposed_seed
from heedful.distributed._group import Group, Ranks, exchange, ranks_of, resized
from heedful.distributed._spans import Span, spans_of


def _halo(window: Window, rows: Span) -> tuple[int, int]:
    """The rows that these see, their own included."""
    if not rows.length:
        return rows.start, rows.start
    first, last = key_range(array_api_compat.torch, window, torch.arange(rows.start, rows.end, device="cpu"))
    return int(first.min()), int(last.max()) + 1


def _slab(window: Window, first: int, end: int) -> tuple[int, int]:
    """Rows around a halo that, as a map of their own, leave its queries' windows as they are in the whole."""
    period, least = window.dilation * window.stride, window.kernel * window.dilation
    end = min(max(-(-end // period) * period, least), window.length)
    return min(first, end - least) // period * period, end


def _on_slab(ranks: Ranks, call: NeighborhoodCall, lengths: Sequence[int]) -> tuple[NeighborhoodCall, Span]:
    """The call on this rank's slab, with zeros where nothing is needed; and its own tokens there."""
    window, row = call.windows[0]._replace(length=sum(lengths)), math.prod(call.lengths[1:])
    spans = [own for (own,) in spans_of(lengths)]
    halos, own = [_halo(window, span) for span in spans], spans[ranks.own]
    (first, end), (start, stop) = halos[ranks.own], _slab(window, *halos[ranks.own])

    def with_halo(x: Tensor) -> Tensor:
        parts = [x.narrow(-2, part.local * row, part.length * row) for part in (own.within(*halo) for halo in halos)]
        shapes = [resized(x.shape, -2, span.within(first, end).length * row) for span in spans]
        return pad(torch.cat(exchange(ranks, parts, shapes), -2), (0, 0, (first - start) * row, (stop - end) * row))

    q = pad(call.q, (0, 0, (own.start - start) * row, (stop - own.end) * row))
    call = call._replace(q=q, k=with_halo(call.k), v=with_halo(call.v), lengths=(stop - start, *call.lengths[1:]))
    if call.key_mask is not None:
        call = call._replace(key_mask=with_halo(call.key_mask.mT).mT)
    if call.dropout:
        call = call._replace(first_query=start * row, first_key=start * row)
    return call, Span(own.start * row, own.length * row, (own.start - start) * row)


def _attend(call: NeighborhoodCall, tokens: int, backend: Any) -> Sequence[Tensor]:
    """Heads-last out, and lse. For dropout the extra keys follow the whole map's, so they take a call of their own."""
    framework = framework_of(call.q)
    if not call.dropout or call.extra_keys is None:
        return compute(framework, NEIGHBORHOOD, call, ("lse",), backend)[:2]
    k, v = (x.expand(*call.k.shape[:-2], *x.shape[-2:]) for x in (call.extra_keys, call.extra_values))
    near = compute(framework, NEIGHBORHOOD, call._replace(extra_keys=None, extra_values=None), ("lse",), backend)
    far = compute(framework, EXACT, call.dense._replace(k=k, v=v, key_mask=None, first_key=tokens), ("lse",), backend)
    out, lse = merge_attention([near.out, far.out], [near.lse[..., 0], far.lse[..., 0]], layout="blhd")
    return out, lse[..., None]


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: PerAxis,
    *,
    dilation: PerAxis = 1,
    stride: PerAxis = 1,
    causal: bool | Sequence[bool] = False,
    rpb: Tensor | None = None,
    key_mask: Tensor | None = None,
    extra_keys: Tensor | None = None,
    extra_values: Tensor | None = None,
    scale: float | Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    group: Group = None,
    split: str = "contiguous",
) -> Any:
    """`heedful.neighborhood_attention` on this rank's slice of the first spatial axis.

    It may be thinner than a window. `key_mask` is sliced likewise. Every rank passes the same `rpb` and extra keys.
    """

    def propose() -> Proposal:
        windows, others = (kernel_size, dilation, stride, causal), (extra_keys, extra_values, scale, dropout, seed)
        call = neighborhood_call(front_end("torch"), check_tensor("q", q), k, v, windows, rpb, key_mask, *others)
        choose(framework_of(q), NEIGHBORHOOD, call, lse_if(return_lse), backend)
        facts = facts_of(
            call, lengths=call.lengths[1:], split=check_split(split), return_lse=return_lse, backend=backend
        )
        return Proposal(call, facts, [call.lengths[0], proposed_seed(call)])

    ranks = ranks_of(group)
    call, (lengths, seeds) = agree(ranks, "neighborhood_attention", q, propose)
    whole = sum(lengths), *call.lengths[1:]
    check_fit(whole, call.kernels, call.dilations)
    if call.dropout and call.seeds is None:
        call = call._replace(seeds=seeds_for(arrays, seeds[0], call.dense))
    slab, own = _on_slab(ranks, call, lengths)
    out, lse = _attend(slab, math.prod(whole), backend)
    return neighborhood_results(framework_of(q), call, own.of(out, -3).contiguous(), own.of(lse), return_lse)
