"""Ordinary uses, against the stand-in driver. `python gpu_workloads.py NAME ...` prints their launches as JSON."""

import json
import sys

import gpu_driver
import torch

import heedful
from heedful._ops.attention.triton.shortcut import decode_on_gpu


def rows(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def generation():
    """Padded prompts and growing caches, as Transformers passes them."""
    for batch, prompt, steps in (1, 20, range(21, 620, 7)), (4, 64, (65, 80, 4096)), (16, 33, (34, 48)):
        for queries, keys in (prompt, prompt), *((1, keys) for keys in steps):
            q, cache = rows(batch, queries, 32, 128), rows(batch, 8, keys, 128).transpose(1, 2)
            real = torch.ones(batch, keys, dtype=torch.bool)
            heedful.attention(q, cache, cache, causal=True, key_mask=real, layout="blhd")


def decoding():
    """The steps after the first of each kind go straight to the launcher."""
    for keys in 300, 304, 600, 601:
        q, cache, real = rows(1, 32, 1, 128), rows(1, 8, keys, 128), torch.ones(1, keys, dtype=torch.bool)
        expected = heedful.attention(q, cache, cache, causal=True, key_mask=real)
        assert decode_on_gpu((q, cache, cache), {"causal": True, "key_mask": real}).shape == expected.shape


def training():
    for length in range(20, 300, 3):
        x = rows(8, 12, length, 64).requires_grad_()
        out = heedful.attention(x, x, x, key_mask=torch.ones(8, length, dtype=torch.bool), dropout=0.1)
        out.backward(torch.empty_like(out))


def long_linear():
    x = rows(1, 8, 16384, 64).requires_grad_()
    out = heedful.linear_attention(x, x, x, causal=True)
    out.backward(torch.empty_like(out))


def odd_layouts():
    """Views that are not aligned, or whose strides need 64 bits, after one that is neither."""
    plain, shifted = rows(1, 2, 64), rows(1, 2, 65)[..., 1:]
    for x in plain, shifted, rows(2**31 + 64).as_strided((1, 2, 64), (0, 2**31, 1)):
        heedful.attention(x, x, x, softcap=9.0)


if __name__ == "__main__":
    launches, found = gpu_driver.record(gpu_driver.install()), {}
    for name in sys.argv[1:]:
        globals()[name]()
        found[name], launches[:] = launches[:], []
    print(json.dumps(found))
