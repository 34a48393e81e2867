"""Score and mask functions, each written once for every framework, and their dense formula."""

import math

import torch
from oracles.attention import formula

TABLE = torch.linspace(-2, 2, 4 * 41).cos().reshape(4, 41)


def grids(batch, heads, queries, keys):
    """b, h, i and j, broadcasting against each other."""
    sizes = math.prod(batch), heads, queries, keys
    b, h, i, j = (torch.arange(size).reshape(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes))
    return b.reshape(*batch, 1, 1, 1), h, i, j


def formula_with(
    score_mod, mask_mod, q, k, v, *, softcap=None, alibi=None, bias=None, scale=None, mask=None, **options
):
    """The oracle's formula, with all that comes before hiding folded into its bias."""
    at = grids(q.shape[:-3], *q.shape[-3:-1], k.shape[-2])
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT
    scores = scores * (scale.to(q.dtype).reshape(-1, 1, 1) if torch.is_tensor(scale) else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi is not None:
        offset = options.get("q_offset", k.shape[-2] - q.shape[-2])
        scores = scores - (alibi[:, None, None] * (at[2] + offset - at[3]).abs()).to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    if score_mod is not None:
        hidden = scores == -math.inf
        scores = torch.where(hidden, -math.inf, score_mod(scores.masked_fill(hidden, 0), *at))
    if mask_mod is not None:
        mask = mask_mod(*at)
    return formula(q * 0, k * 0, v, bias=scores, mask=mask, **options)


def score_mods(xp, table, buckets):
    """`table` is (4, 41) floats, and `buckets` 300 integers below 41."""
    return {
        "alibi": lambda s, b, h, i, j: s + xp.exp2(-(h + 1) * 2.0) * (j - i),
        "softcap": lambda s, b, h, i, j: 3 * xp.tanh(s / 3),
        "relative": lambda s, b, h, i, j: s + table[h, xp.clip(i - j, -20, 20) + 20],
        "nested": lambda s, b, h, i, j: s * table[h, buckets[i]] + table[b, buckets[(i * 7 + j) % 300]],
        "by_key": lambda s, b, h, i, j: s * (1 + table[-1 - h, j % 41] ** 2) - table[0, 3] * xp.abs(s),
        "signs": lambda s, b, h, i, j: s + ((j - i) // 7 % -5) * 0.25 + ((i - j) % 3 - (i - j) // -40) / 8,
        "floats": lambda s, b, h, i, j: s + (j - i + 0.25) // 2.5 / 50 + (i - j + 0.25) % -1.5 + xp.round(j / 2) / 99,
        "logic": lambda s, b, h, i, j: xp.where((i >= j) & ~(j % 5 == 1) | ((i ^ j) >> 1 == 2), s, -math.inf),
        "powers": lambda s, b, h, i, j: xp.log1p(s * s) - 0.3 * (xp.abs(i - j) + 1.0) ** (table[h, 0] / 2 + 0.6) / 50,
        "waves": lambda s, b, h, i, j: (
            xp.sin(s) * xp.cos((i - j) / 9) + xp.arctan(s) + xp.expm1(-s * s) + xp.exp(s / 4)
        ),
        "roots": lambda s, b, h, i, j: xp.sqrt(s * s + 1) + xp.log2(s * s + 2) - xp.maximum(s, table[h, 1]) / 2,
        "wide": lambda s, b, h, i, j: s + (i * 1103515245 + j * 12345) % 11 / 5,
    }


def mask_mods(documents, layout):
    """`documents` is (2, 300) integers, and `layout` (4, 10, 10) bools."""
    return {
        "documents": lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (i >= j),
        "prefix": lambda b, h, i, j: (j < 140 + b) | (i >= j),
        "dilated": lambda b, h, i, j: (abs(i - j) <= 60 * (h + 1)) & ((i - j) % 3 == 0),
        "sparse": lambda b, h, i, j: layout[h, i // 32, j // 32],
        "nothing": lambda b, h, i, j: i < -j,
    }


def captured():
    generator = torch.Generator().manual_seed(5)
    documents = (torch.rand(2, 300, generator=generator) < 0.008).cumsum(-1)
    return {
        "table": TABLE.clone(),
        "buckets": torch.randint(41, (300,), generator=generator),
        "documents": documents,
        "layout": torch.rand(4, 10, 10, generator=generator) < 0.3,
    }
