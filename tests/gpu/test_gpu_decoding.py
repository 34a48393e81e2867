"""Decoding steps that skip their checks must do just what the ordinary way does."""

from unittest import mock

import pytest
import torch
from gpu_bridge import DEVICE, prepare_interpreter

import heedful
from heedful._ops.attention.triton.shortcut import decode_on_gpu

decoding = pytest.importorskip("heedful._ops.attention.triton.decoding")


@pytest.fixture(autouse=True)
def no_steps_yet():
    if DEVICE == "cpu":
        prepare_interpreter()
    decoding._steps.clear()


def step(keys, batch=2, layout="bhld", **options):
    q, k, v = (
        torch.randn(batch, heads, n, 16).to(DEVICE, torch.float16) for heads, n in ((2, 1), (1, keys), (1, keys))
    )
    inputs = tuple(x.transpose(1, 2) for x in (q, k, v)) if layout == "blhd" else (q, k, v)
    real = torch.rand(batch, keys, device=DEVICE) < 0.8
    return inputs, {"key_mask": real, "causal": True, "layout": layout, "backend": "triton"} | options


def ordinary(inputs, options):
    return heedful.attention.__wrapped__(*inputs, **options)


@pytest.mark.parametrize(
    ("lengths", "settings"),
    [
        ((15, 16, 255), {}),
        ((513, 700), {"batch": 1, "layout": "blhd", "scale": 0.3, "sinks": None, "dropout": 0.0}),
        ((40, 3, 90), {"key_mask": None, "window": (20, 0), "softcap": 2.0, "layout": "blhd"}),
    ],
)
def test_a_growing_cache_is_checked_once(lengths, settings):
    with mock.patch.object(decoding, "dense_call", wraps=decoding.dense_call) as checks:
        for keys in lengths:
            inputs, options = step(keys, **settings)
            expected, found = ordinary(inputs, options), decode_on_gpu(inputs, options)
            assert torch.equal(found, expected)
            assert found.is_contiguous()
    assert checks.call_count == 1


def test_a_kernel_that_is_not_yet_trusted_is_left_to_the_ordinary_way(monkeypatch):
    inputs, options = step(9)
    ordinary(inputs, options)
    monkeypatch.setattr(decoding.launch.trust, "trusted", set())
    assert decode_on_gpu(inputs, options) is None
    ordinary(inputs, options)
    assert decode_on_gpu(inputs, options) is not None


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v, real: ((q.clone().requires_grad_(), k, v), {}),
        lambda q, k, v, real: ((q, k, v), {"key_mask": real[:1]}),
        lambda q, k, v, real: ((q, k, v[:, :, 1:]), {}),
        lambda q, k, v, real: ((q, k, v.tolist()), {}),
        lambda q, k, v, real: ((q, k, torch._neg_view(v)), {}),
        lambda q, k, v, real: ((q, k, v), {"key_mask": real.long()}),
        lambda q, k, v, real: ((q, k, v), {"key_mask": real[:, 1:]}),
        lambda q, k, v, real: ((q, k, v), {"return_lse": True}),
        lambda q, k, v, real: ((q, k, v), {"dropout": 0.5}),
        lambda q, k, v, real: ((q, k, v), {"q_offset": 3}),
        lambda q, k, v, real: ((q, k, v), {"backend": "reference"}),
        lambda q, k, v, real: ((q, k, v), {"no_such_option": None}),
        lambda q, k, v, real: ((q, k, v), {"key_mask": None}),
    ],
)
def test_any_other_call_takes_the_ordinary_way(change):
    inputs, options = step(9)
    ordinary(inputs, options)
    assert decode_on_gpu(inputs, options) is not None
    inputs, changes = change(*inputs, options["key_mask"])
    assert decode_on_gpu(inputs, options | changes) is None


def test_the_public_function_takes_this_way():
    inputs, options = step(9)
    expected = ordinary(inputs, options)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        assert torch.equal(heedful.attention(*inputs, **options), expected)
    assert any(decoding._steps.values())
