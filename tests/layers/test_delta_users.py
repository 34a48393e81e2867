"""What is built on the delta rule: gated and packed linear attention, the layers, compat.fla and hybrid models."""

import copy
import inspect
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from ops.test_delta import BOUNDS
from oracles.delta import inputs, recurrence
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3_5 import modeling_qwen3_5

import heedful
import heedful.flax
import heedful.nn
from heedful._models.transformers import recurrences
from heedful.compat import fla

PROJECTION = torch.from_numpy(heedful.random_projection(12, 8))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=3e-4, atol=3e-4, check_dtype=False)


def with_gradients(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    outputs = function(*leaves)
    return *outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), leaves)


@pytest.mark.parametrize("feature_map", ["elu", "favor", "identity"])
def test_a_decay_for_each_feature(feature_map):
    favor, real = feature_map == "favor", torch.arange(50) % 7 != 3
    options = {"feature_map": feature_map, "projection": PROJECTION if favor else None, "causal": True}

    def ours(q, k, v, rates):
        state, outputs = None, []
        for rows in slice(0, 0), slice(0, 21), slice(21, 50):
            out, state = heedful.linear_attention(
                *(x[:, :, rows] for x in (q, k, v)), channel_log_decay=-rates[:, :, rows].square(), key_mask=real[rows],
                normalize=feature_map != "identity", state=state, return_state=True, **options,
            )  # fmt: skip
            outputs.append(out)
        return (torch.cat(outputs, -2),)

    def dense(q, k, v, rates):
        def features(x):
            if favor:
                return (x @ PROJECTION.double().T / 8**0.25 - x.square().sum(-1, True) / 2 / 8**0.5).exp()
            return torch.nn.functional.elu(x) + 1 if feature_map == "elu" else x

        k, v, sums = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), (-rates.square() * real[:, None]).cumsum(-2)
        decays = (sums[:, :, :, None] - sums[:, :, None]).clamp(max=0).exp()
        weights = (features(q)[:, :, :, None] * features(k)[:, :, None] * decays).sum(-1).tril() * real
        return (weights @ v / (1 if feature_map == "identity" else weights.sum(-1, True)),)

    size = 6 if favor else 1  # so that the features need stabilising
    tensors = torch.randn(2, 4, 50, 8) * size, torch.randn(2, 2, 50, 8) * size, torch.randn(2, 2, 50, 5)
    tensors = *tensors, torch.randn(2, 4, 50, 12 if favor else 8) / 2
    assert_close(with_gradients(ours, *tensors), with_gradients(dense, *(x.double() for x in tensors)))


@pytest.mark.parametrize("feature_map", ["elu", "favor"])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_linear_attention_equals_each_sequence_alone(causal, feature_map):
    options = {"feature_map": feature_map, "projection": PROJECTION if feature_map == "favor" else None}
    options |= {"causal": causal, "layout": "blhd", "return_lse": True, "return_state": causal}
    states = heedful.linear_attention(*torch.randn(3, 4, 6, 2, 8), **options)[2] if causal else None

    def packed(q, k, v):
        out, lse, *state = heedful.linear_attention(q, k, v, cu_seqlens=torch.tensor(BOUNDS), state=states, **options)
        assert not out[:, 66:].any()
        return out[:, :66], lse[..., :66], *(list(state[0].values())[:2] if causal else ())

    def alone(*qkv):
        runs = [
            heedful.linear_attention(
                *(x[:, first:end] for x in qkv),
                state=states and {key: x[[index]] for key, x in states.items()},
                **options,
            )
            for index, (first, end) in enumerate(itertools.pairwise(BOUNDS))
        ]
        parts = [torch.cat([run[2][key] for run in runs]) for key in list(states or ())[:2]]
        return torch.cat([run[0] for run in runs], 1), torch.cat([run[1] for run in runs], -1), *parts

    qkv = torch.randn(3, 1, 70, 2, 8)
    assert_close(with_gradients(packed, *qkv), with_gradients(alone, *qkv))
    in_jax = jax.jit(
        lambda *given: heedful.linear_attention(
            *given[:3], cu_seqlens=given[3], **options | {"projection": None, "feature_map": "relu"}
        )[0]
    )
    expected = heedful.linear_attention(
        *qkv, cu_seqlens=torch.tensor(BOUNDS), **options | {"projection": None, "feature_map": "relu"}
    )[0]
    assert_close(torch.tensor(np.asarray(in_jax(*qkv.numpy(), np.array(BOUNDS)))), expected)


def test_bad_gated_linear_attention():
    q = torch.randn(2, 2, 9, 8)
    with pytest.raises(ValueError, match="channel_log_decay needs causal"):
        heedful.linear_attention(q, q, q, channel_log_decay=-q.abs())
    with pytest.raises(ValueError, match="channel_log_decay must be <= 0"):
        heedful.linear_attention(q, q, q, channel_log_decay=q, causal=True)
    with pytest.raises(ValueError, match="one packed row"):
        heedful.linear_attention(q, q, q, cu_seqlens=torch.tensor([0, 9]))


