"""`accelerate(model, quantize=...)`: how near it stays, and that its copies of the weights are never stale."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from tiny_models import ENCODERS, GENERATORS, build, inputs_for
from torch import nn

import heedful
from heedful._cpu.products.choice import LEVELS
from heedful._models.weights import quantizing
from heedful._tools.bench import embeddings


def quantized(model):
    return heedful.accelerate(copy.deepcopy(model), quantize="int8")


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def states(model, inputs):
    return model(**inputs)[0][inputs.get("attention_mask", torch.tensor(1)).bool()]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("family", [name for name in ENCODERS if name != "bert-mish"])
@pytest.mark.usefixtures("poisoned_memory")
@torch.no_grad()
def test_each_family_stays_near_float32_with_many_tokens_and_few(family, fused_layers):
    original = build(ENCODERS[family], 0.3 if "t5" in family else 1)  # T5 does not scale its scores
    fast = quantized(original)
    for inputs in inputs_for(original), inputs_for(original, batch=1, length=9):
        assert 1e-5 < distance(states(fast, inputs), states(original, inputs)) < 0.04
    assert "int8" in fused_layers
    assert "runs fused, in int8" in str(heedful.acceleration_report(fast))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 1, 1), (5, 63, 3), (200, 65, 101), (17, 1100, 40)])
@pytest.mark.usefixtures("poisoned_memory")
@torch.no_grad()
def test_a_linear_layer_of_any_width(name, tokens, inputs, outputs, dtype, kernels):
    original, x = nn.Linear(inputs, outputs, dtype=dtype), torch.randn(2, inputs, tokens, dtype=dtype).mT
    found = heedful.accelerate(copy.deepcopy(original), quantize=name)(x)
    assert (found.dtype, kernels[-1].endswith("_tokens_int8")) == (dtype, True)
    assert distance(found, original(x)) < {"int8": 0.03, "int4": 0.12}[name]


@torch.no_grad()
def test_an_outlier_does_not_drown_the_other_features():
    original, x = nn.Linear(256, 64, bias=False), torch.randn(20, 256)
    x[:, 7], original.weight[:, 7] = 100, 0
    step = 100 / LEVELS
    unmixed = original((x / step).round() * step)
    assert distance(quantized(original)(x), original(x)) < distance(unmixed, original(x)) / 3


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@torch.no_grad()
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(value):
    original, x = nn.Linear(70, 5, bias=False), torch.randn(6, 70)
    x[0], x[1, 69], original.weight[0], original.weight[1, 3] = 0, value, 0, value
    found, expected = quantized(original)(x), original(x)
    assert torch.equal(found.isfinite(), expected.isfinite())
    assert torch.equal(found == 0, expected == 0)


@torch.no_grad()
def test_a_sample_does_not_depend_on_its_batch():
    fast = quantized(build(ENCODERS["bert"]))
    inputs = inputs_for(fast)
    others = inputs | {"input_ids": inputs["input_ids"].clone()}
    others["input_ids"][1:] = others["input_ids"][1:].where(inputs["attention_mask"][1:] == 0, 5)
    length = int(inputs["attention_mask"][0].sum())
    among, alone = fast(**inputs)[0][0, :length], fast(inputs["input_ids"][:1, :length])[0][0]
    assert torch.equal(fast(**others)[0][0, :length], among)
    assert distance(alone, among) < 1e-5


def load(model, other):
    model.load_state_dict(other.state_dict())


def load_by_assignment(model, other):
    model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)


def assign(model, other):
    for name, weight in other.named_parameters():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, copy.deepcopy(weight))


def step(model, other, **options):
    for weight, target in zip(model.parameters(), other.parameters(), strict=True):
        weight.grad = (weight - target).detach()
    torch.optim.SGD(model.parameters(), 1.0, **options).step()


def fused_step(model, other):
    step(model, other, fused=True)


def edit_data(model, other):
    for weight, target in zip(model.parameters(), other.parameters(), strict=True):
        weight.data[1:] = target[1:]


def edit_in_numpy(model, other):
    for weight, target in zip(model.parameters(), other.parameters(), strict=True):
        weight.detach().numpy()[1:] = target.numpy()[1:]


def edit_data_and_cast(model, other):
    edit_data(model, other)
    model.double().float()


CHANGES = load, load_by_assignment, assign, step, fused_step, edit_data, edit_in_numpy, edit_data_and_cast


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["linear", "layer"])
@torch.no_grad()
def test_no_copy_goes_stale(kind, change):
    make = {"linear": lambda: nn.Linear(32, 9), "layer": lambda: nn.TransformerEncoderLayer(32, 4, 50)}[kind]
    original, other, x = build(make), build(make), torch.randn(9, 3, 32)
    for weight in *original.parameters(), *other.parameters():
        weight[0] = 0  # so that the first values do not betray the change
    fast = quantized(original)
    assert distance(fast(x), other(x)) > 0.3
    change(fast, other)
    assert 0 < distance(fast(x), other(x)) < 0.04


@pytest.mark.parametrize("alias", ["data", "numpy", "shared"])
@pytest.mark.parametrize("is_taken_first", [False, True])
@torch.no_grad()
def test_an_edit_through_an_alias_that_is_kept(alias, is_taken_first):
    take = {"data": lambda x: x.data, "numpy": lambda x: x.detach().numpy(), "shared": lambda x: x.share_memory_()}[
        alias
    ]
    stock, x = build(lambda: nn.TransformerEncoderLayer(32, 4, 50)), torch.randn(9, 3, 32)
    fast = copy.deepcopy(stock)
    kept = take(fast.linear2.weight) if is_taken_first else None
    heedful.accelerate(fast, quantize="int8")(x)
    kept = take(fast.linear2.weight) if kept is None else kept
    for factor in 8, -1:
        before = fast(x)
        kept[:, 30:] *= factor
        stock.linear2.weight[:, 30:] *= factor
        assert distance(fast(x), stock(x)) < 0.04 < distance(before, stock(x))
    assert ("linear2.weight" in heedful.acceleration_report(fast).notes) == (alias != "data")


@torch.no_grad()
def test_a_weight_that_was_mapped_from_a_file_is_watched_too(tmp_path):
    build(GENERATORS["llama"]).save_pretrained(tmp_path)
    stock, fast = (hf.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    inputs, tables = inputs_for(stock), [model.state_dict() for model in (stock, fast)]
    before = heedful.accelerate(fast, quantize="int8")(**inputs).logits
    for table in tables:
        table["model.layers.0.mlp.down_proj.weight"].data[1:] *= -30
    assert 0 < distance(fast(**inputs).logits, expected := stock(**inputs).logits) < 0.05 < distance(before, expected)


@torch.no_grad()
def test_reading_a_model_packs_nothing_again(kernels):
    fast = quantized(build(ENCODERS["bert"]))
    inputs = inputs_for(fast)
    assert "pack_weight_int8" in kernels
    kernels.clear()
    for read in (
        nn.Module.state_dict,
        nn.Module.eval,
        heedful.acceleration_report,
        lambda x: sum(map(torch.norm, x.parameters())),
    ):
        fast(**inputs)
        read(fast)
    fast(**inputs)
    assert "pack_weight_int8" not in kernels


@torch.inference_mode()
def test_loading_under_inference_mode_leaves_no_stale_copy():
    fast, other, x = quantized(nn.Linear(32, 9)), nn.Linear(32, 9), torch.randn(9, 32)
    other.weight[0] = fast.weight[0]
    load(fast, other)
    assert distance(fast(x), other(x)) < 0.04


@torch.no_grad()
def test_merging_an_adapter_leaves_no_stale_copy():
    peft, original, outputs = pytest.importorskip("peft"), build(ENCODERS["bert"]), []
    inputs = inputs_for(original)
    for model in quantized(original), original:
        before, config = (
            states(model, inputs),
            peft.LoraConfig(target_modules=["value", "dense"], init_lora_weights=False),
        )
        torch.manual_seed(0)
        outputs.append(states(peft.get_peft_model(model, config).merge_and_unload(), inputs))
    assert distance(*outputs) < 0.04 < distance(outputs[1], before) / 2


@pytest.mark.filterwarnings("ignore:a model that heedful has quantised")
def test_training_saving_and_restoring_use_the_originals():
    original = build(ENCODERS["bert"])
    fast, inputs = quantized(original), inputs_for(original)
    assert distance(states(fast, inputs).detach(), states(original, inputs).detach()) < 1e-5
    torch.testing.assert_close(fast.state_dict(), original.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(states(pickle.loads(pickle.dumps(fast)), inputs), states(fast, inputs))
        assert torch.equal(states(heedful.restore(fast), inputs), states(original, inputs))


@pytest.mark.parametrize(
    ("device", "quantize", "message"),
    [
        ("cpu", "int2", "must be 'int8', 'int4' or None"),
        ("cpu", True, "got True"),
        ("meta", "int8", "1.weight is on meta"),
    ],
)
def test_a_bad_request_leaves_the_model_untouched(device, quantize, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device=device))
    with pytest.raises(ValueError, match=message):
        heedful.accelerate(model, quantize=quantize)
    assert all(type(layer) is nn.Linear for layer in model)


def test_a_long_wait_is_explained(monkeypatch):
    notices = []
    monkeypatch.setattr(quantizing, "notify", notices.append)
    quantized(nn.Linear(4, 4))
    assert not notices
    monkeypatch.setattr(quantizing, "_NOTICEABLE_SECONDS", -1)
    quantized(nn.Linear(4, 4))
    assert "int8" in notices[0]


@pytest.mark.pretrained
def test_pretrained_embeddings_keep_their_direction():
    name = embeddings.CHECKPOINTS["MiniLM-L6"]
    model = hf.AutoModel.from_pretrained(name)
    batches = embeddings.sorted_batches(hf.AutoTokenizer.from_pretrained(name), embeddings.prose()[:32], 8)
    cosines = torch.cosine_similarity(
        *(embeddings.embed(embeddings.in_pytorch(each), batches) for each in (model, quantized(model)))
    )
    assert 0.999 < cosines.mean() < 1 - 1e-6
    assert cosines.min() > 0.996


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_call_with_gradients_runs_in_float32_and_that_is_said_once(family):
    original = build((ENCODERS | GENERATORS)[family])
    fast, inputs = heedful.accelerate(copy.deepcopy(original), quantize="int8"), inputs_for(original)
    with torch.no_grad():
        fast(**inputs)
    assert "" not in heedful.acceleration_report(fast).notes
    with torch.enable_grad(), pytest.warns(UserWarning, match="ran in float32 and not in int8.*no_grad") as said:
        found = [fast(**inputs)[0] for _ in range(2)]
    assert len(said) == 1
    torch.testing.assert_close(found[1], original(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert "ran in float32 and not in int8, because gradients" in heedful.acceleration_report(fast).notes[""]
