"""An operation that the kernels lack runs in PyTorch between two launches, and the rest of its layer stays fused."""

import copy
import functools

import pytest
import torch
from generating import assert_same_generation, generated, prompt_for
from generating import pair as decoder_pair
from models.test_recording import SHAPES, assert_same, compare, pair, with_activation
from own_models import Block, Stack, WrittenOut
from torch import nn
from torch.nn import functional

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")


def shifted_in_place(x):
    x = x.clone()
    x[:, 1:] = x[:, :-1].clone()
    return x


def changed_after_it_was_read(x):
    x = x.tanh()
    before = x.cumsum(1)
    return before + x.mul_(2).cumsum(1)


def sorted_twice(x):
    values, places = x.sort(1)
    return values + x.gather(1, places.flip(1))


class Convolving(nn.Conv1d):
    def __init__(self):
        super().__init__(256, 256, 4, padding=3, groups=256)

    def forward(self, x):
        return super().forward(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)


OPERATIONS = {
    "a mean over tokens": (lambda x: x - x.mean(1, keepdim=True), "`mean`, which works across tokens"),
    "a mean over the batch": (lambda x: x - x.mean(0), "`mean`, which works across tokens"),
    "a mean of all": (lambda x: x - x.mean(), "`mean`"),
    "a roll": (lambda x: x.roll(1, 1), "`roll`"),
    "a shift": (lambda x: torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1), "`getitem`"),
    "a shift in place": (shifted_in_place, "`getitem`"),
    "a running sum of heads": (
        lambda x: x.unflatten(2, (8, 32)).transpose(1, 2).cumsum(2).transpose(1, 2).flatten(2),
        "`cumsum`",
    ),
    "a running sum of flat rows": (lambda x: x.reshape(-1, 32).cumsum(0).view(x.shape), "`cumsum`"),
    "tokens regrouped": (lambda x: x.transpose(0, 1).reshape(x.shape), "which works across tokens"),
    "a change after a read": (changed_after_it_was_read, "`cumsum`"),
    "a sort with two results": (sorted_twice, "`sort`"),
    "a Fourier transform": (lambda x: torch.fft.fft(x, dim=1).real, "`fft_fft`"),
    "a special function": (
        lambda x: torch.special.i0e(x),
        "`special_i0e`, which is not an operation that the kernels have",
    ),
    "float64": (lambda x: x.double().tanh().float(), "computes in"),
    "the length as a number": (lambda x: x / x.shape[1], "the size of its input as a number"),
    "a causal convolution": (Convolving(), "`conv1d`"),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_that_the_kernels_lack(name, launches):
    function, reason = OPERATIONS[name]
    report = compare(*pair(with_activation(function)))
    assert (report.fused_share, len(launches)) == (1, len(SHAPES))
    assert "between two launches" in report.left[""]
    assert reason in report.left[""]
    assert "(test_pauses.py:" in report.left[""]


def test_a_shape_that_small_examples_do_not_show_sends_the_layer_to_its_own_code():
    stock, fast = pair(
        with_activation(lambda x: torch.cat([x[:, :8], -x[:, 8:]], 1).relu() + x[:, :8].sum(1, keepdim=True))
    )
    assert compare(stock, fast, [(2, 5)]).fused_share == 1
    assert "it ran its own code" in compare(stock, fast, [(2, 14), (2, 5)]).left[""]


def test_an_error_in_a_pause_is_the_models_own():
    fast = pair(with_activation(lambda x: x.index_select(1, (x[0, :, 0].abs() * 1e6).long())))[1]
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)out of (range|data bounds)"):
        fast(torch.randn(2, 5, 64))


class Kernelized(WrittenOut):
    def attend(self, q, k, v):
        q, k = functional.elu(q) + 1, functional.elu(k) + 1
        return q @ (k.transpose(2, 3) @ v) / (q * k.sum(2, keepdim=True)).sum(3, keepdim=True)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_stack_with_an_attention_of_its_own_kind(quantize, launches):
    stock = pair(lambda: Stack(block=functools.partial(Block, 128), attention=Kernelized))[0]
    fast, x = heedful.accelerate(copy.deepcopy(stock), quantize=quantize), torch.randn(2, 40, 128)
    found, expected = fast(x), stock(x)
    assert (heedful.acceleration_report(fast).fused_share, len(launches)) == (1, 3)
    if quantize:
        assert 1e-4 < (found - expected).norm() / expected.norm() < 3e-2
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_decoder_with_one_such_layer(cache):
    models = decoder_pair("llama")
    for mlp in (model.model.layers[1].mlp for model in models):
        del mlp.act_fn
        mlp.act_fn = torch.special.erfcx
    inputs = prompt_for(models[0])
    stock, fast = (generated(model, inputs, cache_implementation=cache, disable_compile=True) for model in models)
    assert_same_generation(fast, stock)
    report = heedful.acceleration_report(models[1])
    assert (report.fused_share, list(report.left)) == (1, ["model.layers.1"])