@pytest.mark.parametrize("decay", [None, "token", "channel"])
def test_the_layers_agree_and_generate(decay):
    layer, x = heedful.nn.DeltaAttention(24, 3, decay=decay, negative_eigenvalues=True), torch.randn(2, 20, 24)
    whole, (first, state) = layer(x), layer(x[:, :19], return_state=True)
    assert_close(torch.cat([first, layer(x[:, 19:], state=state)], 1), whole)
    assert all(gradient.any() for gradient in torch.autograd.grad(whole.square().sum(), list(layer.parameters())))
    twin = heedful.flax.DeltaAttention(24, 3, decay=decay, negative_eigenvalues=True, rngs=nnx.Rngs(0))
    for name, part in layer.named_children():
        getattr(twin, name).kernel[...], getattr(twin, name).bias[...] = (
            jnp.asarray(p.detach().numpy().T) for p in part.parameters()
        )
    assert_close(torch.tensor(np.asarray(nnx.jit(lambda twin, x: twin(x))(twin, x.numpy()))), whole)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("name", ["gated_delta_rule", "delta_rule", "kda", "gla", "simple_gla", "linear_attn"])
def test_fla(name, form):
    decay = "channel" if name in ("kda", "gla") else "token" if name in ("gated_delta_rule", "simple_gla") else "none"
    given, erases = inputs(decay=decay), "delta" in name or name == "kda"
    given["beta"] = given["beta"] if erases else torch.ones(())
    gate = "gk" if (name, form) == ("gla", "fused_recurrent") else "g"
    own = {gate if "decay" in key else key: x.transpose(1, 2) for key, x in given.items() if key != "state" and x.ndim}
    own |= {"normalize": False} if name == "linear_attn" else {}
    out, state = getattr(fla, f"{form}_{name}")(**own, initial_state=given["state"], output_final_state=True)
    assert_close((out.transpose(1, 2), state), recurrence(**given, erases=erases))


def test_flas_other_options():
    q, k, v = torch.rand(3, 2, 30, 4, 8)
    g, beta, rates, bias = torch.randn(2, 30, 4, 8), torch.randn(2, 30, 4), torch.randn(4), torch.randn(32)
    decays = -rates.exp()[:, None] * torch.nn.functional.softplus(g + bias.view(4, 8))
    shared = {"use_qk_l2norm_in_kernel": True, "output_final_state": True, "initial_state": None}
    raw = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "A_log": rates, "dt_bias": bias}
    out, state = fla.chunk_kda(q, k, v, g, beta, **shared, **raw, state_v_first=True)
    theirs = inspect.unwrap(modeling_kimi_linear.chunk_kimi_delta_attention)
    assert_close((out, state.mT), theirs(q, k, v, decays, beta.sigmoid(), **shared))

    first, state = fla.chunk_linear_attn(q[:, :9], k[:, :9], v[:, :9], output_final_state=True)
    rest = fla.chunk_linear_attn(q[:, 9:], k[:, 9:], v[:, 9:], initial_state=state)[0]
    assert_close(
        torch.cat([first, rest], 1),
        heedful.linear_attention(q, k, v, feature_map="identity", causal=True, layout="blhd"),
    )
    with pytest.raises(ValueError, match="does not take reverse"):
        fla.fused_recurrent_gla(q, k, v, reverse=True)


SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ATTENTION = {
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
DELTA_HEADS = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRIDS = {
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**SMALL, **ATTENTION, **DELTA_HEADS, head_dim=16),
    "olmo": lambda: transformers.OlmoHybridConfig(**SMALL, **ATTENTION, **DELTA_HEADS),
    "kimi": lambda: transformers.KimiLinearConfig(
        **SMALL, **ATTENTION, linear_head_dim=8, linear_num_heads=2, mlp_layer_types=["dense"] * 2
    ),
    "mamba2": lambda: transformers.Mamba2Config(
        **SMALL, num_heads=4, head_dim=16, state_size=8, n_groups=2, chunk_size=16
    ),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrid_models(name, monkeypatch):
    stock = transformers.AutoModelForCausalLM.from_config(HYBRIDS[name]()).eval()
    for weight in stock.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=1 / math.sqrt(weight.shape[-1]))
    model, tokens, calls = heedful.accelerate(copy.deepcopy(stock)), torch.randint(3, 99, (2, 40)), []
    mask = (torch.arange(40) >= torch.tensor([[0], [9]])).long()

    def run(model):
        loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask.roll(1, 1) == 0, -100)).loss
        settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.autograd.grad(loss, list(model.parameters())), model.generate(
            tokens, attention_mask=mask, **settings
        ).logits

    run(model)  # past the trials
    monkeypatch.setattr(
        recurrences, "run_delta", lambda *given, real=recurrences.run_delta: calls.append(1) or real(*given)
    )
    expected = run(stock)
    assert not calls
    assert_close(run(model), expected)
    assert len(calls) == {"mamba2": 4, "qwen3_5": 1, "olmo": 1}.get(name, 5)  # those two generate fused
    assert ("runs fused" if len(calls) == 1 else "delta rule") in str(heedful.acceleration_report(model))
    calls.clear()
    run(heedful.restore(model))
    assert not calls


@torch.no_grad()
def test_a_function_that_the_user_puts_in_the_models_module_is_kept(monkeypatch):
    model = heedful.accelerate(transformers.AutoModelForCausalLM.from_config(HYBRIDS["qwen3_5"]()).eval())
    tokens = torch.randint(3, 99, (1, 9))
    before = model(tokens).logits
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", lambda q, k, v, **options: (v, None))
    assert not torch.allclose(model(tokens, use_cache=False).logits, before, atol=1e-4)
