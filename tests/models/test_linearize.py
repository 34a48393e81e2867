"""Performer attention inside Transformers' models."""

import copy
import math

import pytest
import torch
from oracles.linear import log_favor
from tiny_models import ENCODERS, GENERATORS, build, inputs_for
from transformers import T5EncoderModel

import heedful
from heedful._models.linearizing.near_and_far import Keys, Rule, attend_both_ways, attend_causally

MODELS = {"bert": ENCODERS["bert"], "gpt2": GENERATORS["gpt2"], "t5": GENERATORS["t5"]}


def logits(model, inputs):
    extra = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    return model(**inputs, **extra)[0][inputs["attention_mask"].bool()]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "biased"), [(0, False), (5, False), (5, True), (149, True)])
def test_near_keys_are_exact_and_far_keys_linear(window, biased, causal):
    q, k, v, biases = inputs = [
        x.requires_grad_() for x in (*torch.randn(3, 2, 150, 3, 8), torch.randn(3, 2 * window + 3))
    ]
    real, projection = (
        (torch.rand(2, 150) < 0.8) | (torch.arange(150) == 0),
        torch.from_numpy(heedful.random_projection(20, 8)),
    )
    rule = Rule(window, 0.2, 0.0, biases if biased else None)
    found = (
        attend_causally(rule, projection, q, Keys(k, v, real), None)[0]
        if causal
        else attend_both_ways(rule, projection, q, Keys(k, v, real))
    )

    rows, offsets = [x.transpose(1, 2) for x in (q, k, v)], torch.arange(150) - torch.arange(150)[:, None]
    queries, keys = (log_favor(x * (0.2 * 8**0.5) ** 0.5, projection) for x in rows[:2])
    estimates = (queries[..., None, :] + keys[..., None, :, :]).logsumexp(-1)
    scores = torch.where((offsets.abs() <= window) & (window > 0), 0.2 * rows[0] @ rows[1].mT, estimates)
    scores = scores + biased * biases[:, offsets.clamp(-window - 1, window + 1) + window + 1]
    weights = scores.masked_fill(~real[:, None, None] | (causal & (offsets > 0)), -math.inf).softmax(-1)
    expected = (weights @ rows[2]).transpose(1, 2)
    results = [
        (out, *torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)) for out in (found, expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_a_window_over_everything_changes_nothing_and_restore_undoes_it(family):
    model = build(MODELS[family], 0.5)
    inputs, keys = inputs_for(model, batch=2, length=140), list(model.state_dict())
    expected = logits(model, inputs)
    torch.testing.assert_close(logits(heedful.linearize(model, window=140), inputs), expected, rtol=1e-4, atol=1e-4)
    assert list(heedful.restore(model).state_dict()) == keys
    assert torch.equal(logits(model, inputs), expected)
    assert not torch.equal(logits(heedful.accelerate(heedful.linearize(model)), inputs), expected)


def test_t5_keeps_its_position_bias_at_any_distance():
    model = build(MODELS["t5"])
    for name, weight in model.named_parameters():
        if name.endswith(("SelfAttention.q.weight", "SelfAttention.k.weight")):
            weight.data.zero_()  # FAVOR+ is then exact, and only the bias tells keys apart
    inputs = inputs_for(model, batch=2, length=300)
    expected = logits(model, inputs)
    found = logits(heedful.linearize(model), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [stack.block[1].layer[0].SelfAttention.favor_window for stack in (model.encoder, model.decoder)] == [90, 112]
    found.sin().sum().backward()
    assert model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad[15].all()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(("family", "window"), [("gpt2", 0), ("gpt2", 4), ("t5", None)])
def test_cached_generation_equals_uncached_in_a_cache_of_fixed_size(family, window, beams):
    model = build(MODELS[family], 0.7)
    for module in model.modules():
        if hasattr(module, "relative_attention_max_distance"):
            module.relative_attention_max_distance = 18
    heedful.linearize(model, num_features=16, window=window)
    options = inputs_for(model, "left", batch=2, length=12) | {"num_beams": beams, "return_dict_in_generate": True}
    cached, uncached = (
        model.generate(**options, min_new_tokens=25, max_new_tokens=25, use_cache=use, output_logits=True)
        for use in (True, False)
    )
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, rtol=1e-3, atol=1e-3)
    cache = cached.get("cache") or cached["past_key_values"]
    assert getattr(cache, "self_attention_cache", cache).layers[0].past.keys.k.shape[1] <= 18


@pytest.mark.parametrize("family", MODELS)
def test_saving_and_loading_keep_the_projection(family, tmp_path):
    model = heedful.linearize(build(MODELS[family], 0.5), num_features=24, seed=7)
    inputs = inputs_for(model, batch=2, length=140)
    model.save_pretrained(tmp_path)
    other = heedful.linearize(build(MODELS[family]), num_features=24)
    other.load_state_dict(model.state_dict())
    for twin in heedful.linearize(type(model).from_pretrained(tmp_path)), other, copy.deepcopy(model):
        assert torch.equal(logits(twin, inputs), logits(model, inputs))


def test_an_encoder_loaded_alone_keeps_its_projections_and_restore_drops_the_record(tmp_path):
    model = heedful.linearize(build(MODELS["t5"]), num_features=16, seed=1)
    model.save_pretrained(tmp_path)
    alone = heedful.linearize(T5EncoderModel.from_pretrained(tmp_path))
    torch.testing.assert_close(alone.encoder.state_dict(), model.encoder.state_dict())
    assert len({float(x.sum()) for x in model.buffers()}) == 4
    assert "heedful_linearized" not in heedful.restore(alone).config.to_dict()


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("trains", [False, True])
def test_accelerating_it_keeps_its_results(family, trains):
    model = heedful.linearize(build(MODELS[family], 0.5))
    inputs = inputs_for(model, batch=2, length=140)
    with torch.set_grad_enabled(trains):
        expected = logits(model, inputs)
        torch.testing.assert_close(logits(heedful.accelerate(model), inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_part_of_a_model():
    model = build(MODELS["bert"])
    inputs = inputs_for(model)
    expected = logits(heedful.linearize(copy.deepcopy(model)), inputs)
    heedful.linearize(model.encoder)
    assert torch.equal(logits(model, inputs), expected)


def test_bad_arguments_leave_the_model_alone():
    model = build(MODELS["t5"])
    for options, words in (
        ({"window": 64}, "at least 112"),
        ({"num_features": 0}, "num_features"),
        ({"seed": None}, "seed"),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            heedful.linearize(model, **options)
    assert model.config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="attention interface"):
        heedful.linearize(torch.nn.TransformerEncoderLayer(8, 2))
    with pytest.raises(ValueError, match="already"):
        heedful.linearize(heedful.linearize(model))
    decoder, tokens = heedful.linearize(build(MODELS["gpt2"])), torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(ValueError, match="only a padding mask"):
        decoder(tokens, attention_mask=torch.zeros(1, 1, 4, 4))
    with pytest.raises(ValueError, match="its own cache"):
        decoder.generate(tokens, max_new_tokens=2, cache_implementation="static")
