"""`linearize(data=...)`: its formula, its kernel, the fit, and what is done with the result."""

import copy
import itertools
import math
import pickle

import peft
import pytest
import torch
import transformers as hf
from generating import assert_same_generation, cache_of, generated, prompt_for
from tiny_models import DECODERS, ENCODERS, MIXTURES, SPECIAL, TEXT, build, inputs_for

import heedful
import heedful.hf
from heedful._models.linearizing import attending, fitted, fitting, transfer
from heedful._models.linearizing.near_and_far import Keys, Rule
from heedful._ops.transformer.cpu.plan import LINEARIZED
from heedful._ops.transformer.spec import FeatureMaps

MODELS = DECODERS | MIXTURES | {f"{name} encoder": make for name, make in ENCODERS.items()}
MODELS["cohere"] = lambda: hf.CohereForCausalLM(hf.CohereConfig(**TEXT, **SPECIAL))
MODELS["glm"] = lambda: hf.GlmForCausalLM(hf.GlmConfig(**TEXT, **SPECIAL, num_key_value_heads=1, head_dim=16))
WINDOW = 6


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(fitting, "_LEAST_STEPS", 3)
    monkeypatch.setattr(fitting, "_MOST_EPOCHS", 1)


def data_for(model, padding="right", batch=4, length=50):
    inputs = inputs_for(model, padding, batch, length)
    return [inputs | ({"labels": torch.randint(3, 98, (batch, length))} if model.config.is_encoder_decoder else {})]


def linearized(name, **options):
    model = build(MODELS[name])
    for module in model.modules():
        if hasattr(module, "relative_attention_max_distance"):
            module.relative_attention_max_distance = model.config.relative_attention_max_distance = 18
    options = {"num_features": 20, "window": 18 if "t5" in name else WINDOW} | options
    return heedful.linearize(model, data=data_for(model), **options)


def fits_in(model):
    return {name: fit for name, module in model.named_modules() if (fit := attending.fit_of(module))}


def formula(rule, maps, tokens, is_causal):
    """Dense, in float64, for one sample."""
    q, k, v, far_q, far_k = (x[0].transpose(0, 1).double() for x in (tokens.q, *tokens.keys[:2], *tokens[2:]))
    group, real, maps = len(q) // len(k), tokens.keys.real[0], FeatureMaps(*(x.double() for x in maps))
    back = torch.arange(len(real))[:, None] - torch.arange(len(real))
    is_seen = real & ((back >= 0) | (not is_causal))
    is_first = (real.cumsum(0) <= 4) & is_causal
    is_near = is_seen & ((back.abs() <= rule.window) | is_first)
    bias = rule.biases.double()[:, (-back).clamp(-rule.window - 1, rule.window + 1) + rule.window + 1]
    scores = (rule.scale * q @ k.repeat_interleave(group, 0).mT + bias).masked_fill(~is_near, -math.inf)
    lse = scores.masked_fill(~real[:, None], 0).logsumexp(-1, keepdim=True)
    queries = ((torch.cat([far_q, lse], -1) - maps.query_centre) @ maps.query_weight + maps.query_bias).exp()
    far_k = far_k - maps.key_centre
    keys = (far_k @ maps.key_weight + maps.key_bias).softmax(-1) * (far_k @ maps.key_gate).exp()
    earlier, later = (is_seen & ~is_near & side for side in (back > 0, back < 0))
    between = torch.where(earlier, earlier.flip(1).cumsum(1).flip(1), later.cumsum(1)) - 1
    decays = (-maps.log_rate.exp() * between.clamp(min=0)).exp().repeat_interleave(group, 0)
    far = queries @ keys.repeat_interleave(group, 0).mT * decays * bias.exp() * (earlier | later)
    weights = (scores - lse).exp() + far
    return (weights @ v.repeat_interleave(group, 0) / weights.sum(-1, keepdim=True).clamp(min=1)).transpose(0, 1)


