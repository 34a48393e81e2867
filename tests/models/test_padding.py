"""Which positions whose mask is 0 an accelerated model computes."""

import copy

import any_model
import pytest
import torch
import transformers as hf
from generating import generated, prompt_for
from tiny_models import DECODERS, ENCODERS, GENERATORS, TEXT, build, inputs_for
from torch import nn
from torch.testing import assert_close
from transformers.models.auto import modeling_auto

import heedful
from heedful._models.running import stack
from heedful._models.running.packing import Packing
from heedful._models.transformers import readers
from heedful.compat.bettertransformer import BetterTransformer

TEXT_ENCODERS = "bert", "roberta", "distilbert", "mpnet", "clip-text", "t5", "bart"
pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference(monkeypatch):
    monkeypatch.setattr(stack, "kernels_are_faster", lambda *sizes: True)
    with torch.no_grad():
        yield


@pytest.fixture
def skipped(monkeypatch):
    """For each padded call, how many positions were left out. A hook to see that would itself keep them."""
    counts, make = [], Packing.__init__

    def counting(packing, *arguments):
        make(packing, *arguments)
        counts.extend([packing.batch * packing.length - packing.tokens] * (packing.key_mask is not None))

    monkeypatch.setattr(Packing, "__init__", counting)
    return counts


def classifier():
    return hf.BertForSequenceClassification(hf.BertConfig(**TEXT))


def pair(make, **options):
    model = build(make)
    return model, heedful.accelerate(copy.deepcopy(model), **options)


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.one_in(2)
@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("family", TEXT_ENCODERS)
def test_a_bare_encoder_gives_the_same_state_at_every_position(family, side, implementation):
    original = build(ENCODERS[family])
    original.config._attn_implementation = implementation or original.config._attn_implementation
    inputs = inputs_for(original, side)
    inputs["attention_mask"][0] *= side != "holes"  # a sample that is all padding
    assert_same(heedful.accelerate(copy.deepcopy(original))(**inputs)[0], original(**inputs)[0])


def test_kept_padding_runs_fused_and_the_report_says_what_skipping_would_gain(kernels):
    model, ids = heedful.accelerate(build(ENCODERS["bert"])), torch.randint(3, 98, (2, 40))
    mask = (torch.arange(40) < torch.tensor([[40], [10]])).long()
    model(ids, mask)
    report = heedful.acceleration_report(model)
    assert not report.left
    assert kernels.count("attention_forward") == 2 < len(kernels)
    assert 'padding="skip") would leave out 38% of the positions, and make the layers up to 1.60x' in str(report)
    heedful.accelerate(model, padding="skip")(ids, mask)
    assert not heedful.acceleration_report(model).notes


