"""Transformers' `generate_batch` on heedful gives the stock model's tokens."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers as hf
from generating import pair
from tiny_models import GENERATORS, SPECIAL, TEXT, build
from transformers.models.llama import modeling_llama

import heedful
import heedful.hf
from heedful._models.recording import guard
from heedful._ops.attention.cpu.int8 import plan as int8
from heedful.hf import _batching as batching

pytestmark = pytest.mark.filterwarnings("ignore")
HYBRID = TEXT | SPECIAL | {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 7}
HYBRID |= {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": GENERATORS["llama"],
    "mistral": GENERATORS["mistral"],
    "gemma3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**HYBRID, tie_word_embeddings=False)),
}
# A shared prefix, and more than one batch holds, so that prompts are cut and meet requests that are decoding.
PROMPTS = [list(range(3, 44)), [9], [*range(3, 20), 70, 71], list(range(90, 60, -1))]
EACH_WAY = pytest.mark.parametrize("way", ["accelerate", "by name"])


def tokens(model, prompts=PROMPTS, new_tokens=8, **paging):
    options = hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    paging = hf.ContinuousBatchingConfig(**{"page_size": 4, "num_blocks": 64, "max_batch_tokens": 24} | paging)
    found = model.generate_batch(prompts, options, continuous_batching_config=paging, progress_bar=False)
    rows = [result.generated_tokens for result in found.values()]
    assert [len(row) for row in rows] == [new_tokens] * len(prompts)
    return rows


def on_heedful(model, way):
    model = copy.deepcopy(model)
    if way == "accelerate":
        return heedful.accelerate(model)
    model.set_attn_implementation("heedful")
    return model


@pytest.fixture
def gathers(monkeypatch):
    """An entry for each copy of a layer's keys or values."""
    made, index_select = [], torch.index_select
    for owner in torch, torch.Tensor:
        monkeypatch.setattr(
            owner, "index_select", lambda x, *rest: made.extend([x] * (x.ndim == 3)) or index_select(x, *rest)
        )
    return made


@pytest.mark.one_in(3)
@EACH_WAY
@pytest.mark.parametrize("family", MODELS)
def test_the_tokens_are_the_stock_models(family, way, kernels, gathers):
    original = build(MODELS[family], spread=2.0)
    fast = on_heedful(original, way)
    found = tokens(fast)
    assert "attention_decode" in kernels
    assert bool(gathers) == (family != "llama")  # a prompt that wraps round a sliding window's ring
    assert any(name.startswith("attention_forward") for name in kernels)
    assert "its last call ran its own code" not in str(heedful.acceleration_report(fast))
    assert str(fast.config._attn_implementation) == "heedful"
    kernels.clear()
    assert found == tokens(original)
    assert not kernels


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2-ragged", "qwen3-moe"])
def test_each_step_is_one_launch(name, launches, recordings, monkeypatch):
    (stock, fast), steps, walks = pair(name), [], mock.Mock(wraps=guard.Walk)
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": -1}
    expected = [stock.generate(torch.tensor([row]), **options)[0, -8:].tolist() for row in PROMPTS]
    fast.register_forward_hook(lambda *_: steps.append((len(launches), len(recordings), walks.call_count)))
    monkeypatch.setattr(guard, "Walk", walks)
    assert tokens(fast) == expected
    assert torch.tensor(steps[-4:]).diff(dim=0).tolist() == [[1, 0, 0]] * 3
    assert "on the pages of continuous batching" in str(heedful.acceleration_report(fast))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4"}, {"attention": "int8"}], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3-moe"])
def test_packed_weights_and_pages_in_int8_give_the_logprobs_of_a_plain_forward(name, options, kernels):
    fast, prompts = pair(name, **options)[1], [[*range(3, 90), *range(3, 70), last] for last in (5, 6)] + [[9]]
    config = hf.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1)
    paging = hf.ContinuousBatchingConfig(page_size=32, num_blocks=32, max_batch_tokens=100, return_logprobs=True)
    results = fast.generate_batch(prompts, config, paging).values()
    assert (int8.DECODE.name in kernels) == ("attention" in options)
    for prompt, result in zip(prompts, results, strict=True):
        with torch.no_grad():
            logprobs = fast(torch.tensor([prompt + result.generated_tokens])).logits[0, -13:-1].log_softmax(-1)
        assert (logprobs[range(12), result.generated_tokens] - torch.tensor(result.logprobs)).abs().median() < 0.03


