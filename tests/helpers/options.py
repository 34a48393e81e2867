"""The lengths, options and strides that tests of exact attention draw from."""

import torch

EDGES = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 63, 64, 65, 95, 96, 97, 129, 191, 193]


def chance(*shape, p=0.7):
    return torch.rand(shape) < p


# Each takes the batch size, the heads, Lq and Lk.
NATIVE_OPTIONS = {
    "plain": lambda b, h, m, n: {},
    "causal": lambda b, h, m, n: {"causal": True},
    "top-left": lambda b, h, m, n: {"causal": True, "q_offset": 0},
    "offsets": lambda b, h, m, n: {"causal": True, "q_offset": torch.randint(-m, n + 1, (b,))},
    "window": lambda b, h, m, n: {"window": (40, 9)},
    "left-window": lambda b, h, m, n: {"window": (5, None)},
    "holes": lambda b, h, m, n: {"key_mask": chance(b, n)},
    "padding": lambda b, h, m, n: {"key_mask": (torch.arange(n) < torch.randint(n + 1, (b, 1))).long()},
    "mask": lambda b, h, m, n: {"mask": chance(b, 1, m, n)},
    "bias": lambda b, h, m, n: {"bias": torch.randn(1, h, m, n)},
    "scales": lambda b, h, m, n: {"scale": torch.randn(h) / 4},
    "zero-scale": lambda b, h, m, n: {"scale": 0.0, "causal": True, "q_offset": 0},
    "negative-scale": lambda b, h, m, n: {"scale": -0.3, "causal": True, "q_offset": 0},
}
OPTIONS = NATIVE_OPTIONS | {
    "softcap": lambda b, h, m, n: {"softcap": 1.5},
    "wide-softcap": lambda b, h, m, n: {"softcap": 1e4},
    "alibi": lambda b, h, m, n: {"alibi": torch.rand(b, h) / 4},
    "sinks": lambda b, h, m, n: {"sinks": torch.randn(h) * 3},
    "dropout": lambda b, h, m, n: {"dropout": 0.3, "seed": 5},
    "all-dropped": lambda b, h, m, n: {"dropout": 1.0, "seed": 5},
}
OPTIONS["everything"] = lambda *sizes: {
    key: value
    for name in ("causal", "window", "holes", "mask", "bias", "scales", "softcap", "alibi", "sinks", "dropout")
    for key, value in OPTIONS[name](*sizes).items()
}


def strided(x, style):
    """The same values, lying differently in memory."""
    if style == "sliced":
        return torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]]
    if style == "spaced":
        return x.repeat_interleave(2, -1)[..., ::2]
    first, second = {"dense": (-1, -1), "heads-last": (-2, -3), "columns-first": (-1, -2)}[style]
    return x.swapaxes(first, second).contiguous().swapaxes(first, second)