@pytest.mark.parametrize("make", [ENCODERS["bert"], classifier], ids=["kept", "skipped"])
def test_gradients_are_the_same(make):
    models = pair(make)
    inputs = inputs_for(models[0])
    with torch.enable_grad():
        losses = [model(**inputs)[0].sin().sum() for model in models]
    weights = [model.get_input_embeddings().weight for model in models]
    assert_same(*reversed(torch.autograd.grad(losses, weights)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_repeat_skips_as_its_first_run_did(reentrant, skipped):
    config = hf.BertConfig(**TEXT, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    gradients, models = [], pair(lambda: hf.BertForSequenceClassification(config))
    inputs = inputs_for(models[0])
    for model in models:
        model.train().activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
        with torch.enable_grad():
            model(**inputs).logits.sin().sum().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_same(*reversed(gradients))
    assert skipped == [(inputs["attention_mask"] == 0).sum()]


def any_classifier(kind):
    head = getattr(hf, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[kind])
    sizes = {"classifier_pooling": "mean"} if kind == "modernbert" else {}
    return head(head.config_class(**any_model.shrunk(head.config_class().to_dict()) | sizes))


@pytest.mark.parametrize("kind", readers._CLASSIFIERS)
def test_each_listed_classifier_skips_and_gives_the_same_logits(kind, skipped):
    original, fast = pair(lambda: any_classifier(kind))
    for side in "right", "left", "holes":
        inputs = inputs_for(original, side, batch=3, length=20)
        assert_same(fast(**inputs).logits, original(**inputs).logits)
    assert skipped[0]


class MeanPooler(nn.Module):
    def forward(self, states):
        return states.mean(1)


class OwnForward(hf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask):
        return (self.classifier(self.bert(input_ids, attention_mask)[0].mean(1)),)


def _returned(outputs):
    return torch.utils._pytree.tree_leaves(outputs.to_tuple() if hasattr(outputs, "to_tuple") else outputs)


@pytest.mark.parametrize(
    "head",
    [hf.BertForQuestionAnswering, hf.BertForTokenClassification, hf.BertForMaskedLM, hf.BertForPreTraining, OwnForward],
)
def test_other_heads_keep(head):
    original, fast = pair(lambda: head(hf.BertConfig(**TEXT)))
    inputs = inputs_for(original)
    assert_same(fast(**inputs)[0], original(**inputs)[0])


EDITS = {
    "another pooler": lambda model, patch: patch.setattr(model.bert, "pooler", MeanPooler()),
    "no pooler": lambda model, patch: patch.setattr(model.bert, "pooler", nn.Identity()),
    "a pooler's forward": lambda model, patch: patch.setattr(model.bert.pooler, "forward", lambda x: x.mean(1)),
    "its class's forward": lambda model, patch: patch.setattr(type(model.bert.pooler), "forward", MeanPooler.forward),
    "a hook on the pooler": lambda model, _: model.bert.pooler.register_forward_hook(lambda m, x, y: x[0].mean(1)),
    "a hook inside a layer": lambda model, _: model.bert.encoder.layer[1].output.register_forward_hook(
        lambda m, x, y: y + y.mean(1, keepdim=True)
    ),
    "a config that collects": lambda model, patch: patch.setattr(model.config, "output_hidden_states", True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_classifier_keeps_from_the_call_after_an_edit_that_lets_it_read_padding(edit, skipped, monkeypatch):
    models = pair(classifier)
    inputs = inputs_for(models[0])
    models[1](**inputs)
    for model in models:
        EDITS[edit](model, monkeypatch)
    for found, expected in zip(*(_returned(model(**inputs)) for model in reversed(models)), strict=True):
        assert_same(found, expected)
    assert skipped[0]
    assert not any(skipped[1:])


@pytest.mark.parametrize("kind", ["bert", "mpnet"])  # the second gathers its states without Transformers' collector
def test_a_classifier_keeps_for_the_calls_that_return_states(kind, skipped):
    original, fast = pair(lambda: any_classifier(kind))
    inputs = inputs_for(original)
    found, expected = (model(**inputs, output_hidden_states=True).hidden_states[-1] for model in (fast, original))
    assert_same(found, expected)
    assert_same(fast.base_model(**inputs)[0], expected)
    fast(**inputs)
    assert [bool(count) for count in skipped] == [False, False, True]


def test_a_hook_on_every_module_sees_the_padding():
    models, seen = pair(classifier), []
    inputs = inputs_for(models[0])
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.extend([y] * isinstance(m, nn.LayerNorm))):
        for model in models:
            model(**inputs)
    assert_same(seen[-1], seen[len(seen) // 2 - 1])


def test_a_classifier_with_adapters_skips(skipped):
    import peft

    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    original, fast = pair(lambda: peft.get_peft_model(classifier(), config))
    inputs = inputs_for(original)
    assert_same(fast(**inputs).logits, original(**inputs).logits)
    assert skipped[0]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_translators_forward_returns_its_encoders_padding(family):
    original, fast = pair(GENERATORS[family])
    inputs = inputs_for(original) | {"decoder_input_ids": torch.randint(3, 98, (8, 4))}
    assert_same(*(model(**inputs).encoder_last_hidden_state for model in (fast, original)))


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart", "marian"])
def test_generate_skips_only_if_it_returns_tokens(family, skipped):
    original, fast = pair(DECODERS[family])
    inputs, tokens = prompt_for(original), {"return_dict_in_generate": False, "output_logits": False}
    assert torch.equal(generated(fast, inputs, **tokens), generated(original, inputs, **tokens))
    assert skipped[0] == (inputs["attention_mask"][:, 1:] == 0).sum()  # position 0 is always computed
    skipped.clear()
    caches = [generated(model, inputs).past_key_values for model in (fast, original)]
    layers = [getattr(cache, "cross_attention_cache", cache).layers[1] for cache in caches]
    assert_same(*(layer.values for layer in layers))
    assert not any(skipped)


def test_generate_fills_a_cache_of_the_callers_at_every_position():
    models, caches = pair(DECODERS["llama"]), [hf.DynamicCache(), hf.DynamicCache()]
    inputs = prompt_for(models[0])
    for model, cache in zip(models, caches, strict=True):
        model.generate(**inputs, past_key_values=cache, max_new_tokens=2)
    assert_same(caches[1].layers[2].keys, caches[0].layers[2].keys)


def test_a_call_that_a_logits_processor_makes_is_no_part_of_generate():
    models, seen = pair(DECODERS["llama"]), []
    inputs = prompt_for(models[0])
    for model in models:
        processors = [lambda _, scores, model=model: seen.append(model(**inputs).logits) or scores]
        model.generate(**inputs, max_new_tokens=1, logits_processor=processors)
    assert_same(*reversed(seen))


def test_kept_padding_stays_kept_until_it_is_skipped(skipped):
    model = build(classifier)
    inputs = inputs_for(model)
    for padding, skips in (None, True), ("keep", False), (None, False), ("skip", True), (None, True):
        skipped.clear()
        heedful.accelerate(model, padding=padding)(**inputs)
        assert any(skipped) == skips


@pytest.mark.parametrize("change", [lambda x: heedful.accelerate(x, padding="skip"), BetterTransformer.transform])
def test_a_bare_encoder_skips_when_it_is_told_to(change):
    original = build(ENCODERS["bert"])
    inputs = inputs_for(original)
    real, states = inputs["attention_mask"].bool(), change(copy.deepcopy(original))(**inputs)[0]
    assert_same(states[real], original(**inputs)[0][real])
    assert not states[~real].any()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_pytorchs_encoder_which_zeroes_its_padding_only_in_some_calls(gradients, side, skipped):
    original, fast = pair(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 50, batch_first=True), 2))
    x, padding = torch.randn(3, 22, 32), torch.arange(22) >= torch.tensor([[20], [9], [4]])
    padding = padding if side == "right" else padding.flip(1)
    with torch.set_grad_enabled(gradients):
        assert_same(*(model(x, src_key_padding_mask=padding) for model in (fast, original)))
    assert heedful.acceleration_report(fast).fused_share == (not gradients)
    assert any(skipped) == (side == "right" and not gradients)


@pytest.mark.parametrize("padding", ["all", True, 0, ["keep"]], ids=str)
def test_a_bad_choice_is_refused_before_the_model_is_touched(padding):
    model = build(ENCODERS["bert"])
    with pytest.raises(ValueError, match="padding must be 'keep', 'skip' or None"):
        heedful.accelerate(model, padding=padding)
    assert not heedful.acceleration_report(model).changed


@pytest.mark.pretrained
def test_a_pretrained_reader_finds_the_same_answers():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model = hf.AutoModelForQuestionAnswering.from_pretrained(name)
    passages = ["It rained.", "The bridge was opened in 1932, after eight years of work and a long public quarrel."]
    questions = ["Which painter lived there?", "When was the bridge opened?"]
    inputs = hf.AutoTokenizer.from_pretrained(name)(questions, passages, padding=True, return_tensors="pt")
    expected = torch.stack(model(**inputs).to_tuple())
    assert_same(torch.stack(heedful.accelerate(model)(**inputs).to_tuple()), expected)
    assert not heedful.acceleration_report(model).left


SENTENCES = ["Hi", "A sentence that is a good deal longer."]


@pytest.mark.pretrained
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[0].auto_model], ids=["whole", "encoder"])
def test_encode_skips_under_masked_pooling_but_not_for_token_embeddings(part, skipped):
    from sentence_transformers import SentenceTransformer

    original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = copy.deepcopy(original)
    heedful.accelerate(part(fast))
    assert_same(*(model.encode(SENTENCES, convert_to_tensor=True) for model in (fast, original)))
    assert_same(*(model.encode(SENTENCES, output_value=None)[0]["token_embeddings"] for model in (fast, original)))
    assert_same(*(model(model.preprocess(SENTENCES))["token_embeddings"] for model in (fast, original)))
    assert skipped == [8, 0, 0]


@pytest.mark.pretrained
def test_a_reranker_skips(skipped):
    from sentence_transformers import CrossEncoder

    model, pairs = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), [("Who?", text) for text in SENTENCES]
    expected = model.predict(pairs, convert_to_tensor=True)
    assert_same(heedful.accelerate(model).predict(pairs, convert_to_tensor=True), expected)
    assert skipped == [8]
