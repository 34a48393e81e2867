"""Mixtures of experts: fused with their routers, in every format."""

import copy

import pytest
import torch
from generating import NEW_TOKENS, assert_same_generation, generated, pair, prompt_for
from tiny_models import MIXTURES, build, inputs_for
from torch import nn

import heedful
from heedful._cpu.products.formats import FORMATS
from heedful._models.weights import quantizing
from heedful._models.weights.kinds import is_transposed
from heedful._models.weights.matrices import pack

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")


def distances(found, expected):
    """Of each token. Rounding gives a few of them other experts."""
    return ((found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).flatten()


def rounded(model, name):
    """A stock model whose weights have the values that the format keeps."""
    model = copy.deepcopy(model)
    for choice in quantizing.choices(model, FORMATS[name]):
        weight = choice.weight.mT if is_transposed(choice.owner) else choice.weight
        weight.copy_(pack(weight, choice.form).unpacked(weight.dtype))
    return model


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("batch", "length", "padded"), [(1, 5, False), (3, 90, True)])
@pytest.mark.parametrize("name", MIXTURES)
def test_each_generates_what_it_did_with_one_launch_a_step(name, batch, length, padded, launches):
    stock, fast = pair(name)
    inputs = prompt_for(stock, batch, length, padded)
    assert_same_generation(generated(fast, inputs), generated(stock, inputs))
    assert (len(launches), "route" in launches[-1]) == (NEW_TOKENS, True)
    assert heedful.acceleration_report(fast).fused_share == 1


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_more_tokens_than_a_block_holds_may_choose_one_expert(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    stock, fast = (model.model.layers[0].mlp for model in pair("mixtral"))
    for length in 1, 16, 17, 700:
        x = torch.randn(1, length, 44) + 3
        torch.testing.assert_close(fast(x), stock(x), rtol=1e-4, atol=1e-4)
    assert heedful.acceleration_report(fast).fused_share == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("quantize", FORMATS)
@pytest.mark.parametrize("name", ["qwen2-moe", "mixtral", "gpt-oss"])
def test_packed_experts(name, quantize, is_fused, kernels):
    stock, fast = pair(name, quantize=quantize)
    for layer in () if is_fused else fast.model.layers:
        layer.mlp.experts.register_forward_hook(lambda *given: None)
    for batch, length in (2, 3), (3, 50):
        inputs = inputs_for(stock, "none", batch, length)
        assert 1e-4 < distances(fast(**inputs).logits, rounded(stock, quantize)(**inputs).logits).median() < 0.05
    assert ("route" in kernels) == is_fused
    report = heedful.acceleration_report(fast)
    assert not [path for path in report.notes if "experts." in path]
    assert report.weight_bytes[quantize] < 0.4 * report.weight_bytes["float32"]


def test_a_router_keeps_its_precision():
    stock, fast = (model.model.layers[0].mlp for model in pair("qwen2-moe", quantize="int4"))
    chosen = [choice.path for choice in quantizing.choices(stock, FORMATS["int4"])]
    assert [path for path in chosen if path.startswith(("gate", "shared_expert_gate"))] == []
    assert len(chosen) == 5
    x = torch.randn(2, 300, 128)
    assert distances(fast(x), rounded(stock, "int4")(x)).max() < 0.06, "every token has its own experts"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    stock, fast = pair("gpt-oss", dtype)
    for batch, length in (2, 4), (3, 50):
        inputs = inputs_for(stock, "none", batch, length)
        exact = copy.deepcopy(stock).float()(**inputs).logits
        assert (
            distances(fast(**inputs).logits, exact).median() < 1.5 * distances(stock(**inputs).logits, exact).median()
        )
    assert heedful.acceleration_report(fast).fused_share == 1


@pytest.mark.parametrize("length", [1, 40])
def test_only_the_chosen_experts_are_read(length):
    stock, fast = (model.model.layers[0].mlp for model in pair("olmoe"))
    x = torch.randn(1, 1, 128) + 1e-3 * torch.randn(1, length, 128)
    expected, unused = stock(x), torch.ones(20, dtype=torch.bool).index_fill(0, stock.gate(x)[2].flatten(), False)
    fast.experts.gate_up_proj[unused] = fast.experts.down_proj[unused] = torch.nan
    torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize(("name", "router"), [("granite-moe", "block_sparse_moe.router"), ("glm4-moe", "mlp.gate")])
def test_nan_in_a_router_reaches_the_output(name, router, length):
    _, fast = pair(name)
    fast.model.layers[1].get_submodule(router).weight[2, 5] = torch.nan
    assert fast(torch.randint(3, 98, (1, length))).logits.isnan().all()


def test_an_edit_to_the_experts_code_takes_effect(monkeypatch):
    stock, fast = pair("mixtral")
    ids, kind = torch.randint(3, 98, (2, 9)), type(stock.model.layers[0].mlp.experts)
    edits = {"_apply_gate": lambda self, x: x[:, 52:] * 3, "forward": lambda self, x, *routing: x * 3}
    for name, function in edits.items():
        before = fast(ids).logits
        monkeypatch.setattr(kind, name, function)
        assert not torch.allclose(stock(ids).logits, before, atol=1e-3)
        torch.testing.assert_close(fast(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)


def test_router_logits_and_gradients_are_the_stock_models():
    results, ids = [], torch.randint(3, 98, (2, 9))
    for model in pair("qwen3-moe"):
        logits = model(ids, output_router_logits=True).router_logits
        with torch.enable_grad():
            results.append((logits, torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class Choosing(nn.Module):
    """What routers do, with ties and with too few finite scores."""

    def __init__(self):
        super().__init__()
        self.scores, self.out, self.gains = nn.Linear(16, 21), nn.Linear(7, 16), nn.Parameter(torch.ones(21))

    def forward(self, x):
        scores = self.scores(x)
        best, chosen = scores.topk(3)
        kept = scores.masked_fill(torch.zeros_like(scores).scatter(-1, chosen[..., :2], 1.0) == 0, -torch.inf)
        tied = scores.clamp(max=0.1).topk(2).values
        parts = best * self.gains[chosen], kept.topk(3).values[..., 1:].exp(), tied
        return self.out(torch.cat(parts, -1)) + scores.sigmoid().gather(-1, chosen).max(-1, keepdim=True).values


@pytest.mark.parametrize("length", [1, 70])
def test_choosing_among_a_tokens_features(length):
    stock, x = build(Choosing), torch.randn(2, length, 16)
    fast = heedful.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(fast(x), stock(x), rtol=1e-4, atol=1e-4)
    assert heedful.acceleration_report(fast).fused_share == 1
