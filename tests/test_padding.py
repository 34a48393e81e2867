"""Which positions whose mask is 0 an accelerated encoder computes."""

import copy
import warnings

import pytest
import torch
import transformers as hf
from tiny_models import ENCODERS, GENERATORS, TEXT, build, inputs_for
from torch import nn
from torch.testing import assert_close

import heedful

TEXT_ENCODERS = "bert", "roberta", "distilbert", "mpnet", "clip-text", "t5", "bart"
pytestmark = pytest.mark.usefixtures("inference")


class OwnReader(hf.BertForQuestionAnswering):
    pass


@pytest.fixture
def inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "heedful computes")
        yield


def pair(make, **options):
    model = build(make)
    return model, heedful.accelerate(copy.deepcopy(model), **options)


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def computed(model, inputs, layer):
    """Where this layer's output is not the zeros that stand at skipped positions."""
    seen = []
    with layer.register_forward_hook(lambda module, arguments, out: seen.append(out[0] if type(out) is tuple else out)):
        model(**inputs)
    return seen[0].any(-1)


@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("family", TEXT_ENCODERS)
def test_keep_gives_the_same_state_at_every_position(family, side, implementation):
    original = build(ENCODERS[family])
    original.config._attn_implementation = implementation or original.config._attn_implementation
    inputs = inputs_for(original, side)
    inputs["attention_mask"][0] *= side != "holes"  # a sample that is all padding
    assert_same(heedful.accelerate(copy.deepcopy(original), padding="keep")(**inputs)[0], original(**inputs)[0])


def test_keep_gives_the_same_gradients():
    models = pair(ENCODERS["bert"], padding="keep")
    inputs = inputs_for(models[0])
    with torch.enable_grad():
        losses = [model(**inputs)[0].sin().sum() for model in models]
    weights = [model.embeddings.word_embeddings.weight for model in models]
    assert_same(*reversed(torch.autograd.grad(losses, weights)))


@pytest.mark.parametrize(
    ("head", "padding", "keeps"),
    [
        (hf.BertForQuestionAnswering, None, True),
        (OwnReader, None, True),
        (hf.BertForQuestionAnswering, "skip", False),
        (hf.BertForSequenceClassification, None, False),
        (hf.BertForTokenClassification, None, False),
        (hf.BertForMaskedLM, None, False),
        (hf.BertForMaskedLM, "keep", True),
    ],
)
def test_a_known_head_decides_whatever_the_tokens_unless_the_user_does(head, padding, keeps):
    original, fast = pair(lambda: nn.ModuleList([head(hf.BertConfig(**TEXT))]), padding=padding)
    inputs = inputs_for(original[0])
    real = inputs["attention_mask"].bool()
    for tokens in inputs["input_ids"], inputs["input_ids"].clamp(min=3):
        found = computed(fast[0], inputs | {"input_ids": tokens}, fast[0].bert.encoder.layer[0])
        assert torch.equal(found, real | keeps)
    if keeps:
        assert_same(fast[0](**inputs)[0], original[0](**inputs)[0])


def test_an_encoder_that_two_heads_share_serves_both():
    answering, labelling = (head(hf.BertConfig(**TEXT)) for head in (hf.BertForQuestionAnswering, hf.BertForMaskedLM))
    labelling.bert = answering.bert
    heedful.accelerate(nn.ModuleList([answering, labelling]))
    assert computed(answering.eval(), inputs_for(answering), answering.bert.encoder.layer[0]).all()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_cross_attention_ignores_the_encoders_padding(family):
    original, fast = pair(GENERATORS[family])
    inputs = inputs_for(original) | {"decoder_input_ids": torch.randint(3, 98, (8, 4))}
    inputs["input_ids"].clamp_(min=3)
    layers = fast.encoder.block if family == "t5" else fast.model.encoder.layers
    assert torch.equal(computed(fast, inputs, layers[0]), inputs["attention_mask"].bool())
    assert_same(fast(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "mpnet", "t5", "bart"])
def test_masked_tokens_that_are_not_padding_are_kept_and_that_is_said_once(family):
    original, fast = pair(ENCODERS[family])
    inputs = inputs_for(original)
    fast(**inputs)  # only pad tokens are masked, so nothing is said
    inputs["attention_mask"][:, 10:20] = 0
    meant = inputs["input_ids"] != original.config.pad_token_id
    with pytest.warns(UserWarning, match='not the pad token.*padding="skip"') as said:
        states = [fast.forward(**inputs)[0] for _ in range(2)]  # sentence-transformers calls it so, past any hooks
    assert len(said) == 1
    assert_same(states[1][meant], original(**inputs)[0][meant])
    assert not states[1][~meant].any()


def test_unknown_tokens_are_skipped_and_kept_padding_stays_kept_until_it_is_skipped():
    model = heedful.accelerate(build(ENCODERS["bert"]))
    mask = inputs_for(model)["attention_mask"]
    inputs = {"inputs_embeds": torch.randn(*mask.shape, 36), "attention_mask": mask}
    for padding, keeps in (None, False), ("keep", True), (None, True), ("skip", False), (None, False):
        found = computed(heedful.accelerate(model, padding=padding), inputs, model.encoder.layer[0])
        assert torch.equal(found, mask.bool() | keeps)
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda *_: None)
    assert list(heedful.restore(model).get_input_embeddings()._forward_pre_hooks) == [hook.id]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_keep_in_pytorchs_encoder_which_zeroes_its_padding_only_without_gradients(gradients):
    original, fast = pair(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 50, batch_first=True), 2))
    heedful.accelerate(fast, padding="keep")
    x, padding = torch.randn(3, 20, 32), torch.arange(20) >= torch.tensor([[20], [9], [4]])
    with torch.set_grad_enabled(gradients):
        assert_same(*(model(x, src_key_padding_mask=padding) for model in (fast, original)))


def test_pytorchs_decoder_beside_an_encoder_reads_its_padding():
    def make():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 50), 1, enable_nested_tensor=False)
        return nn.ModuleList([encoder, nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 4, 50), 1)])

    x, padding = torch.randn(20, 3, 32), torch.arange(20) >= torch.tensor([[20], [9], [4]])
    assert_same(*(decoder(x, encoder(x, src_key_padding_mask=padding)) for encoder, decoder in pair(make)))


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


@pytest.mark.pretrained
def test_masked_pooling_skips_padding_even_if_the_config_names_another_pad_token():
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    embedder[0].auto_model.config.pad_token_id = 7
    features = embedder.tokenizer(["Hi", "A sentence that is a good deal longer."], padding=True, return_tensors="pt")
    layer = heedful.accelerate(embedder)[0].auto_model.encoder.layer[0]
    found = computed(lambda **inputs: embedder(inputs), features, layer)
    assert torch.equal(found, features["attention_mask"].bool())
