"""Neighborhood attention as a dense mask and bias, from the rule written out key by key."""

import itertools
import math

import torch

import heedful
from oracles.attention import NUMPY_BACKENDS, Expected, formula, kept_weights, results

TRAINED = "rpb", "scale", "extra_keys", "extra_values"


def keys_along(i, length, k, d=1, s=1, causal=False):
    g, p = i % d, i // d
    n = math.ceil((length - g) / d)
    if causal:
        lead = min(p // s * s + s - 1, n - 1)
        return [g + d * t for t in range(max(lead - k + 1, 0), p + 1)]
    lead = min(p // s * s + s // 2, n - 1)
    a = min(max(lead - k // 2, 0), n - k)
    return [g + d * t for t in range(a, a + k)]


def per_axis(value, axes):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * axes


def dense(q, k, v, kernel_size, dilation=1, stride=1, causal=False, rpb=None, key_mask=None, extra_keys=None,
          extra_values=None, seed=None, **options):  # fmt: skip
    lengths = q.shape[1:-2]
    windows = list(
        zip(lengths, *(per_axis(x, len(lengths)) for x in (kernel_size, dilation, stride, causal)), strict=True)
    )
    places = torch.tensor(list(itertools.product(*map(range, lengths)))).T
    mask, offsets = True, []
    for window, place in zip(windows, places, strict=True):
        along = torch.zeros(window[0], window[0], dtype=torch.bool)
        for i in range(window[0]):
            along[i, keys_along(i, *window)] = True
        mask = along[place[:, None], place] & mask
        offsets.append(((place - place[:, None]) // window[2] + window[1] - 1).clamp(0, 2 * window[1] - 2))
    bias = None if rpb is None else rpb[:, *offsets]
    q, k, v = (x.flatten(1, -3).transpose(1, 2) for x in (q, k, v))
    key_mask = None if key_mask is None else key_mask.flatten(1)
    if extra_keys is not None:
        k, v = (
            torch.cat([x, y.transpose(1, 2).expand(len(x), -1, -1, -1)], 2)
            for x, y in ((k, extra_keys), (v, extra_values))
        )
        mask, key_mask, bias = (
            x if x is None else torch.nn.functional.pad(x, (0, extra_keys.shape[1]), value=x is not bias)
            for x in (mask, key_mask, bias)
        )
    if options.get("dropout"):
        options["kept"] = kept_weights((*q.shape[:-1], k.shape[-2]), options["dropout"], seed)
    out, lse = formula(q, k, v, mask=mask, key_mask=key_mask, bias=bias, **options)
    return out.transpose(1, 2).unflatten(1, lengths), lse.transpose(1, 2).unflatten(1, lengths)


def check(q, k, v, backend=None, **options):
    """Hold heedful's results to the accuracy rule: with gradients, and from NumPy."""

    def ours(**arguments):
        return heedful.neighborhood_attention(**arguments, return_lse=True, backend=backend)

    runs = [results(ours, q, k, v, options, None, TRAINED)]
    if q.dtype != torch.bfloat16 and backend in NUMPY_BACKENDS:
        arrays = {name: x.numpy() for name, x in ({"q": q, "k": k, "v": v} | options).items() if torch.is_tensor(x)}
        runs.append(dict(zip(("out", "lse"), map(torch.from_numpy, ours(**(options | arrays))), strict=True)))
    Expected(dense, q, k, v, options, TRAINED).assert_met_by(*runs)


def maps(*lengths, batch=2, heads=2, kv_heads=None, dim=16, value_dim=None, dtype=torch.float32):
    shapes = (heads, dim), (kv_heads or heads, dim), (kv_heads or heads, value_dim or dim)
    return [torch.randn(batch, *lengths, *shape).to(dtype) for shape in shapes]


def rpb_for(heads, kernels):
    return torch.randn(heads, *(2 * kernel - 1 for kernel in kernels))
