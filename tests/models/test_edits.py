"""Nothing goes stale: any edit to a model, or to the code that it runs, takes effect at the next call."""

import copy
import gc
import threading
import time
import types
import weakref

import peft
import pytest
import torch
from generating import assert_same_generation, generated, pair, prompt_for
from own_models import Block, Stack
from tiny_models import DECODERS, ENCODERS, build, inputs_for
from torch import nn
from torch.nn import functional
from transformers import activations
from transformers.models.llama import modeling_llama as llama

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")
IDS = torch.randint(3, 98, (2, 50), generator=torch.Generator().manual_seed(0))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def halved(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords) / 2


def far_queries_sharper(q, k, cos, sin):
    return q * (torch.arange(1.0, q.shape[2] + 1).log() / 3).clamp(min=1)[:, None], k


def unturned(x):
    return x


CODE_EDITS = {
    "a module's function": (llama, "apply_rotary_pos_emb", far_queries_sharper),
    "a function that that one calls": (llama, "rotate_half", unturned),
    "that function's code": (llama.rotate_half, "__code__", unturned.__code__),
    "one of PyTorch's": (functional, "linear", halved(functional.linear)),
    "one beneath PyTorch's own": (torch._C._nn, "silu", halved(torch._C._nn.silu)),
    "a function of torch": (torch, "rsqrt", halved(torch.rsqrt)),
    "a method of every tensor": (torch.Tensor, "mean", halved(torch.Tensor.mean)),
    "a class's forward": (llama.LlamaMLP, "forward", halved(llama.LlamaMLP.forward)),
    "the layer's own": (llama.LlamaDecoderLayer, "forward", halved(llama.LlamaDecoderLayer.forward)),
    "an activation's": (activations.SiLUActivation, "forward", lambda self, x: x.relu()),
    "nn.Linear's": (nn.Linear, "forward", halved(nn.Linear.forward)),
    "a class's __call__": (llama.LlamaRMSNorm, "__call__", lambda self, x: self.forward(x) / 2),
    "a property over an attribute": (llama.LlamaAttention, "scaling", property(lambda self: 1.0)),
}


@pytest.mark.parametrize("edit", CODE_EDITS)
def test_an_edit_to_code_and_its_undoing(edit, monkeypatch):
    stock, fast = pair("llama")
    before = fast(IDS).logits
    with monkeypatch.context() as patch:
        patch.setattr(*CODE_EDITS[edit], raising=False)
        expected = stock(IDS).logits
        assert not torch.allclose(expected, before, atol=1e-3)
        assert_same(fast(IDS).logits, expected)
        assert heedful.acceleration_report(fast).fused_share == 1
    assert torch.equal(fast(IDS).logits, before)


SLOPE, SETTINGS, slopes = 0.0, {"slopes": [0.0]}, types.SimpleNamespace(now=0.0)


def reading_a_closure():
    slope = 0.0

    def change():
        nonlocal slope
        slope = 0.5

    return lambda x: functional.leaky_relu(x, slope), change


@pytest.mark.parametrize("kind", ["global", "closure", "nested", "object", "default", "tensor"])
def test_a_variable_that_the_code_reads(kind, monkeypatch):
    def with_default(x, slope=0.0):
        return functional.leaky_relu(x, slope)

    gain = torch.ones(())
    activation, change = {
        "global": (lambda x: functional.leaky_relu(x, SLOPE), lambda: monkeypatch.setitem(globals(), "SLOPE", 0.5)),
        "closure": reading_a_closure(),
        "nested": (lambda x: functional.leaky_relu(x, SETTINGS["slopes"][-1]), lambda: SETTINGS["slopes"].append(0.5)),
        "object": (lambda x: functional.leaky_relu(x, slopes.now), lambda: monkeypatch.setattr(slopes, "now", 0.5)),
        "default": (with_default, lambda: setattr(with_default, "__defaults__", (0.5,))),
        "tensor": (lambda x: x * gain, lambda: gain.fill_(2.0)),
    }[kind]
    stock, x = build(Block), torch.randn(2, 9, 64)
    del stock.activation
    stock.activation = activation
    fast = heedful.accelerate(copy.deepcopy(stock))
    before = fast(x)
    change()
    assert not torch.allclose(stock(x), before, atol=1e-3)
    assert_same(fast(x), stock(x))
    assert heedful.acceleration_report(fast).fused_share == 1


def test_an_unrelated_global_costs_no_new_recording(recordings, monkeypatch):
    fast, x = heedful.accelerate(build(Block)), torch.randn(2, 9, 64)
    for step in range(3):
        monkeypatch.setattr(f"{Block.__module__}.step", step, raising=False)
        fast.eval()(x[:, step:])
    assert len(recordings) == 1


