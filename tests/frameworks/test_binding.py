"""The bind cache: a bound call gives the ordinary one's bits, and nothing that should differ shares a binding."""

import inspect
import random

import pytest
import torch
from fuzz import DTYPES, arguments_of, heads_and_dims, length_of
from options import OPTIONS
from oracles.attention import qkv
from torch.testing import assert_close

import heedful
from heedful._cpu.runtime.plans import LENGTH_STEP, length_class
from heedful._frameworks.torch import bind_cache

ordinary = inspect.unwrap(heedful.attention)


@pytest.fixture
def bindings(monkeypatch):
    """Those that have been made, with None for each kind of call that cannot be bound."""
    made, bind = [], bind_cache.BindCache._bind
    monkeypatch.setattr(bind_cache.BindCache, "_bind", lambda *arguments: made.append(bind(*arguments)) or made[-1])
    return made


def results(attend, inputs, options):
    with torch.no_grad():
        found = [attend(*inputs, **options)]
    trained = [x.detach().requires_grad_() for x in inputs]
    options = {name: x.detach().requires_grad_() if name == "bias" else x for name, x in options.items()}
    out = attend(*trained, **options)
    return [
        *found,
        out,
        *torch.autograd.grad(out, [*trained, options["bias"]] if "bias" in options else trained, out.detach().cos()),
    ]


def assert_same_bits(attend, inputs, options):
    for found, expected in zip(*(results(f, inputs, options) for f in (attend, inspect.unwrap(attend))), strict=True):
        assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert found.is_contiguous() == expected.is_contiguous()


@pytest.mark.usefixtures("poisoned_memory")
def test_bound_calls_have_the_bits_of_ordinary_ones(bindings):
    for seed in range(200):
        draw, options = random.Random(seed), {}
        heedful.set_num_threads(draw.choice((1, 2, 7)))
        (heads, kv_heads, *dims), batch, queries, keys = (
            heads_and_dims(draw),
            draw.choice((1, 3)),
            length_of(draw),
            length_of(draw),
        )
        for name in draw.sample(list(OPTIONS), draw.randint(0, 2)):
            options |= OPTIONS[name](batch, heads, queries, keys)
        inputs = qkv((batch,), heads, kv_heads, queries, keys, *dims, dtype=draw.choice(DTYPES))
        if draw.random() < 0.5:
            inputs, options = [x.swapaxes(1, 2) for x in inputs], options | {"layout": "blhd"}
        for _ in range(2):  # with other addresses and strides
            assert_same_bits(heedful.attention, *arguments_of(draw, inputs, options))
    assert sum(binding is not None for binding in bindings) > 200


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_linear_attention_is_bound_too(layout, bindings):
    options = {"feature_map": "favor", "projection": torch.randn(9, 8), "causal": True, "layout": layout}
    assert_same_bits(
        heedful.linear_attention, torch.randn(3, 2, 5, 5, 8).unbind(), options | {"key_mask": torch.rand(2, 5) < 0.8}
    )
    assert len(bindings) == 2
    assert None not in bindings


@pytest.mark.parametrize("padded", [False, True])
def test_a_growing_cache_binds_once_for_each_class_of_lengths(padded, bindings):
    heedful.set_num_threads(2)
    q, k, v = qkv((1,), heads=6, kv_heads=2, queries=1, keys=1700)
    for length in range(1, 1700, 3):
        inputs = q, k[..., :length, :].contiguous(), v[..., :length, :]
        options = {"key_mask": torch.arange(length)[None] % 5 != 1} if padded else {}
        assert torch.equal(heedful.attention(*inputs, **options), ordinary(*inputs, **options))
    assert len(bindings) == len({length_class(length) for length in range(1, 1700, 3)}) < 40


def test_a_class_of_lengths_splits_the_keys_as_each_of_them_would():
    for length in [*range(5000), 2**30 - 1]:
        assert 0.8 * length <= length_class(length) <= length
        assert length_class(length) // LENGTH_STEP == length // LENGTH_STEP


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"v": torch.zeros(1, 2, 101, 8)}, "same length"),
        ({"k": torch.zeros(1, 2, 101, 8), "v": torch.zeros(1, 2, 101, 8)}, "key_mask must have shape"),
        ({"key_mask": torch.ones(1, 101, dtype=torch.bool)}, "key_mask must have shape"),
        ({"key_mask": torch.full((1, 100), 2)}, "only 0 and 1"),
        ({"causal": 1}, "True or False"),
        ({"window": (3, False)}, "window must"),
        ({"k": torch.zeros(8)}, "three axes"),
    ],
)
def test_a_warm_cache_refuses_what_a_cold_one_does(changes, error):
    given = dict(zip("qkv", qkv((1,), 2, queries=1, keys=100, dim=8), strict=True))
    given |= {"key_mask": torch.ones(1, 100, dtype=torch.bool), "causal": True, "window": (3, 0)}

    def call(q, k, v, **options):
        return heedful.attention(q, k, v, **options)

    call(**given)
    call(**given | {"key_mask": given["key_mask"].long()})
    with pytest.raises((TypeError, ValueError), match=error):
        call(**given | changes)


def test_a_warm_cache_follows_the_modes():
    q, k, v = qkv(queries=9)
    assert heedful.attention(q, k, v).dtype == torch.float32
    with torch.autocast("cpu"):
        assert heedful.attention(q, k, v).dtype == torch.bfloat16
    with torch.profiler.profile() as profile:
        heedful.attention(q, k, v)
    assert "heedful::attention" in {event.name for event in profile.events()}
    assert heedful.attention(q, k.requires_grad_(), v).requires_grad
    with torch.no_grad():
        assert not heedful.attention(q, k, v).requires_grad
    v.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="storage was freed"):
        heedful.attention(q, k, v)


@pytest.mark.parametrize(
    "change", [lambda x: x.untyped_storage().resize_(0), lambda x: setattr(x, "data", torch.ones(3))]
)
def test_a_bound_backward_pass_checks_what_was_saved(change):
    q, k, v = (x.requires_grad_() for x in qkv(queries=9))
    out = heedful.attention(q, k, v)
    change(k)
    with pytest.raises((ValueError, RuntimeError), match=r"k must|shape"):
        out.sum().backward()


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_second_derivatives_of_a_bound_call(layout):
    def penalty(attend):
        torch.manual_seed(0)
        inputs = [torch.randn(2, 3, 3, 8, requires_grad=True) for _ in range(3)]
        (gradient,) = torch.autograd.grad(attend(*inputs, layout=layout).sin().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), inputs)

    assert_close(penalty(heedful.attention), penalty(ordinary))
