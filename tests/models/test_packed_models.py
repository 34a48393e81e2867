"""`HeedfulConfig`: models that hold their weights only packed, and the files that they save."""

import copy
import json
import pickle
import shutil

import peft
import pytest
import torch
import transformers as hf
from generating import generated, prompt_for
from processes import python
from safetensors.torch import load_file, save_file
from tiny_models import DECODERS, ENCODERS, MIXTURES, build

import heedful
from heedful._models.weights.tensors import PackedWeight
from heedful.hf import HeedfulConfig

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")
MODELS = {name: DECODERS[name] for name in ("llama", "llama-ragged", "gemma3", "gpt2", "t5", "bart", "qwen3.5")}
MODELS |= {name: MIXTURES[name] for name in ("qwen2-moe", "mixtral", "gpt-oss")}
MODELS |= {name: ENCODERS[name] for name in ("bert", "vit", "siglip")}
IDS = torch.randint(3, 98, (2, 30), generator=torch.Generator().manual_seed(0))


def loaded(folder, name="llama", quantize="int4", **options):
    """The stock model, and the same packed as it loads."""
    stock = build(MODELS[name])
    stock.save_pretrained(folder / "floats")
    stock = type(stock).from_pretrained(folder / "floats", **options)
    return stock, type(stock).from_pretrained(folder / "floats", quantization_config=HeedfulConfig(quantize), **options)


def result(model, inputs):
    return torch.stack(generated(model, inputs).logits) if model.can_generate() else model(**inputs)[0]


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.fixture
def saved(tmp_path):
    loaded(tmp_path)[1].save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.one_in(4)
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_loading_accelerating_and_loading_again_give_the_same_bits(name, quantize, tmp_path, kernels):
    stock, packed = loaded(tmp_path, name, quantize)
    inputs = prompt_for(stock)
    found, report = result(packed, inputs), heedful.acceleration_report(packed)
    assert report.fused_share > 0.8
    assert not [
        x
        for x in packed.modules()
        if isinstance(x, torch.nn.Linear) and x.out_features > 5 and type(x.weight) is not PackedWeight
    ]
    assert torch.equal(result(heedful.accelerate(stock, quantize=quantize), inputs), found)

    packed.save_pretrained(tmp_path / "packed")
    kernels.clear()
    again = type(stock).from_pretrained(tmp_path / "packed")
    assert torch.equal(result(again, inputs), found)
    assert "pack_weight_int8" not in kernels
    assert heedful.acceleration_report(again).weight_bytes == report.weight_bytes
    assert (tmp_path / "packed/model.safetensors").stat().st_size < sum(report.weight_bytes.values()) + 30_000


def test_the_vocabulary_has_eight_bits_and_a_tied_pair_is_held_once(tmp_path):
    config = hf.LlamaConfig(
        vocab_size=512, hidden_size=512, intermediate_size=1024, num_hidden_layers=1, tie_word_embeddings=True
    )
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=HeedfulConfig("int4"))
    sizes = heedful.acceleration_report(model).weight_bytes
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sizes["int8"] == 512 * (512 + 4)
    assert 4 < 8 * sizes["int4"] / (4 * 512 * 512 + 3 * 512 * 1024) < 4.5
    assert sizes["float32"] == 4 * 3 * 512


def test_half_precision_and_casts(tmp_path):
    stock, packed = loaded(tmp_path, quantize="int8", dtype=torch.bfloat16)
    assert (packed.dtype, packed(IDS).logits.dtype) == (torch.bfloat16, torch.bfloat16)
    assert distance(packed(IDS).logits, stock(IDS).logits) < 0.05
    assert distance(packed.to(torch.float32)(IDS).logits, stock.float()(IDS).logits) < 0.05
    assert (packed.dtype, type(packed.lm_head.weight)) == (torch.float32, PackedWeight)


@pytest.mark.one_in(3)
def test_paths_that_are_not_fused(tmp_path):
    _, packed = loaded(tmp_path)
    fused = packed(IDS).logits
    assert distance(packed(IDS, output_attentions=True).logits, fused) < 0.03
    assert distance(torch.compile(packed, backend="eager")(IDS).logits, fused) < 0.03
    assert distance(heedful.restore(packed)(IDS).logits, fused) < 0.03
    weight = packed.lm_head.weight
    assert torch.equal(weight.T[3:, 7], (weight + 0)[7, 3:])


def test_copies_and_pickles(tmp_path):
    _, packed = loaded(tmp_path, "gemma3")
    packed.load_state_dict(packed.state_dict())
    for twin in copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)):
        assert torch.equal(twin(IDS).logits, packed(IDS).logits)
        assert twin.lm_head.weight is twin.model.embed_tokens.weight


def test_an_adapter_trains_on_top_and_is_fused_afterwards(tmp_path):
    (stock, packed), gradients, outputs = loaded(tmp_path, quantize="int8"), [], []
    for model in packed, stock:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        with torch.enable_grad():
            model(IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]))
        outputs.append(torch.cat([model(IDS).logits, model(IDS[:, :2]).logits], 1))
    assert distance(*gradients) < 0.1
    assert distance(*outputs) < 0.05
    assert heedful.acceleration_report(packed).fused_share == 1


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_dequantizing_gives_an_ordinary_model(name, tmp_path):
    stock, packed = loaded(tmp_path, name, "int8")
    before = packed(IDS).logits
    model = packed.dequantize()
    assert [(type(x), x.requires_grad) for x in model.parameters()] == [(type(x), True) for x in stock.parameters()]
    assert 0 < distance(model(IDS).logits, before) < 0.05
    model.save_pretrained(tmp_path / "again")
    assert "heedful" not in (tmp_path / "again" / "config.json").read_text()
    assert distance(type(stock).from_pretrained(tmp_path / "again")(IDS).logits, model(IDS).logits) < 1e-4


