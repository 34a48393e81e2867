"""Under any release of Transformers, each part of heedful works, or refuses and leaves the model as it was.

`make test-versions` runs this file under several releases.
"""

import copy
import importlib
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from generating import prompt_for
from tiny_models import DECODERS, ENCODERS, GENERATORS, MIXTURES, build, inputs_for

import heedful
from heedful._cpu.runtime import launch

pytestmark = pytest.mark.filterwarnings("ignore")
RELEASE = tuple(map(int, re.findall(r"\d+", hf.__version__)[:2]))
IS_SERVED = RELEASE >= (5, 17)
TOO_OLD = "needs Transformers 5.17 or later"
NEW_TOKENS = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """The names of the kernels that have run. No test here needs gradients unless it says so."""
    ran, run = [], launch.run
    monkeypatch.setattr(
        launch, "run", lambda image, *rest: (ran.extend(each.name for each in image.stage_kernels), run(image, *rest))
    )
    torch.manual_seed(0)
    with torch.no_grad():
        yield ran


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_is_plain(model):
    assert b"heedful" not in pickle.dumps(copy.deepcopy(model).state_dict()) + model.config.to_json_string().encode()
    assert not heedful.acceleration_report(model).changed
    assert model.config._attn_implementation in ("sdpa", "eager")


def assert_report_fits_the_release(model):
    report = heedful.acceleration_report(model)
    if IS_SERVED:
        assert any("runs fused" in text for text in report.changed.values()), report
    else:
        assert TOO_OLD in str(report)


def generated(model, inputs, **options):
    found = model.generate(**inputs, **NEW_TOKENS, **options, return_dict_in_generate=True, output_logits=True)
    return found.sequences, found.logits


def test_this_is_the_release_that_was_asked_for():
    assert hf.__version__.startswith(os.environ.get("EXPECTED_TRANSFORMERS", ""))


@pytest.mark.parametrize("family", ["bert", "mpnet", "vit", "t5", "modernbert"])
def test_an_encoder_is_accelerated_and_restored(family):
    stock = build(ENCODERS[family])
    inputs, fast = inputs_for(stock), heedful.accelerate(copy.deepcopy(stock), padding="keep")
    expected = stock(**inputs, output_hidden_states=True)
    assert_close(fast(**inputs)[0], expected[0])
    assert_close(fast(**inputs, output_hidden_states=True).hidden_states, expected.hidden_states)
    assert_report_fits_the_release(fast)
    assert torch.equal(heedful.restore(fast)(**inputs)[0], expected[0])
    assert_is_plain(fast)


def test_an_accelerated_model_trains():
    stock, gradients = build(ENCODERS["bert"]), []
    inputs = inputs_for(stock)
    for model in stock, heedful.accelerate(copy.deepcopy(stock), padding="keep"):
        with torch.enable_grad():
            gradients.append(torch.autograd.grad(model(**inputs)[1].sin().sum(), list(model.parameters())))
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"num_beams": 2}),
        ("llama", {"cache_implementation": "static"}),
        ("mistral", {}),
        ("gpt2", {}),
        ("t5", {}),
        ("bart", {}),
        ("qwen3.5", {}),
    ],
    ids=str,
)
def test_generation(family, options):
    if family == "qwen3.5" and not hasattr(hf, "Qwen3_5ForCausalLM"):
        pytest.skip("this release has no such model")
    stock = build(DECODERS[family])
    inputs, fast = prompt_for(stock), heedful.accelerate(copy.deepcopy(stock))
    assert_close(generated(fast, inputs, **options), generated(stock, inputs, **options))
    assert_report_fits_the_release(fast)


def test_int8(kernels):
    stock = build(DECODERS["llama"])
    inputs = prompt_for(stock, padded=False)
    found = heedful.accelerate(copy.deepcopy(stock), quantize="int8")(**inputs).logits
    expected = stock(**inputs).logits
    assert kernels
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_packed_model_saves_and_loads(family, tmp_path):
    if not IS_SERVED:
        pytest.skip("heedful does not serve this release")
    from heedful.hf import HeedfulConfig

    stock = build((DECODERS | MIXTURES)[family])
    stock.save_pretrained(tmp_path / "floats")
    packed = type(stock).from_pretrained(tmp_path / "floats", quantization_config=HeedfulConfig("int4"))
    packed.save_pretrained(tmp_path / "packed")
    inputs, again = prompt_for(stock, padded=False), type(stock).from_pretrained(tmp_path / "packed")
    expected = heedful.accelerate(stock, quantize="int4")(**inputs).logits
    assert all(torch.equal(model(**inputs).logits, expected) for model in (packed, again))


