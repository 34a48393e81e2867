"""A linearized checkpoint loads as the model that was saved, or not at all."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf
from processes import python
from tiny_models import GENERATORS, TEXT, build

import heedful

STORED = Path(__file__).parents[1] / "stored"
MODELS = {"bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), "gpt2": GENERATORS["gpt2"], "t5": GENERATORS["t5"]}
TOKENS = torch.arange(280).view(2, 140) % 90 + 3

pytestmark = pytest.mark.filterwarnings("ignore")


@torch.no_grad()
def output(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **extra)[0]


def linearized(family):
    return heedful.linearize(build(MODELS[family], 0.5), num_features=16, seed=3)


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def says_heedful(folder):
    return any(b"heedful" in (text := path.read_bytes()) or b"favor" in text for path in folder.iterdir())


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("options", [{}, {"attn_implementation": "eager"}], ids=str)
def test_it_loads_linearized_and_linearize_leaves_it_so(family, options, tmp_path):
    model = linearized(family)
    model.config.id2label = {0: "no", 1: "yes"}
    for name, projection in model.named_buffers():
        if name.endswith("favor_projection"):
            projection.copy_(projection.flip(1))  # as after `load_state_dict`, it is not what the seed would draw
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded, news = type(model).from_pretrained(tmp_path, output_loading_info=True, **options)
    assert not any(news.values())
    assert loaded.config.id2label == model.config.id2label
    assert torch.equal(output(loaded), output(model))
    assert torch.equal(output(heedful.linearize(loaded)), output(model))
    with pytest.raises(ValueError, match="already"):
        heedful.linearize(loaded)


def test_other_arguments_linearize_it_anew(tmp_path):
    model = linearized("gpt2")
    loaded = heedful.linearize(reloaded(model, tmp_path), num_features=8, window=2)
    expected = output(heedful.linearize(heedful.restore(model), num_features=8, window=2))
    assert torch.equal(output(loaded), expected)
    assert torch.equal(output(reloaded(loaded, tmp_path)), expected)
    assert list(heedful.restore(loaded).state_dict()) == list(heedful.restore(model).state_dict())


def test_under_another_head_and_from_its_config(tmp_path):
    model = linearized("bert")
    model.save_pretrained(tmp_path)
    assert torch.equal(output(hf.AutoModel.from_pretrained(tmp_path)), output(model.bert))
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    assert torch.equal(output(classifier.bert), output(model.bert))
    assert output(classifier).shape == (2, 3)
    built = hf.AutoModelForMaskedLM.from_config(hf.AutoConfig.from_pretrained(tmp_path)).eval()
    built.load_state_dict(model.state_dict())
    assert torch.equal(output(built), output(model))


def test_projections_that_the_checkpoint_lacks_are_drawn(tmp_path):
    model = linearized("t5")
    heedful.linearize(hf.T5EncoderModel(hf.T5Config(**model.config.to_diff_dict()))).save_pretrained(tmp_path)
    whole = hf.T5ForConditionalGeneration.from_pretrained(tmp_path)
    torch.testing.assert_close(dict(whole.named_buffers()), dict(model.named_buffers()))


PARTS = {
    "t5's encoder": ("t5", lambda model: heedful.linearize(model.encoder, num_features=16)),
    "t5's stacks differently": (
        "t5",
        lambda model: (heedful.linearize(model.encoder, num_features=16), heedful.linearize(model.decoder, seed=1)),
    ),
    "t5 with its decoder restored": ("t5", lambda model: heedful.restore(heedful.linearize(model).decoder)),
    "bert's encoder": ("bert", lambda model: heedful.linearize(model.bert.encoder, num_features=16)),
    "gpt2's body": ("gpt2", lambda model: heedful.linearize(model.transformer, num_features=16)),
    "a block of gpt2": ("gpt2", lambda model: heedful.linearize(model.transformer.h[1], num_features=16)),
}


@pytest.mark.parametrize("case", PARTS)
def test_a_linearized_part_loads_as_it_was_saved(case, tmp_path):
    family, change = PARTS[case]
    model = build(MODELS[family], 0.5)
    change(model)
    loaded = reloaded(model, tmp_path)
    assert list(loaded.state_dict()) == list(model.state_dict())
    for twin in loaded, heedful.linearize(copy.deepcopy(loaded)):
        torch.testing.assert_close(output(twin), output(model))
    heedful.restore(loaded).save_pretrained(tmp_path)
    assert not says_heedful(tmp_path)


@pytest.mark.parametrize("part", ["", "encoder"])
def test_a_composite_model(part, tmp_path):
    decoder = hf.GPT2Config(vocab_size=99, n_embd=36, n_head=3, n_layer=1)
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(hf.BertConfig(**TEXT), decoder)
    model = build(lambda: hf.EncoderDecoderModel(config), 0.5)
    heedful.linearize(model.get_submodule(part), num_features=16)
    loaded = reloaded(model, tmp_path)
    torch.testing.assert_close(output(loaded), output(model))
    heedful.restore(loaded).save_pretrained(tmp_path)
    assert not says_heedful(tmp_path)


@pytest.mark.parametrize("family", MODELS)
def test_restoring_gives_an_ordinary_checkpoint(family, tmp_path):
    model = build(MODELS[family], 0.5)
    expected = output(model)
    heedful.linearize(heedful.accelerate(model))
    for twin in reloaded(model, tmp_path), model:
        assert torch.equal(output(reloaded(heedful.restore(twin), tmp_path)), expected)
        assert torch.equal(output(twin), expected)
        assert not says_heedful(tmp_path)


@pytest.mark.parametrize("family", MODELS)
def test_a_model_that_shares_its_config_is_left_alone(family, tmp_path):
    model = build(MODELS[family], 0.5)
    other = build(lambda: type(model)(model.config), 0.5)
    before, expected = pickle.dumps(other.config), output(other)
    heedful.linearize(model)
    assert pickle.dumps(other.config) == before
    assert torch.equal(output(other), expected)
    assert torch.equal(output(reloaded(other, tmp_path)), expected)
    model.resize_token_embeddings(104, mean_resizing=False)
    assert heedful.restore(model).config.vocab_size == 104


@pytest.mark.parametrize("strict", [True, False])
def test_a_softmax_model_refuses_its_weights(strict):
    model = build(MODELS["gpt2"])
    expected = output(model)
    with pytest.raises(RuntimeError, match=r"call heedful\.linearize"):
        model.load_state_dict(linearized("gpt2").state_dict(), strict=strict)
    assert torch.equal(output(model), expected)


def test_trainer_saves_and_resumes(tmp_path):
    def train(model, resume=None):
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
        data = [{"input_ids": row, "labels": row} for row in TOKENS[:, :20]]
        hf.Trainer(model, hf.TrainingArguments(tmp_path, **options), train_dataset=data).train(resume)
        return output(model.eval())

    first = str(tmp_path / "checkpoint-1")
    expected = train(linearized("gpt2"))
    assert torch.equal(output(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")), expected)
    torch.testing.assert_close(train(linearized("gpt2"), first), expected)
    with pytest.raises(RuntimeError, match=r"call heedful\.linearize"):
        train(build(MODELS["gpt2"]), first)


@pytest.mark.parametrize("family", MODELS)
def test_an_older_releases_checkpoint_loads_linearized_and_its_pickle_saves_so(family, tmp_path):
    pickled = torch.load(STORED / f"v1/linearized/{family}.pt", weights_only=False)["model"]
    for loaded in type(pickled).from_pretrained(STORED / "v1/linearized" / family), reloaded(pickled, tmp_path):
        torch.testing.assert_close(loaded.state_dict(), pickled.state_dict())
    assert "heedful" in str(json.loads((tmp_path / "config.json").read_text())["id2label"])


@pytest.mark.one_in(3)
def test_without_heedful_it_is_refused_until_heedful_is_imported(tmp_path):
    for family in MODELS:
        model = linearized(family)
        model.save_pretrained(tmp_path / family)
        torch.save(model.state_dict(), tmp_path / f"{family}.pt")
    python(f"""
        import pytest, torch, transformers as hf
        folders = [{str(tmp_path)!r} + "/" + family for family in {list(MODELS)}]
        kinds = hf.BertForMaskedLM, hf.GPT2LMHeadModel, hf.T5ForConditionalGeneration
        for folder, kind in zip(folders, kinds):
            for load in (
                lambda: kind.from_pretrained(folder),
                lambda: kind.from_pretrained(folder, attn_implementation="eager", ignore_mismatched_sizes=True),
                lambda: hf.AutoModel.from_pretrained(folder, num_labels=3, id2label=dict(enumerate("abc"))),
                lambda: kind(kind.config_class.from_json_file(folder + "/config.json")),
            ):
                with pytest.raises(ValueError, match="import heedful"):
                    load()
        old = kinds[1].from_pretrained({str(STORED / "v1/linearized/gpt2")!r})

        import heedful
        for folder, kind in zip(folders, kinds):
            torch.testing.assert_close(kind.from_pretrained(folder).state_dict(), torch.load(folder + ".pt"))
        assert heedful.linearize(old).transformer.h[0].attn.favor_projection.shape == (6, 4)
    """)


@pytest.mark.one_in(3)
def test_a_bare_import_of_heedful_before_transformers_is_enough(tmp_path):
    model = linearized("gpt2")
    model.save_pretrained(tmp_path)
    torch.save((TOKENS, output(model)), tmp_path / "expected.pt")
    python(f"""
        import sys, heedful
        assert not {{"torch", "transformers"}} & set(sys.modules)
        import torch, transformers
        model = heedful.linearize(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}))
        tokens, expected = torch.load({str(tmp_path / "expected.pt")!r})
        torch.testing.assert_close(model(tokens).logits, expected)
    """)