def test_it_frees_its_cache_and_leaves_the_collector_as_it_was():
    fast, caches = pair("llama")[1], []
    fast.register_forward_pre_hook(
        lambda _, args, kwargs: caches.append(weakref.ref(kwargs["cache"])), with_kwargs=True
    )
    tokens(fast)
    assert gc.get_freeze_count() > 10_000  # by the fixture
    gc.unfreeze()
    tokens(fast)
    assert gc.get_freeze_count() < 10_000
    gc.freeze()
    assert not any(cache() for cache in caches)


def test_by_name_it_has_softcaps_and_sinks(kernels):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    capped = {"attn_logit_softcapping": 0.5, "tie_word_embeddings": False}
    for make in (
        lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**HYBRID, **capped)),
        lambda: hf.GptOssForCausalLM(
            hf.GptOssConfig(**HYBRID | {"hidden_size": 32, "intermediate_size": 32}, **experts)
        ),
    ):
        original, options = build(make, spread=2.0), {"max_new_tokens": 8, "do_sample": False, "eos_token_id": -1}
        original.set_attn_implementation("eager")
        expected = [original.generate(torch.tensor([row]), **options)[0, -8:].tolist() for row in PROMPTS]
        kernels.clear()
        assert tokens(on_heedful(original, "by name")) == expected
        assert "attention_decode" in kernels


@pytest.mark.one_in(3)
@EACH_WAY
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_unknown_keyword_takes_the_models_own_code_if_that_reads_it(family, way, kernels, monkeypatch):
    original = build(MODELS[family], spread=2.0)
    expected = tokens(original)
    for layer in original.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"new": 1}), with_kwargs=True)
    assert tokens(on_heedful(original, way)) == expected
    assert "attention_decode" in kernels
    kernels.clear()
    monkeypatch.setattr("heedful.hf._takes.keywords_read_by", lambda function: {"new"})
    assert tokens(fast := on_heedful(original, way)) == expected
    assert not [name for name in kernels if name.startswith(("paged", "attention"))]
    assert "continuous batching" in str(heedful.acceleration_report(fast))


def test_a_mask_that_the_model_has_changed_is_obeyed():
    def tilt(module, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": mask if mask is None else mask + torch.arange(mask.shape[-1]) % 3}

    original = build(MODELS["llama"], spread=2.0)
    plain = tokens(original)
    original.model.layers[1].self_attn.register_forward_pre_hook(tilt, with_kwargs=True)
    assert tokens(on_heedful(original, "accelerate")) == tokens(original) != plain


@EACH_WAY
def test_a_model_that_works_on_the_cached_values_gets_them(way, monkeypatch):
    class Doubling:
        def get_interface(self, *names):
            attend = interface.get_interface(*names)
            return lambda module, q, k, v, *rest, **keywords: attend(module, q, k, 2 * v.flip(-1), *rest, **keywords)

        def __getitem__(self, name):
            return interface[name]

    interface, original = modeling_llama.ALL_ATTENTION_FUNCTIONS, build(MODELS["llama"], spread=2.0)
    plain = tokens(original)
    monkeypatch.setattr(modeling_llama, "ALL_ATTENTION_FUNCTIONS", Doubling())
    assert tokens(on_heedful(original, way)) == tokens(original) != plain


def test_by_name_a_layer_without_a_cache_of_its_own_is_refused():
    rows = [torch.ones(1, 1, 2, 4)] * 3
    with pytest.raises(ValueError, match="continuous batching"):
        batching.attend(None, torch.nn.Identity(), rows, None, {"read_index": []}, None)


def test_by_name_a_paged_cache_that_heedful_does_not_know_is_refused():
    cache = type("NewCache", (), {"__module__": "transformers.generation.continuous_batching.cache"})()
    with pytest.raises(ValueError, match="continuous batching"):
        hf.AttentionInterface()["heedful"](torch.nn.Identity(), *[torch.ones(1, 1, 2, 4)] * 3, None, cache=cache)


@pytest.mark.pretrained
@pytest.mark.exhaustive
@EACH_WAY
def test_smollm2(way, kernels):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = "The capital of France is", "def fibonacci(n):", "Once upon a time, in a village by the sea, there lived"
    prompts = hf.AutoTokenizer.from_pretrained(name)(list(texts)).input_ids
    found = tokens(on_heedful(original, way), prompts, 20, page_size=16)
    assert "attention_decode" in kernels
    assert found == tokens(original, prompts, 20, page_size=16)