def test_adapters_are_fused_as_they_are_switched_and_disabled(recordings):
    def config(rank):
        return peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)

    stock = peft.get_peft_model(build(DECODERS["llama"]), config(8), "first")
    stock.add_adapter("second", config(3))
    fast, inputs, counts = heedful.accelerate(copy.deepcopy(stock.eval())), prompt_for(stock), []
    for name in "first", "second", "first", "second":
        for model in stock, fast:
            model.set_adapter(name)
        assert_same_generation(generated(fast, inputs), generated(stock, inputs))
        with stock.disable_adapter(), fast.disable_adapter():
            assert_same_generation(generated(fast, inputs), generated(stock, inputs))
        assert heedful.acceleration_report(fast).fused_share == 1
        counts.append(len(recordings))
    assert counts[1] == counts[3], "an earlier recording serves again"


@pytest.mark.parametrize("kept_as", ["attribute", "buffer"])
def test_a_weight_that_is_no_parameter(kept_as):
    stock = build(ENCODERS["bert"]).requires_grad_(False)
    inputs, results = inputs_for(stock), []
    for model in heedful.accelerate(copy.deepcopy(stock)), stock:
        linear, gain = model.encoder.layer[0].intermediate.dense, torch.ones((), requires_grad=True)
        weight = linear.weight.clone()
        del linear.weight
        linear.register_buffer("weight", weight) if kept_as == "buffer" else setattr(linear, "weight", weight)
        model(**inputs)
        weight.data = 3 * weight
        with torch.enable_grad():
            states = model(**inputs)[0]
            linear.weight = weight * gain
            results.append((states, *torch.autograd.grad(model(**inputs)[0][..., 0].sum(), gain)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@torch.enable_grad()
def test_a_hook_on_every_module(kind):
    stock = build(ENCODERS["bert"])
    fast, inputs, counts = heedful.accelerate(copy.deepcopy(stock), padding="skip"), inputs_for(stock), []
    for model in fast, stock:
        seen = []
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(lambda module, *_, seen=seen: seen.append(1)):
            with torch.set_grad_enabled("backward" in kind):
                states = model.encoder.layer[0](torch.randn(2, 5, 36, requires_grad=True))
            if states.requires_grad:
                states.sum().backward()
        counts.append(len(seen))
    assert counts[0] == counts[1] > 10
    assert inputs


def test_nothing_holds_a_weight_that_the_model_has_let_go():
    _, fast = pair("llama")
    fast(IDS)
    gc.collect()
    gc.disable()
    try:
        first, second = fast.model.layers[:2]
        replaced = [weakref.ref(x) for x in (first.mlp.up_proj.weight, second.mlp.up_proj.weight)]
        first.mlp.up_proj.weight, second.mlp = nn.Parameter(first.mlp.up_proj.weight + 1), nn.Identity()
        replaced.append(weakref.ref(first.mlp.down_proj.weight.untyped_storage()))
        first.mlp.down_proj.weight.data = first.mlp.down_proj.weight.data.clone()
        assert [x() for x in replaced] == [None] * 3
        fast(IDS)
        weights = [weakref.ref(x) for x in fast.parameters()]
        del fast, first, second
        assert not any(x() is not None for x in weights)
    finally:
        gc.enable()


def test_weights_may_move_while_another_thread_runs_the_model():
    fast, x = heedful.accelerate(build(lambda: Stack(1, width=1024))), torch.randn(1, 2, 1024)

    def move():
        for _ in range(200):
            for weight in (x for x in fast.parameters() if x.ndim == 2):  # PyTorch's own norms do not hold theirs
                weight.data = weight.data.clone()
            time.sleep(0.002)

    expected, thread = fast(x), threading.Thread(target=move)
    thread.start()
    while thread.is_alive():
        assert_same(fast(x), expected)


def test_a_hook_gets_the_mask_as_a_tensor_and_may_change_it():
    def hide_first_keys(layer, arguments):
        assert torch.is_tensor(arguments[1])
        return arguments[0], arguments[1] & (torch.arange(50) > 2), *arguments[2:]

    stock = build(ENCODERS["bert"])
    stock.encoder.layer[0].register_forward_pre_hook(hide_first_keys)
    fast, inputs = heedful.accelerate(copy.deepcopy(stock)), inputs_for(stock)
    assert_same(fast(**inputs)[0], stock(**inputs)[0])
    assert heedful.acceleration_report(fast).fused_share == 1


def test_setting_sdpa_again_turns_heedfuls_attention_off(kernels):
    stock, fast = pair("llama")
    fast(IDS)
    fast.set_attn_implementation("sdpa")
    kernels.clear()
    assert_same(fast(IDS).logits, stock(IDS).logits)
    assert repr(fast.config._attn_implementation) == "'sdpa'"
    assert not any("attention" in name for name in kernels)
