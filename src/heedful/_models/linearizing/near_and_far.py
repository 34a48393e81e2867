"""Self-attention that is exact within a window and FAVOR+ beyond it. Tensors are (batch, length, heads, dim)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention
from heedful._ops.merge import merge_attention

_BLOCK = 128
Part = tuple[Tensor, Tensor]  # an output and its lse


class Keys(NamedTuple):
    k: Tensor
    v: Tensor
    real: Tensor  # (batch, length)

    def padded(self, before: int, after: int) -> "Keys":
        k, v = (pad(x, (0, 0, 0, 0, before, after)) for x in (self.k, self.v))
        return Keys(k, v, pad(self.real, (before, after)))

    def part(self, start: int | None, end: int | None) -> "Keys":
        return Keys(*(x[:, start:end] for x in self))


class Past(NamedTuple):
    """What a decoder keeps: the state of the far keys, and the last window + 1 keys themselves."""

    state: dict[str, Tensor]
    keys: Keys


class Rule(NamedTuple):
    window: int
    scale: float
    dropout: float  # of the near weights; the far ones are never formed
    biases: Tensor | None  # (heads, 2 * window + 3), by key minus query; the two ends serve all far keys
    softcap: float | None = None  # these two apply to the near keys
    sinks: Tensor | None = None


def near_part(rule: Rule, q: Tensor, keys: Keys, right: int) -> Part:
    """The keys start `rule.window` before the first query."""
    left, length = rule.window, q.shape[1]
    options: dict[str, Any] = {"window": (left, right), "q_offset": left, "scale": rule.scale, "dropout": rule.dropout}
    options |= {"softcap": rule.softcap, "sinks": rule.sinks, "layout": "blhd", "return_lse": True}
    if rule.biases is None:
        return attention(q, keys.k, keys.v, key_mask=keys.real, **options)
    # Blocks of queries become a batch axis, so that one small bias serves them all.
    block = min(length, _BLOCK)
    spare, span = -length % block, left + block + right
    k, v, real = (x.unfold(1, span, block).movedim(-1, 2) for x in keys.padded(0, spare + right))
    offsets = torch.arange(span, device=q.device) - torch.arange(block, device=q.device)[:, None] + 1
    bias = rule.biases[:, offsets.clamp(0, 2 * left + 2)][None, None]
    out, lse = attention(
        pad(q, (0, 0, 0, 0, 0, spare)).unflatten(1, (-1, block)), k, v, key_mask=real, bias=bias, **options
    )
    return out.flatten(1, 2)[:, :length], lse.transpose(1, 2).flatten(2)[..., :length]


def _far(rule: Rule, projection: Tensor, q: Tensor, keys: Keys, **options: Any) -> Any:
    # FAVOR+ estimates exp(q . k / sqrt(dim)), so q and k each take half of the rest of the model's scale.
    factor = (rule.scale * q.shape[-1] ** 0.5) ** 0.5
    options |= {"feature_map": "favor", "projection": projection, "key_mask": keys.real, "layout": "blhd"}
    return linear_attention(q * factor, keys.k * factor, keys.v, return_lse=True, **options)


def _merged(rule: Rule, near: Part, far: list[Part]) -> Tensor:
    """`far` is the earlier keys' part, and then the later keys'."""
    outputs, lses = [near[0]], [near[1]]
    for end, (out, lse) in zip((0, -1), far, strict=False):
        outputs.append(out)
        lses.append(lse if rule.biases is None else lse + rule.biases[:, end, None])
    return merge_attention(outputs, lses, layout="blhd")[0]


def attend_causally(rule: Rule, projection: Tensor, q: Tensor, keys: Keys, past: Past | None) -> tuple[Tensor, Past]:
    lag, length = rule.window and rule.window + 1, q.shape[1]
    if past is None:
        keys = keys.padded(lag, 0)
    else:
        keys = Keys(*(torch.cat(pair, 1) for pair in zip(past.keys, keys, strict=True)))
    # Lagging by one more than the window, a causal pass gives each query just its far keys.
    out, lse, state = _far(
        rule, projection, q, keys.part(0, length), causal=True, state=past and past.state, return_state=True
    )
    if rule.window:
        out = _merged(rule, near_part(rule, q, keys.part(1, None), 0), [(out, lse)])
    return out, Past(state, Keys(*(x.clone() for x in keys.part(length, None))))


def attend_both_ways(rule: Rule, projection: Tensor, q: Tensor, keys: Keys) -> Tensor:
    if rule.window == 0:
        return _far(rule, projection, q, keys)[0]
    lag, length, far = rule.window + 1, q.shape[1], []
    if length > lag:
        far.append(_far(rule, projection, q, keys.padded(lag, 0).part(0, length), causal=True))
        mirrored = Keys(*(x.flip(1) for x in keys)).padded(lag, 0).part(0, length)
        out, lse = _far(rule, projection, q.flip(1), mirrored, causal=True)
        far.append((out.flip(1), lse.flip(-1)))
    return _merged(rule, near_part(rule, q, keys.padded(rule.window, 0), rule.window), far)