def test_an_adapter_merges_after_dequantizing(tmp_path):
    model = peft.get_peft_model(loaded(tmp_path)[1], peft.LoraConfig(init_lora_weights=False))
    model.dequantize()
    assert all("lora_" in name for name, x in model.named_parameters() if x.requires_grad)
    before = model(IDS).logits
    assert distance(model.merge_and_unload()(IDS).logits, before) < 1e-4


def test_transformers_counts_the_packed_bytes(tmp_path):
    stock, packed = loaded(tmp_path, "gpt2")
    packed.save_pretrained(tmp_path / "packed")
    saved = sum(x.nbytes for x in load_file(tmp_path / "packed" / "model.safetensors").values())
    assert packed.get_memory_footprint(return_buffers=False) == saved
    assert stock.get_memory_footprint(return_buffers=False) == 4 * stock.num_parameters()


def test_a_new_head_stays_in_floats_and_trains(saved):
    model = hf.AutoModelForSequenceClassification.from_pretrained(saved, num_labels=3)
    with torch.enable_grad():
        model(IDS, labels=torch.tensor([0, 2])).loss.backward()
    assert model.score.weight.grad.abs().sum() > 0


MISUSES = {
    "trained": lambda model: model.requires_grad_(),
    "moved off the CPU": lambda model: model.to("cuda"),
    "changed in place": lambda model: model.lm_head.weight.data[3, :4].zero_(),
    "given other data": lambda model: setattr(model.lm_head.weight, "data", torch.zeros(99, 128)),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_what_a_packed_weight_cannot_do_is_refused_and_changes_nothing(misuse, tmp_path):
    _, packed = loaded(tmp_path)
    before = packed(IDS).logits
    with pytest.raises(RuntimeError, match=f"packed cannot be {misuse}"):
        MISUSES[misuse](packed)
    assert torch.equal(packed(IDS).logits, before)


def test_bad_requests(saved):
    with pytest.raises(ValueError, match="quantize must be 'int8' or 'int4', got 'int2'"):
        HeedfulConfig("int2")
    with pytest.raises(ValueError, match="run on the CPU"):
        hf.AutoModelForCausalLM.from_pretrained(saved, device_map="cuda")
    model = hf.AutoModelForCausalLM.from_pretrained(saved)
    with pytest.raises(ValueError, match="needs the originals"):
        heedful.accelerate(model, quantize="int8")
    with pytest.raises(IndexError, match="got 99"):
        model(torch.tensor([[3, 99]]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_weight_that_is_not_finite_reaches_the_output_as_nan(quantize, value, tmp_path):
    stock = build(MODELS["llama"])
    stock.model.layers[1].mlp.up_proj.weight[17, 100] = value
    stock.save_pretrained(tmp_path)
    packed = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=HeedfulConfig(quantize))
    assert all(packed(ids).logits.isnan().all() for ids in (IDS, IDS[:1, :1]))


def with_config(folder, change):
    entries = json.loads((folder / "config.json").read_text())
    change(entries)
    (folder / "config.json").write_text(json.dumps(entries))


def truncated(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(file.seek(0, 2) - 100)


def with_a_short_tensor(folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"][:-64]}, folder / "model.safetensors")


BAD_FILES = {
    "model.safetensors": truncated,
    "lm_head.weight is packed as": with_a_short_tensor,
    "format version 2": lambda x: with_config(
        x, lambda entries: entries["quantization_config"].update(format_version=2)
    ),
    r"mlp.gate_proj.weight is packed as .* \(400, 128\)": lambda x: with_config(
        x, lambda entries: entries.update(intermediate_size=400)
    ),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_name(message, saved, kernels):
    BAD_FILES[message](saved)
    kernels.clear()
    with pytest.raises(ValueError, match=message):
        hf.AutoModelForCausalLM.from_pretrained(saved)
    assert not kernels


def test_saving_over_the_mapped_file_and_in_shards(saved):
    model = hf.AutoModelForCausalLM.from_pretrained(saved)
    expected = model(IDS).logits
    for folder, size in (saved, "1GB"), (saved.with_name("shards"), "100KB"):
        model.save_pretrained(folder, max_shard_size=size)
        assert torch.equal(model(IDS).logits, expected)
        assert torch.equal(hf.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, expected)


@pytest.mark.one_in(3)
def test_without_heedful_loading_says_what_to_import(saved):
    script = """
        import os, pytest, transformers
        with pytest.raises(Exception, match="import heedful.hf"):
            transformers.AutoModelForCausalLM.from_pretrained(os.environ["FOLDER"])
        import heedful.hf
        print(transformers.AutoModelForCausalLM.from_pretrained(os.environ["FOLDER"]).lm_head.weight)
    """
    assert "PackedWeight(int8" in python(script, FOLDER=saved).stdout


@pytest.mark.one_in(3)
@pytest.mark.pretrained
def test_a_sentence_transformer_and_a_pipeline(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat on the mat.", "Markets fell sharply today."]
    packed = SentenceTransformer(name, model_kwargs={"quantization_config": HeedfulConfig("int4")})
    found = packed.encode(texts)
    assert 0.97 < (found * SentenceTransformer(name).encode(texts)).sum(1).min() < 0.9999
    packed.save(str(tmp_path))
    assert (SentenceTransformer(str(tmp_path)).encode(texts) == found).all()
    shutil.rmtree(tmp_path)

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = hf.pipeline("text-classification", name, model_kwargs={"quantization_config": HeedfulConfig("int4")})
    assert [x["label"] for x in classify(["I love it.", "I hate it."])] == ["POSITIVE", "NEGATIVE"]
    assert heedful.acceleration_report(classify.model).fused_share == 1
