"""A layer of any build runs fused if that gives what its own code does, and otherwise says what stopped it."""

import copy
import functools
import itertools
import math
import pickle
import random
import threading
import types

import numpy as np
import pytest
import torch
from own_models import ATTENTIONS, Block, Stack
from tiny_models import build
from torch import nn
from torch.nn import functional

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")
SHAPES = (1, 1), (2, 5), (3, 14), (2, 150)  # features along the lanes; products shared by threads; blocks of tokens


def pair(make):
    stock = build(make)
    return stock, heedful.accelerate(copy.deepcopy(stock))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def compare(stock, fast, shapes=SHAPES, width=64):
    for shape in shapes:
        x = torch.randn(*shape, width)
        assert_same(fast(x), stock(x))
    return heedful.acceleration_report(fast)


def with_activation(function):
    def make():
        block = Block()
        del block.activation
        block.activation = function
        return block

    return make


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_a_users_own_blocks_are_one_launch(attention, launches):
    report = compare(*pair(lambda: Stack(attention=attention)))
    assert (report.fused_share, report.left, len(launches)) == (1, {}, len(SHAPES))


def test_a_module_with_two_patches_can_be_pickled():
    stock, fast = pair(Stack)
    opened = pickle.loads(pickle.dumps(fast))
    assert compare(stock, opened, SHAPES[:1]).fused_share == 1
    assert [type(x) for x in heedful.restore(opened).modules()] == [type(x) for x in stock.modules()]


def by_heads(function):
    return lambda x: function(x.unflatten(-1, (-1, 32))).flatten(-2)


def scaled_in_place(x):
    x *= 3
    return x.relu_()


ROW_FUNCTIONS = {
    "threshold": nn.Threshold(0.25, 0.0),
    "leaky": nn.LeakyReLU(0.3),
    "mish": nn.Mish(),
    "elu": nn.ELU(0.7),
    "hardswish": nn.Hardswish(),
    "softplus": nn.Softplus(2.0, 3.0),
    "gelu by tanh": nn.GELU("tanh"),
    "gelu by erf": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "gelu as in GPT-2": lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x.pow(3)))),
    "squared relu": lambda x: x.relu().square(),
    "a choice": lambda x: torch.where(x > 0.1, x.abs().sqrt(), -x.exp()),
    "snake": lambda x: x + x.sin() ** 2,
    "fake quantisation": lambda x: (x * 4).clamp(-3, 3).sigmoid().half().float(),
    "in place": scaled_in_place,
    "a softmax": lambda x: 50 * x.softmax(-1),
    "a whole row's norm": lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
    "each head's norm": by_heads(lambda x: functional.normalize(x, dim=-1)),
    "each head's largest": by_heads(lambda x: x / x.abs().amax(-1, keepdim=True)),
    "a sum over heads": by_heads(lambda x: x - x.sum(-2, keepdim=True)),
    "reversed": lambda x: x * x.flip(-1),
    "shuffled channels": lambda x: x.unflatten(-1, (8, 32)).transpose(-1, -2).flatten(-2).tanh(),
    "a part padded": lambda x: functional.pad(x[..., 3:200].sigmoid(), (40, 19), value=0.5),
    "uneven parts": by_heads(lambda x: torch.cat([x[..., 5:], -x[..., :5]], -1)),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_whatever_works_within_a_tokens_row_is_fused(name):
    stock, fast = pair(with_activation(ROW_FUNCTIONS[name]))
    if name == "fake quantisation":  # a rounding may fall either way
        x = torch.randn(2, 9, 64)
        torch.testing.assert_close(fast(x), stock(x), rtol=0, atol=1e-3)
        assert heedful.acceleration_report(fast).fused_share == 1
    else:
        assert compare(stock, fast).fused_share == 1


calls, counter, table, local = [], itertools.count(), np.ones(1), threading.local()
local.factor, total = 1.0, 0


def counting(x):
    global total
    total += 1
    return x


def remembering(x):
    remembering.last = x
    return x


def through_a_view(x):
    x[..., :8].mul_(2)
    return x