def test_pytorchs_own_layers_are_accelerated(kernels):
    stock, x = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 40, 32)
    fast = heedful.accelerate(copy.deepcopy(stock))
    assert_close(fast(x), stock(x))
    assert kernels
    assert "runs fused" in str(heedful.acceleration_report(fast))


@pytest.mark.parametrize("family", ["mistral", "t5"])
def test_selecting_it_by_name(family, kernels):
    importlib.import_module("heedful.hf")
    stock = build(GENERATORS[family])
    auto = hf.AutoModelForSeq2SeqLM if family == "t5" else hf.AutoModelForCausalLM
    if not IS_SERVED:
        with pytest.raises(ValueError, match="heedful"):
            auto.from_config(copy.deepcopy(stock.config), attn_implementation="heedful")
        return
    model, inputs = auto.from_config(copy.deepcopy(stock.config), attn_implementation="heedful"), prompt_for(stock)
    model.eval().load_state_dict(stock.state_dict())
    assert_close(generated(model, inputs), generated(stock, inputs))
    assert any(name.startswith("attention") for name in kernels)


def batch_tokens(model, prompts):
    options = hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    paging = hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=24)
    found = model.generate_batch(prompts, options, continuous_batching_config=paging, progress_bar=False)
    return [result.generated_tokens for result in found.values()]


@pytest.mark.skipif(not hasattr(hf, "ContinuousBatchingConfig"), reason="this release has no such batches")
@pytest.mark.parametrize("way", ["accelerate", "accelerate eager", "by name"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generate_batch(family, way, kernels):
    importlib.import_module("heedful.hf")
    stock, prompts = build(GENERATORS[family], spread=2.0), [list(range(3, 44)), [9], list(range(90, 60, -1))]
    stock.set_attn_implementation("eager" if way == "accelerate eager" else "sdpa")
    model, expected = copy.deepcopy(stock), batch_tokens(stock, prompts)
    assert [len(row) for row in expected] == [6] * 3
    if way != "by name":
        heedful.accelerate(model)
    elif IS_SERVED:
        model.set_attn_implementation("heedful")
    name = model.config._attn_implementation
    if way == "by name" and IS_SERVED and RELEASE < (5, 19):
        with pytest.raises(ValueError, match="heedful"):
            batch_tokens(model, prompts)
    else:
        assert batch_tokens(model, prompts) == expected
        assert ("attention_decode" in kernels) == (RELEASE >= (5, 19) and "eager" not in way)
    assert model.config._attn_implementation is name
    inputs = prompt_for(stock)
    assert_close(generated(model, inputs), generated(stock, inputs))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_linearize(family, tmp_path):
    model = build(GENERATORS[family], 0.5)
    inputs = prompt_for(model)
    expected = generated(model, inputs)
    if IS_SERVED:
        assert_close(generated(heedful.linearize(model, num_features=16, window=120), inputs), expected)
        model = heedful.linearize(heedful.restore(model), num_features=16)
        model.save_pretrained(tmp_path)
        loaded = heedful.linearize(type(model).from_pretrained(tmp_path))
        assert_close(generated(loaded, inputs), generated(model, inputs, use_cache=False))
        heedful.restore(model)
    else:
        with pytest.raises(RuntimeError, match=TOO_OLD):
            heedful.linearize(model)
        with pytest.raises(RuntimeError, match=TOO_OLD):
            hf.AutoModel.from_pretrained(Path(__file__).parents[1] / "stored/v1/linearized" / family)
    assert_is_plain(model)
    assert_close(generated(model, inputs), expected)


def test_profile():
    model = build(ENCODERS["bert"])
    if RELEASE < (5, 0):
        with pytest.raises(ValueError, match="rejects its inputs"):
            heedful.profile(model, inputs_for(model, "none"))
    else:
        assert "same outputs" in heedful.profile(model, inputs_for(model, "none")).to_html()
    assert_is_plain(model)