@pytest.mark.parametrize("is_causal", [False, True])
def test_it_computes_the_formula(is_causal):
    q, far_q, k, far_k, v = (torch.randn(1, 70, heads, 8) for heads in (4, 4, 2, 2, 2))
    maps = FeatureMaps(*(0.3 * torch.randn(shape) for shape in FeatureMaps.shapes(4, 2, 8, 11)))
    maps, real = maps._replace(log_rate=maps.log_rate - 3), (torch.rand(1, 70) < 0.8) & (torch.arange(70) > 2)
    rule, tokens = Rule(5, 0.3, 0.0, torch.randn(4, 13)), fitted.Tokens(q, Keys(k, v, real), far_q, far_k)
    inputs = [x.requires_grad_() for x in (q, far_q, k, far_k, v, rule.biases, *maps)]
    found, expected = fitted.attend(rule, maps, tokens, is_causal, None)[0][0], formula(rule, maps, tokens, is_causal)
    outputs = [out[real[0]].float() for out in (found, expected)]
    results = [(out, *torch.autograd.grad(out.sin().sum(), inputs)) for out in outputs]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


KERNEL = [
    "llama",
    "llama-yarn",
    "llama-ragged",
    "mistral",
    "qwen3",
    "phi3-partial",
    "gpt2",
    "cohere",
    "glm",
    "qwen3-moe",
]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", [*KERNEL, "bart", "qwen3.5", "gemma2", "gpt-oss", "t5"])
def test_generation_is_the_same_with_a_cache_and_fused(name, launches, always_fused, poisoned_memory):
    model = linearized(name)
    inputs = prompt_for(model, length=45)
    expected = generated(model, inputs, use_cache=False)
    assert_same_generation(generated(model, inputs), expected)
    assert_same_generation(generated(heedful.accelerate(model), inputs), expected)
    assert heedful.acceleration_report(model).fused_share == 1
    assert (LINEARIZED.name in launches[-1]) == (name not in ("gemma2", "gpt-oss", "t5"))
    if name in KERNEL:
        assert len(launches) == len(expected.logits)
        assert torch.equal(generated(model, inputs, return_dict_in_generate=False), expected.sequences)
        assert_same_generation(generated(model, inputs, use_cache=False), expected)


@pytest.mark.parametrize(
    ("name", "layout"),
    {
        "llama-yarn": "halves",
        "phi3-partial": "halves",
        "gpt-oss": "halves, short table",
        "cohere": "neighbours",
    }.items(),
)
def test_rotary_positions_never_reach_the_maps(name, layout, without_gradients):
    model, ids = linearized(name), torch.randint(3, 98, (1, 40))
    assert {fit["rotary"] for fit in fits_in(model).values()} == {layout}
    found, expected = (model(ids, position_ids=torch.arange(40)[None] + shift).logits for shift in (1000, 0))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
def test_the_kernel_and_pytorch_continue_each_others_cache(padding, threads, without_gradients, always_fused, launches):
    plain = linearized("llama", exact_layers=[1])
    fast, inputs = heedful.accelerate(copy.deepcopy(plain)), inputs_for(plain, padding, 2, 700)
    expected, real, cache, found = plain(**inputs).logits, inputs["attention_mask"], hf.DynamicCache(), []
    heedful.set_num_threads(threads)
    for model, (start, end) in zip(
        (fast, plain, fast, fast, plain), itertools.pairwise((0, 3, 20, 620, 621, 700)), strict=True
    ):
        found.append(model(inputs["input_ids"][:, start:end], real[:, :end], past_key_values=cache).logits)
        cache = pickle.loads(pickle.dumps(cache))
    torch.testing.assert_close(torch.cat(found, 1)[real != 0], expected[real != 0], rtol=1e-4, atol=1e-4)
    assert launches[1].count(LINEARIZED.name) == (2 if threads == 1 else 4)


def test_beams_and_a_cache_of_fixed_size(always_fused):
    model = linearized("llama")
    inputs = prompt_for(model)
    expected = generated(model, inputs, num_beams=3, use_cache=False)
    assert torch.equal(generated(heedful.accelerate(model), inputs, num_beams=3).sequences, expected.sequences)
    caches = [cache_of(generated(model, prompt_for(model, length=length))) for length in (300, 600)]
    assert len(pickle.dumps(caches[0])) == pytest.approx(len(pickle.dumps(caches[1])), abs=200)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_every_precision_is_one_launch(precision, always_fused, launches, without_gradients, tmp_path):
    model, ids = linearized("llama"), torch.randint(3, 98, (2, 60))
    model.save_pretrained(tmp_path)
    how = (
        {"dtype": precision}
        if precision == "bfloat16"
        else {"quantization_config": heedful.hf.HeedfulConfig(precision)}
    )
    fast = heedful.accelerate(hf.AutoModelForCausalLM.from_pretrained(tmp_path, **how))
    found = fast(ids).logits
    assert [launch.count(LINEARIZED.name) for launch in launches] == [3]
    expected = (model if precision == "bfloat16" else fast.dequantize())(ids).logits
    assert (found - expected).norm() < 0.05 * expected.norm()
    refitted = heedful.linearize(heedful.restore(model).bfloat16(), data=data_for(model), window=WINDOW)
    assert refitted(ids).logits.isfinite().all()


