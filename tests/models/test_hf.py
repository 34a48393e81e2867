"""attn_implementation="heedful" against "eager"."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import heedful.hf

SENTENCES = ["Attention is all you need.", "A much longer sentence, so that the others in its batch are padded.", "Hi"]


@pytest.fixture
def calls(monkeypatch):
    """The options of every call that reaches heedful."""
    seen = []

    def spy(*arguments, **options):
        seen.append(options)
        return heedful.attention(*arguments, **options)

    monkeypatch.setattr(heedful.hf._attend, "attention", spy)
    return seen


def assert_structured(calls, padded=True):
    assert calls
    assert not any("mask" in options for options in calls)
    assert any(options.get("key_mask") is not None for options in calls) == padded


def assert_near(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def both(auto_class, name):
    return [auto_class.from_pretrained(name, attn_implementation=kind).eval() for kind in ("heedful", "eager")]


@pytest.mark.pretrained
class TestPretrained:
    @pytest.fixture(autouse=True)
    def inference(self):
        with torch.no_grad():
            yield

    def test_minilm_on_a_padded_batch(self, calls):
        name = "sentence-transformers/all-MiniLM-L6-v2"
        batch = hf.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
        assert_near(*(model(**batch).last_hidden_state for model in both(hf.AutoModel, name)))
        assert_structured(calls)
        assert not any("bias" in options for options in calls)

    def test_vit(self, calls):
        pixels = torch.randn(1, 3, 224, 224)
        models = both(hf.AutoModelForImageClassification, "google/vit-base-patch16-224")
        assert_near(*(model(pixels).logits for model in models))
        assert_structured(calls, padded=False)

    def test_t5(self, calls):
        name, prompts = "google-t5/t5-small", [f"translate English to German: {text}" for text in SENTENCES]
        batch = hf.AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
        models = both(hf.AutoModelForSeq2SeqLM, name)
        found, expected = (model.generate(**batch, max_new_tokens=16) for model in models)
        assert torch.equal(found, expected)
        assert_near(*(model(**batch, decoder_input_ids=expected).logits for model in models))
        assert_structured(calls)
        assert all(options["bias"].shape[0] == 1 for options in calls)

    @pytest.mark.one_in(3)
    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_left_padded_generation_with_distilgpt2(self, cache, calls):
        name = "distilbert/distilgpt2"
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
        batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
        settings = {"max_new_tokens": 20, "do_sample": False, "cache_implementation": cache, "pad_token_id": 50256}
        assert torch.equal(*(model.generate(**batch, **settings) for model in both(hf.AutoModelForCausalLM, name)))
        assert_structured(calls)
        assert all(options["window"] == (None, 0) and "bias" not in options for options in calls)


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0,
         "intermediate_size": 32, "initializer_range": 0.3, "eos_token_id": None, "bos_token_id": 1}  # fmt: skip
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bloom": {"vocab_size": 50, "hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
}


def tiny(auto_class, kind, settings):
    models = [
        auto_class.from_config(hf.AutoConfig.for_model(kind, **settings), attn_implementation=name).eval()
        for name in ("heedful", "eager")
    ]
    models[0].load_state_dict(copy.deepcopy(models[1].state_dict()))
    return models


def left_padded():
    return {
        "input_ids": torch.randint(3, 50, (2, 12)),
        "attention_mask": (torch.arange(12) >= torch.tensor([[0], [4]])).long(),
    }


@pytest.mark.parametrize("kind", DECODERS)
def test_decoders_give_the_same_logits_and_gradients(kind, calls):
    batch, found = left_padded(), []
    for model in tiny(hf.AutoModelForCausalLM, kind, DECODERS[kind]):
        logits = model(**batch).logits[batch["attention_mask"].bool()]
        logits.sin().sum().backward()
        found.append((logits, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])))
    for ours, eager in zip(*found, strict=True):
        assert_near(ours, eager)
    if kind != "bloom":  # it does its own attention, on the dense form of our mask
        assert_structured(calls)


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_decoders_generate_the_same_tokens(kind, settings):
    batch, models = left_padded(), tiny(hf.AutoModelForCausalLM, kind, DECODERS[kind])
    assert torch.equal(*(model.generate(**batch, max_new_tokens=10, **settings) for model in models))


def test_a_two_sided_window(calls):
    models, batch = tiny(hf.AutoModel, "modernbert", SIZES | {"local_attention": 4}), left_padded()
    assert_near(*(model(**batch).last_hidden_state[batch["attention_mask"].bool()] for model in models))
    assert (2, 2) in [options["window"] for options in calls]


@pytest.mark.parametrize(
    "extras",
    [
        {"attention_mask": torch.randn(2, 1, 12, 12)},
        {"position_ids": torch.arange(12)[None] % 5, "use_cache": False},
        {"output_attentions": True},
    ],
    ids=["own-mask", "packed", "weights"],
)
def test_other_kinds_of_call(extras):
    tokens = torch.randint(3, 50, (2, 12))
    found, expected = (model(tokens, **extras) for model in tiny(hf.AutoModel, "llama", GROUPED))
    assert_near(found.last_hidden_state, expected.last_hidden_state)
    assert_close(found.attentions, expected.attentions, rtol=1e-4, atol=1e-4)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_model_compiles_whole(kind):
    model, batch = tiny(hf.AutoModel, kind, DECODERS[kind])[0], left_padded()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(compiled(**batch, use_cache=False).last_hidden_state, model(**batch).last_hidden_state)