UNRECORDABLE = {
    "a squeeze that a short call changes": (lambda x: x.squeeze().softmax(0).view(x.shape), "`squeeze`"),
    "a branch on a value": (lambda x: x if x.sum(-1).max() > 0 else -x, "`bool`, which reads a value"),
    "a tensor for each token": (lambda x: torch.stack(x.unbind(1), 1), "makes more tensors of a larger input"),
    "a size that a pause has made": (lambda x: x * x[:, 1:].shape[1], "asks for a size that is no multiple"),
    "a size that only seems the length": (lambda x: x + x[:, :8].shape[1], "`getitem`, which works across tokens"),
    "a size that depends on values": (lambda x: x + x[x > 0].sum(), "`getitem`"),
    "the length's logarithm": (lambda x: x * math.log(1 + x.shape[1]), "the size of its input as a number"),
    "its strides": (lambda x: x * x.stride(-1), "`stride`, which reads a value"),
    "a change through a view": (through_a_view, "what it has changed through a view"),
    "a list that grows": (lambda x: calls.append(1) or x, "`append`, which may have a side effect"),
    "a global that is set": (counting, "has a side effect"),
    "an attribute that is set": (remembering, "has a side effect"),
    "a NumPy array": (lambda x: x * float(table[0]), "reads a ndarray"),
    "a thread's own variable": (lambda x: x * local.factor, "reads a _local"),
    "Python's random numbers": (lambda x: x * (random.random() < 2), "`random`"),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_anything_else_keeps_its_own_code_and_the_report_names_it(name):
    function, reason = UNRECORDABLE[name]
    report = compare(*pair(with_activation(function)), SHAPES[:3])
    assert reason in report.left[""]
    assert "runs fused" in report.changed["attention"], "the rest of the layer stays fused"
    assert 0 < report.fused_share < 1


def test_the_report_names_the_line():
    report = compare(*pair(with_activation(counting)), SHAPES[:1])
    assert f"counting (test_recording.py:{counting.__code__.co_firstlineno + 2})" in report.left[""]


def test_a_side_effect_happens_once_in_each_call(capsys):
    seen = []

    def noisy(x):
        print("called")
        seen.append(len(x))
        return x

    fast = pair(with_activation(noisy))[1]
    for batch in 1, 2, 3:
        fast(torch.randn(batch, 4, 64))
    assert (seen, capsys.readouterr().out) == ([1, 2, 3], 3 * "called\n")


COUNTERS = {
    "its dict": lambda holder: lambda: holder.__dict__.update(count=holder.count + 1),
    "a slot": lambda holder: lambda: holder.__setattr__("count", holder.count + 1),
    "a partial": lambda holder: functools.partial(holder.items.append, 1),
    "NumPy's generator": lambda holder: lambda: holder.generator.normal(),
}


@pytest.mark.parametrize("way", COUNTERS)
def test_an_indirect_side_effect_happens_once_in_each_call(way):
    states = []
    for which in range(2):
        holder = types.SimpleNamespace(count=0, items=[], generator=np.random.default_rng(0))
        effect = COUNTERS[way](holder)
        model = pair(with_activation(lambda x, effect=effect: (effect(), x)[1]))[which]
        for _ in range(3):
            model(torch.randn(2, 4, 64))
        states.append((holder.count, holder.items, holder.generator.random()))
    assert states[0] == states[1]


def test_random_numbers_are_drawn_as_they_were():
    outputs, x = [], torch.randn(2, 5, 64)
    for model in pair(with_activation(lambda x: x + torch.randn(256))):
        torch.manual_seed(3)
        outputs.append(torch.stack([model(x), model(x)]))
    assert_same(*outputs)


def test_a_branch_on_the_length_is_taken_in_each_call():
    stock, fast = pair(with_activation(lambda x: x.relu() if x.shape[1] > 100 or x.size(0) % 2 else x.tanh()))
    assert compare(stock, fast, (*SHAPES, *SHAPES)).fused_share == 1


class WithDistances(Block):
    def forward(self, x, gain):
        distances = (torch.arange(x.shape[1]) - x.shape[1]).abs().clamp(max=4)
        return super().forward(x * (distances * gain)[:, None]), distances.to(gain)


def test_what_depends_only_on_sizes_is_right_in_every_call():
    stock, fast = pair(WithDistances)
    for length in 3, 9, 3, 9, 3:
        x, gain = torch.randn(2, length, 64), torch.randint(1, 5, ())
        (out, distances), expected = fast(x, gain), stock(x, gain)
        assert_same(out, expected[0])
        assert torch.equal(distances, expected[1])
        distances.zero_()
    assert heedful.acceleration_report(fast).fused_share == 1


class Conditioned(Block):
    """As a diffusion model's, with a vector for each sample and one for each token."""

    def __init__(self):
        super().__init__()
        self.modulation = nn.Linear(8, 128)

    def forward(self, x, condition, gains=None):
        shift, scale = self.modulation(functional.silu(condition)).chunk(2, 1)
        x = super().forward(x * (1 + scale[:, None]) + shift[:, None])
        return x if gains is None else x * gains[..., None]


def test_other_tensors_may_come_with_the_input():
    stock, fast = pair(Conditioned)
    for batch, length in (*SHAPES, (8, 8)):
        inputs = torch.randn(batch, length, 64), torch.randn(batch, 8), torch.randint(3, (batch, length))
        for count in 2, 3:
            assert_same(fast(*inputs[:count]), stock(*inputs[:count]))
            is_ambiguous = length == 8  # the condition then looks like a number for each token
            assert heedful.acceleration_report(fast).fused_share == 1 or is_ambiguous


@pytest.mark.parametrize("mask", [None, "bool", "float", "padding"])
def test_a_layer_whose_tokens_come_before_its_batch(mask):
    stock, fast = pair(functools.partial(nn.TransformerDecoderLayer, 64, 4, 96))
    for length, batch in (7, 3), (3, 3), (40, 2):
        x, memory, hidden = torch.randn(length, batch, 64), torch.randn(11, batch, 64), torch.rand(length, length) < 0.3
        masks = {
            None: {},
            "bool": {"tgt_mask": hidden.fill_diagonal_(False)},
            "float": {"tgt_mask": torch.randn(length, length), "memory_mask": torch.randn(length, 11)},
            "padding": {"memory_key_padding_mask": torch.arange(11) > torch.arange(batch)[:, None]},
        }[mask]
        assert_same(fast(x, memory, **masks), stock(x, memory, **masks))
        assert heedful.acceleration_report(fast).fused_share == 1


def test_a_module_that_changes_in_every_call_is_soon_left_alone(recordings):
    stock, fast = pair(with_activation(nn.LeakyReLU()))
    x = torch.randn(1, 3, 64)
    for step in range(300):
        stock.activation.negative_slope = fast.activation.negative_slope = step / 300
        assert_same(fast(x), stock(x))
    assert len(recordings) < 40