@pytest.mark.parametrize("name", ["bert", "vit", "t5", "modernbert", "esm", "albert", "clip-text", "whisper"])
def test_encoders(name, without_gradients, always_fused):
    model = linearized(f"{name} encoder")
    assert fits_in(model)
    inputs = inputs_for(model, batch=2)
    real = inputs["attention_mask"] != 0 if "attention_mask" in inputs else ...
    expected = model(**inputs)[0][real]
    torch.testing.assert_close(heedful.accelerate(model)(**inputs)[0][real], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama-ragged", "bert encoder"])
def test_the_fit_beats_dropping_the_far_keys_and_the_report_says_by_how_much(name, monkeypatch, without_gradients):
    monkeypatch.setattr(fitting, "_LEAST_STEPS", 20)
    model, outputs = build(MODELS[name], 2.0), []
    attention = next(x for x in model.modules() if hasattr(x, "is_causal"))
    last = getattr(attention, "o_proj", None) or model.encoder.layer[0].attention.output.dense
    inputs, weights = inputs_for(model, "none"), copy.deepcopy(model.state_dict())

    def error():
        with last.register_forward_pre_hook(lambda _, given: outputs.append(given[0])):
            model(**inputs)
        return float((outputs[-1] - outputs[0]).norm() / outputs[0].norm())

    error()
    heedful.linearize(model, data=[inputs_for(model, "none") for _ in range(10)], window=WINDOW, num_features=64)
    layer, fit = next(iter(fits_in(model).items()))
    assert error() == pytest.approx(fit["error"], rel=0.2)
    note = heedful.acceleration_report(model).notes[layer]
    assert all(words in note for words in ("approximate", f"{fit['error']:.1%} on samples that were not fitted"))
    attention.far_query_bias.fill_(-100)
    assert error() > 1.1 * fit["error"]
    torch.testing.assert_close(heedful.restore(model).state_dict(), weights, rtol=0, atol=0)


def test_the_same_seed_and_data_give_the_same_maps_in_any_mode():
    model = build(MODELS["gpt2-ragged"]).train()
    rows = [{"input_ids": row} for row in torch.randint(3, 98, (6, 40))]

    def maps(model, seed=0):
        data = torch.utils.data.DataLoader(rows, 2, shuffle=True)
        return heedful.linearize(model, data=data, window=WINDOW, seed=seed).transformer.h[1].attn.far_key_weight

    state, expected = torch.get_rng_state(), maps(copy.deepcopy(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(maps(copy.deepcopy(model), seed=1), expected)
    torch.manual_seed(5)
    with torch.inference_mode():
        assert torch.equal(maps(model), expected)
    assert model.training
    assert all(weight.grad is None and not weight.is_inference() for weight in model.parameters())


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_fitted_nor_one_of_the_first_keys(side, without_gradients):
    model, found = build(MODELS["llama-ragged"]), []
    (inputs,) = data_for(model, side)
    for junk in 0, 77:
        data = inputs | {"input_ids": inputs["input_ids"].where(inputs["attention_mask"] != 0, junk)}
        found.append(heedful.linearize(copy.deepcopy(model), data=data, window=WINDOW))
    torch.testing.assert_close(found[0].state_dict(), found[1].state_dict(), rtol=0, atol=0)
    real = inputs["attention_mask"][0] != 0
    alone = found[0](inputs["input_ids"][:1, real]).logits[0]
    torch.testing.assert_close(found[0](**inputs).logits[0, real], alone, rtol=1e-4, atol=1e-4)


def test_exact_layers():
    torch.manual_seed(0)
    errors = {name: fit["error"] for name, fit in fits_in(linearized("llama")).items()}
    torch.manual_seed(0)
    model = linearized("llama", exact_layers=2)
    assert list(fits_in(model)) == [min(errors, key=errors.get)]
    assert "fitted worst" in heedful.acceleration_report(model).notes[max(errors, key=errors.get)]
    assert list(fits_in(linearized("llama", exact_layers=[0, 2]))) == ["model.layers.1.self_attn"]
    for bad, words in (4, "from 0 to 3"), ([3], r"numbers \[0, 1, 2\]"), (0.5, "a count"), (1, "pass data"):
        with pytest.raises((TypeError, ValueError), match=words):
            heedful.linearize(build(MODELS["llama"]), exact_layers=bad)


@pytest.mark.parametrize("exact", [0, 1])
def test_t5s_bias_passes_between_exact_and_linear_layers(exact, without_gradients, always_fused):
    stock = build(MODELS["t5-ragged"])
    (inputs,) = data_for(stock, length=130)
    model = heedful.linearize(copy.deepcopy(stock), window=130, exact_layers=[exact])
    inputs.pop("labels")
    for each in model, heedful.accelerate(copy.deepcopy(model)):
        assert_same_generation(generated(each, inputs), generated(stock, inputs))


def test_a_decoder_with_short_targets_stays_exact():
    model = build(MODELS["t5-ragged"])
    heedful.linearize(model, data=[inputs_for(model, batch=2, length=300) | {"labels": torch.ones(2, 9).long()}])
    assert [name.partition(".")[0] for name in fits_in(model)] == ["encoder"] * 2
    assert "no key beyond" in heedful.acceleration_report(model).notes["decoder.block.0.layer.0.SelfAttention"]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_saving_and_loading(name, tmp_path, without_gradients):
    model = linearized(name, exact_layers=1)
    (inputs,) = data_for(model)
    model.save_pretrained(tmp_path)
    loaded, news = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(news.values())
    assert fits_in(loaded) == fits_in(model)
    for twin in heedful.linearize(loaded), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(**inputs).logits, model(**inputs).logits)
    with pytest.raises(RuntimeError, match="linearized model"):
        build(MODELS[name]).load_state_dict(model.state_dict(), strict=False)


@pytest.mark.parametrize("with_lora", [False, True])
def test_fine_tuning(with_lora):
    model = heedful.accelerate(linearized("llama"))
    (inputs,), weight = data_for(model, "left"), model.model.layers[0].self_attn.far_key_weight
    model.activation_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if with_lora else model
    optimizer, before, losses = torch.optim.Adam(model.train().parameters(), 3e-3), weight.clone(), []
    for _ in range(6):
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]
    assert torch.equal(weight, before) == with_lora


def test_bad_data_and_interruptions_leave_the_model_as_it_was(monkeypatch, without_gradients, always_fused):
    model, ids = heedful.accelerate(build(MODELS["llama"])), torch.randint(3, 98, (2, 80))
    before, expected = pickle.dumps(model.config), model(ids).logits
    padded = {"input_ids": ids, "attention_mask": torch.arange(80).expand(2, -1) < 69}
    for data, words in (
        ([], "at least 70 real tokens.* empty"),
        ([padded], "at least 70 real tokens.* longest has 69"),
        (["some text"], "dicts"),
        (ids, "dicts"),
        ([{"input_ids": [[1, 2], [3]]}], "padding=True"),
        ([{"input_ids": ids + 100}], "out of range"),
    ):
        with pytest.raises((TypeError, ValueError, IndexError), match=words):
            heedful.linearize(model, data=data)
    monkeypatch.setattr(transfer.Transfer, "step", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        heedful.linearize(model, data=[{"input_ids": ids}])
    assert pickle.dumps(model.config) == before
    assert torch.equal(model(ids).logits, expected)
    assert heedful.acceleration_report(model).fused_share == 1


def test_one_sample_as_a_tokenizer_gives_it_is_fitted_and_said_to_be_unchecked():
    model = heedful.linearize(build(MODELS["llama-ragged"]), data=[{"input_ids": list(range(3, 90))}])
    assert "on its fitted data" in str(heedful.acceleration_report(model))


@pytest.mark.parametrize(("name", "words"), [("gpt2-ragged", "loss goes from"), ("bert encoder", "mean cosine")])
def test_the_profiler_fits_a_copy_and_gives_its_cost(name, words):
    model = build(MODELS[name])
    report = heedful.profile(model, inputs_for(model, batch=1), data=iter(data_for(model, length=160)))
    found = report.to_dict()["linearization"]
    assert 0.9 < found["cosine"] < 1 - 1e-7
    assert found["longest"] >= 256
    assert all(each in report.findings[0].message for each in (words, "accelerate alone"))
    assert not fits_in(model)
