"""Attention whose far keys pass through fitted feature maps. Tensors are (batch, length, heads, size).

A key's features share it out among learnt clusters. A query's are its weight for each cluster, as a multiple of the
weight of all that it sees exactly. With `near` the exact part's output, and x' = x - centre:

    phi(q)  = exp(clamp([q, near's lse]' W + b))
    psi(k)  = softmax(k' W + b) * exp(clamp(k' . gate))
    w_ij    = phi(q_i) . psi(k_j) * decay ** (the far keys between j and i)
    out_i   = (near_i + sum_j w_ij v_j) / (1 + sum_j w_ij)

`_ops/transformer/cpu/linearized.py` computes the same for a fused decoder, on the same `Past`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._models.linearizing.near_and_far import Keys, Part, Rule, near_part
from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention
from heedful._ops.merge import merge_attention
from heedful._ops.transformer.spec import FASTEST_DECAY, FIRST_KEYS, GATE_BOUND, QUERY_BOUND, FeatureMaps

Maps = FeatureMaps[Tensor]


class Past(NamedTuple):
    """What a decoder keeps. Its first real keys stay in `rows` for good, and later ones pass on into `sums`."""

    rows: Tensor  # (batch, kv_heads, FIRST_KEYS + window + 1, ...): a key, it unturned, its value, and 1 if it is real
    sums: Tensor  # (batch, kv_heads, features, value_dim + 1): of each feature times the values, and times 1


class Tokens(NamedTuple):
    q: Tensor
    keys: Keys
    far_q: Tensor  # these two are without rotary positions
    far_k: Tensor


class Split(NamedTuple):
    """All that does not depend on the maps."""

    near: Tensor
    q: Tensor  # with the near part's lse as one more feature
    far: Keys  # in a decoder, the one that each query is the first to see from afar
    is_causal: bool


def _same(features: Tensor) -> Tensor:
    return features


def _accumulating(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _split(tokens: Tokens, near: Part, far: Keys, is_causal: bool) -> Split:
    lse = near[1].nan_to_num(neginf=0).transpose(1, 2)[..., None]
    q = torch.cat([_accumulating(tokens.far_q), lse], -1).where(tokens.keys.real[..., None, None], 0)
    return Split(_accumulating(near[0]), q, Keys(_accumulating(far.k), _accumulating(far.v), far.real), is_causal)


def split_both_ways(rule: Rule, tokens: Tokens) -> Split:
    near = near_part(rule, tokens.q, tokens.keys.padded(rule.window, 0), rule.window)
    far = tokens.keys._replace(k=tokens.far_k.where(tokens.keys.real[..., None, None], 0))
    return _split(tokens, near, far, False)


def _keys_in(rows: Tensor, dim: int, are_far: bool = False) -> Keys:
    return Keys(
        rows[..., dim : 2 * dim] if are_far else rows[..., :dim], rows[..., 2 * dim : -1], rows[..., 0, -1] != 0
    )


def split_causally(rule: Rule, tokens: Tokens, past_rows: Tensor | None) -> tuple[Split, Tensor]:
    """And the next `Past.rows`."""
    (k, v, real), (length, _, dim) = tokens.keys, tokens.q.shape[1:]
    new = torch.cat([k, tokens.far_k, v, torch.ones_like(v[..., :1])], -1).where(real[..., None, None], 0)
    if past_rows is None:
        rows = pad(new, (0, 0, 0, 0, FIRST_KEYS + rule.window + 1, 0))
    else:
        rows = torch.cat([past_rows.transpose(1, 2).to(new.dtype), new], 1)
    first, rows = rows[:, :FIRST_KEYS], rows[:, FIRST_KEYS:]
    leaving, slots = _keys_in(rows[:, :length], dim, are_far=True), torch.arange(FIRST_KEYS, device=k.device)

    had = _keys_in(first, dim).real
    counts = had.sum(1, keepdim=True) + leaving.real.cumsum(1)  # of the real keys that have left each query's window
    is_seen = slots < counts[..., None]
    arrivals = (~is_seen).sum(1).clamp(max=length - 1)[..., None, None].expand_as(first)
    first = first.where(had[..., None, None], rows.gather(1, arrivals)).where(is_seen[:, -1, :, None, None], 0)

    q = tokens.q.to(new.dtype)
    options: dict[str, Any] = {"scale": rule.scale, "softcap": rule.softcap, "dropout": rule.dropout}
    out, lse = attention(q, *_keys_in(first, dim)[:2], mask=is_seen[:, None], layout="blhd", return_lse=True, **options)
    parts = (
        (out, lse if rule.biases is None else lse + rule.biases[:, :1]),
        near_part(rule, q, _keys_in(rows[:, 1:], dim), 0),
    )
    near = merge_attention(*zip(*parts, strict=True), layout="blhd")
    split = _split(tokens, near, leaving._replace(real=leaving.real & (counts > FIRST_KEYS)), True)
    return split, _accumulating(torch.cat([first, rows[:, length:]], 1)).transpose(1, 2).contiguous()


def _features(maps: Maps, split: Split) -> tuple[Tensor, Keys]:
    q, k = (x.flatten(0, 1).transpose(0, 1) for x in (split.q, split.far.k))
    q, k = q - maps.query_centre, k - maps.key_centre
    queries = torch.baddbmm(maps.query_bias, q, maps.query_weight).clamp(-QUERY_BOUND, QUERY_BOUND).exp()
    gates = (k @ maps.key_gate).clamp(-GATE_BOUND, GATE_BOUND).exp()
    keys = torch.baddbmm(maps.key_bias, k, maps.key_weight).softmax(-1) * gates
    queries, keys = (x.transpose(0, 1).unflatten(0, split.q.shape[:2]) for x in (queries, keys))
    return queries, split.far._replace(k=keys)


def _earlier(maps: Maps, queries: Tensor, keys: Keys, **options: Any) -> Any:
    """Each query with the keys up to its own row."""
    rates = maps.log_rate[:, 0].exp().clamp(max=FASTEST_DECAY).repeat_interleave(queries.shape[2] // keys.k.shape[2], 0)
    options |= {"feature_map": _same, "causal": True, "log_decay": -rates, "layout": "blhd", "return_lse": True}
    return linear_attention(queries, keys.k, keys.v, key_mask=keys.real, **options)


def _continued(maps: Maps, queries: Tensor, keys: Keys, sums: Tensor) -> tuple[Part, Tensor]:
    group = queries.shape[2] // keys.k.shape[2]
    sums = sums.repeat_interleave(group, 1)
    state = {"custom_values": sums[..., :-1].mT, "custom_totals": sums[..., -1]}
    out, lse, state = _earlier(maps, queries, keys, state=state, return_state=True)
    return (out, lse), torch.cat([state["custom_values"].mT, state["custom_totals"][..., None]], -1)[
        :, ::group
    ].contiguous()


def _on_both_sides(maps: Maps, queries: Tensor, keys: Keys, lag: int) -> list[Part]:
    def lagging(queries: Tensor, keys: Keys) -> Part:
        out, lse = _earlier(maps, queries[:, lag:], keys.part(0, -lag))
        return pad(out, (0, 0, 0, 0, lag, 0)), pad(lse, (lag, 0), value=-torch.inf)

    if queries.shape[1] <= lag:
        return []
    out, lse = lagging(queries.flip(1), Keys(*(x.flip(1) for x in keys)))
    return [lagging(queries, keys), (out.flip(1), lse.flip(-1))]


def far_parts(rule: Rule, maps: Maps, split: Split, sums: Tensor | None = None) -> tuple[list[Part], Tensor | None]:
    """The earlier keys', and then any later keys'. With `sums`, also the next `Past.sums`."""
    with torch.autocast(split.q.device.type, enabled=False):
        maps = FeatureMaps(*(x.to(split.q.dtype) for x in maps))
        queries, keys = _features(maps, split)
        if not split.is_causal:
            parts = _on_both_sides(maps, queries, keys, rule.window + 1)
        elif sums is None:
            parts = [_earlier(maps, queries, keys)]
        else:
            part, sums = _continued(maps, queries, keys, sums)
            parts = [part]
    if rule.biases is not None:
        parts = [(out, lse + rule.biases[:, end, None]) for end, (out, lse) in zip((0, -1), parts, strict=False)]
    return parts, sums


def joined(split: Split, far: list[Part]) -> Tensor:
    lses = torch.stack([split.q.new_zeros(split.q.shape[:3]), *(lse.transpose(1, 2) for _, lse in far)], -1)
    shares = lses.softmax(-1)[..., None].unbind(-2)
    return sum((share * out for share, (out, _) in zip(shares[1:], far, strict=True)), shares[0] * split.near)


def empty_past(maps: Maps, batch: int, window: int, value_dim: int) -> Past:
    (heads, dim, features), like = maps.key_weight.shape, _accumulating(maps.log_rate)
    rows = like.new_zeros(batch, heads, FIRST_KEYS + window + 1, 2 * dim + value_dim + 1)
    return Past(rows, like.new_zeros(batch, heads, features, value_dim + 1))


def attend(rule: Rule, maps: Maps, tokens: Tokens, is_causal: bool, past: Past | None) -> tuple[Tensor, Past | None]:
    split, rows = (
        split_causally(rule, tokens, past and past.rows) if is_causal else (split_both_ways(rule, tokens), None)
    )
    far, sums = far_parts(rule, maps, split, past and past.sums)
    return joined(split, far).to(tokens.keys.v.dtype), None if rows is None or sums is None else Past(rows, sums)
