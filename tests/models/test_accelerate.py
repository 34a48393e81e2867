"""An accelerated model is still the user's model."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from processes import python
from tiny_models import ENCODERS, GENERATORS, build, inputs_for
from torch import nn

import heedful
from heedful._models import patches
from heedful._models.running import stack
from heedful._models.weights import products
from heedful.compat.bettertransformer import BetterTransformer


@pytest.fixture(autouse=True)
def our_kernels_win(monkeypatch):
    monkeypatch.setattr(stack, "kernels_are_faster", lambda *sizes: True)
    heedful.set_num_threads(2)


def pair(make):
    model = build(make)
    return model, heedful.accelerate(copy.deepcopy(model))


def assert_close(found, expected, share=1e-4):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= share * expected.abs().max()


def real_states(model, inputs, **options):
    states = model(**inputs, **options).last_hidden_state
    assert states.isfinite().all()
    return states[inputs["attention_mask"].bool()] if "attention_mask" in inputs else states


@pytest.mark.one_in(3)
@pytest.mark.parametrize("padding", ["right", "left", "holes", "none"])
@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.usefixtures("poisoned_memory")
@torch.no_grad()
def test_inference_runs_fused_and_gives_the_same_outputs(family, padding, fused_layers):
    original, fast = pair(ENCODERS[family])
    inputs = inputs_for(original, padding)
    assert_close(real_states(fast, inputs), real_states(original, inputs))
    assert len(fused_layers) == 2
    assert list(heedful.acceleration_report(fast).left) == ["head", "head.attention"] * (family == "siglip")
    if original(**inputs).get("pooler_output") is not None:
        assert_close(fast(**inputs).pooler_output, original(**inputs).pooler_output)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("dropped", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("family", ENCODERS)
def test_training_gives_the_same_gradients_with_each_dropout_in_its_place(family, dropped):
    """A dropout of 1 is not random, so it shows where a dropout stands."""
    gradients, (original, fast) = [], pair(ENCODERS[family])
    inputs = inputs_for(original, "left" if dropped else "right", batch=3)
    for model in original, fast:
        inner = [module for name, module in model.named_modules() if ".0" in name]
        names = "p", "dropout", "attention_dropout", "activation_dropout"
        for module in model.modules():
            vars(module).update({name: 0.0 for name in names if isinstance(vars(module).get(name), float)})
        rates = [(module, name) for module in inner for name in names if isinstance(vars(module).get(name), float)]
        if dropped is not None:
            setattr(*rates[dropped % len(rates)], 1.0)
        if dropped == 1 and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable()
        real_states(model.train(), inputs).sin().sum().backward()
        gradients.append(torch.cat([(x * 0 if x.grad is None else x.grad).flatten() for x in model.parameters()]))
    assert_close(*gradients)


@torch.no_grad()
def test_clips_pooler_may_read_an_end_marker_that_counts_as_padding():
    original, fast = pair(ENCODERS["clip-text"])
    inputs = inputs_for(original)
    inputs["input_ids"][inputs["attention_mask"] == 0] = 98
    assert_close(fast(**inputs).pooler_output, original(**inputs).pooler_output)


@pytest.mark.parametrize("edit", ["fused AdamW", "data"])
def test_no_weight_goes_stale(edit):
    original, fast = pair(ENCODERS["bert"])
    inputs = inputs_for(original)
    before = torch.no_grad()(real_states)(fast, inputs)
    for model in original, fast:
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
            weight.data.mul_(1.5 if edit == "data" else 1)
        torch.optim.AdamW(model.parameters(), 0 if edit == "data" else 0.05, fused=True).step()
    with torch.no_grad():
        assert_close(real_states(fast, inputs), real_states(original, inputs))
        assert not torch.allclose(real_states(fast, inputs), before, atol=0.01)


@pytest.mark.one_in(3)
@torch.no_grad()
def test_copies_saves_casts_and_hidden_states(tmp_path, kernels, fused_layers):
    original, fast = pair(ENCODERS["bert"])
    inputs = inputs_for(original)
    expected, real = real_states(original, inputs), inputs["attention_mask"].bool()
    torch.testing.assert_close(fast.state_dict(), original.state_dict())
    for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        kernels.clear()
        assert_close(real_states(twin, inputs), expected)
        assert "many_tokens" in kernels
        assert heedful.restore(twin).config._attn_implementation == "sdpa"
    for model, name in (fast, "fast"), (original, "original"):
        model.save_pretrained(tmp_path / name)
    assert all(
        file.read_bytes() == (tmp_path / "fast" / file.name).read_bytes() for file in (tmp_path / "original").iterdir()
    )
    torch.save((fast, inputs, expected), tmp_path / "whole.pt")
    python(
        f"""
        import torch
        model, inputs, expected = torch.load({str(tmp_path / "whole.pt")!r}, weights_only=False)
        assert torch.allclose(model(**inputs)[0][inputs["attention_mask"] == 1], expected, atol=1e-4)
        """
    )

    fused_layers.clear()
    states = (model(**inputs, output_hidden_states=True).hidden_states for model in (fast, original))
    for found, wanted in zip(*states, strict=True):
        assert_close(found[real], wanted[real])
    assert len(fused_layers) == 2
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(real_states(fast, inputs), expected, 0.05)
    assert_close(real_states(fast.double(), inputs), expected)
    assert_close(real_states(fast.to(torch.bfloat16), inputs), expected, 0.05)
    assert fast.to("meta")(input_ids=inputs["input_ids"].to("meta"))[0].shape == (8, 50, 36)


class LowRank(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.flip(0)


def quantise(model):
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def add_adapter(model):
    for layer in model.encoder.layer:
        layer.attention.self.query.__class__ = LowRank


def add_hooks(model):
    for layer in model.encoder.layer:
        layer.intermediate.register_forward_hook(lambda module, arguments, out: out * 2)


def replace_forwards(model):
    for layer in model.encoder.layer:
        layer.output.LayerNorm.forward = torch.erfc


@pytest.mark.parametrize("change", [quantise, add_adapter, add_hooks, replace_forwards])
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_changed_layer_runs_the_change_and_says_where(change, fused_layers):
    original, fast = pair(ENCODERS["bert"])
    change(original)
    change(fast)
    inputs = inputs_for(original)
    assert_close(fast(**inputs)[0], original(**inputs)[0], 0.05 if change is quantise else 1e-4)
    pauses = change in (add_adapter, replace_forwards)
    assert len(fused_layers) == 2 * pauses
    assert f"left encoder.layer.* (2): {'a part of ' * pauses}it ran its own code" in str(
        heedful.acceleration_report(fast)
    )


@pytest.mark.parametrize("origin", ["a user", "a new release"])
@torch.no_grad()
def test_a_changed_class_takes_the_ordinary_path(origin, monkeypatch):
    source = hf.models.bert.modeling_bert
    namespace = {"__name__": source.__name__ if origin == "a new release" else "user"}
    exec("def forward(self, x, residual): return self.LayerNorm(self.dense(x) + 2 * residual)", namespace)
    original, fast = pair(ENCODERS["bert"])
    inputs = inputs_for(original)
    fast(**inputs)
    monkeypatch.setattr(source.BertOutput, "forward", namespace["forward"])
    assert_close(fast(**inputs)[0], original(**inputs)[0])


@pytest.mark.parametrize("family", ["bert", "mpnet", "t5"])
@torch.no_grad()
def test_dense_masks_and_attention_weights_take_the_ordinary_path(family):
    original, fast = pair(ENCODERS[family])
    original.config._attn_implementation = "eager"
    inputs = inputs_for(original)
    weights = (model(**inputs, output_attentions=True).attentions for model in (fast, original))
    assert_close(*map(torch.stack, weights))
    inputs["attention_mask"] = torch.randn(8, 1, 50, 50)
    assert_close(fast(**inputs)[0], original(**inputs)[0])


@pytest.mark.one_in(3)
@torch.no_grad()
def test_an_accelerated_model_compiles():
    original, fast = pair(ENCODERS["bert"])
    inputs = inputs_for(original)
    assert_close(
        real_states(torch.compile(fast, fullgraph=True, backend="eager"), inputs), real_states(original, inputs)
    )


@pytest.mark.one_in(3)
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("padding", ["left", "none"])
@pytest.mark.parametrize("family", GENERATORS)
def test_decoders_generate_the_same_tokens(family, padding, options):
    original, fast = pair(GENERATORS[family])
    original.set_attn_implementation("eager")
    inputs = inputs_for(original, padding, batch=3, length=12)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=12, **options) for model in (fast, original)))


def snapshot(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()], model.config._attn_implementation


def test_restoring_and_failing_part_way_leave_the_model_as_it_was(monkeypatch):
    model = build(GENERATORS["t5"])
    before = snapshot(model)
    assert BetterTransformer.transform(model, keep_original_model=True) is not model
    assert heedful.accelerate(BetterTransformer.transform(model)) is model
    assert snapshot(model) != before
    assert snapshot(BetterTransformer.reverse(model)) == before
    subclass, calls = patches._subclass, iter([1, 0])
    monkeypatch.setattr(patches, "_subclass", lambda *arguments: 1 / next(calls) and subclass(*arguments))
    with pytest.raises(ZeroDivisionError):
        heedful.accelerate(model)
    assert snapshot(model) == before


def test_nothing_to_change_and_no_model():
    with pytest.warns(UserWarning, match="nothing to change: heedful found no attention"):
        heedful.accelerate(nn.Conv1d(3, 3, 1))
    bloom = heedful.accelerate(hf.BloomModel(hf.BloomConfig(vocab_size=9, n_layer=1)))
    assert "attention interface" in heedful.acceleration_report(bloom).left[""]
    with pytest.raises(TypeError, match="Module"):
        heedful.accelerate("bert-base-uncased")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mask", [None, "causal", "bool", "per head"])
@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"norm_first": True, "activation": "gelu", "bias": False}], ids=str
)
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_transformer(options, mask, training, kernels, fused_layers):
    original = build(lambda: nn.Transformer(32, 4, 2, 1, 50, 0.0, **options))
    fast = copy.deepcopy(original)
    for half in fast.children():  # apart, so that the encoder may skip its padding
        heedful.accelerate(half)
    source, target, padding = (
        torch.randn(8, 40, 32),
        torch.randn(8, 9, 32),
        torch.arange(40) >= torch.randint(20, 41, (8, 1)),
    )
    if "batch_first" not in options:
        source, target = source.transpose(0, 1), target.transpose(0, 1)
    masks = {
        "causal": nn.Transformer.generate_square_subsequent_mask(40),
        "bool": torch.rand(40, 40) < 0.3,
        "per head": torch.rand(32, 40, 40) < 0.3,
    }
    keywords = {"src_mask": masks.get(mask), "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    keywords["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(9)
    with torch.set_grad_enabled(training):
        assert_close(*(model.train(training)(source, target, **keywords) for model in (fast, original)))
    assert len(fused_layers) == (0 if training else 3)
    assert kernels.count("attention_forward") >= 4


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_a_decoder_that_reads_the_padding_sees_what_it_saw_before(gradients):
    original, fast = pair(lambda: nn.Transformer(32, 4, 2, 1, 50, batch_first=True))
    inputs, padding = torch.randn(2, 3, 20, 32), torch.arange(20) >= torch.tensor([[20], [9], [4]])
    with torch.set_grad_enabled(gradients):
        assert_close(*(model(*inputs, src_key_padding_mask=padding) for model in (fast, original)))


@pytest.mark.parametrize(
    ("name", "value"), [("_ff_block", torch.tanh), ("activation", nn.Softmax(1)), ("norm2", nn.LayerNorm((10, 32)))]
)
def test_an_odd_layer_neither_runs_fused_nor_stops_the_usual_ones(name, value):
    original, x = nn.TransformerEncoderLayer(32, 4, 50, 0.0, batch_first=True), torch.randn(3, 10, 32)
    usual = heedful.accelerate(copy.deepcopy(original))
    setattr(original, name, value)
    original.activation_relu_or_gelu *= name != "activation"  # as its constructor would have it
    assert_close(heedful.accelerate(copy.deepcopy(original))(x), original(x))
    with torch.no_grad():
        usual.eval()(x)
    assert not heedful.acceleration_report(usual).left


def test_restore_refuses_to_drop_a_later_parametrization():
    model = nn.utils.parametrizations.weight_norm(heedful.accelerate(nn.MultiheadAttention(8, 2)), "in_proj_weight")
    with pytest.raises(ValueError, match="undo that"):
        heedful.restore(model)
    assert model.in_proj_weight.shape == (24, 8)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_multihead_attention(batch, kernels):
    original, fast = pair(lambda: nn.MultiheadAttention(32, 4, kdim=10, vdim=6))
    inputs = [torch.randn(length, *batch, size) for length, size in ((9, 32), (20, 10), (20, 6))]
    masks = {"key_padding_mask": torch.randn(*batch, 20), "attn_mask": torch.randn(9, 20)}
    torch.testing.assert_close(fast(*inputs, **masks), original(*inputs, **masks))
    assert not kernels
    torch.testing.assert_close(
        fast(*inputs, need_weights=False, **masks), original(*inputs, need_weights=False, **masks)
    )
    assert kernels


class Direct(nn.Linear):
    def attend(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, super().forward(x), is_causal=True)

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.attend, x, use_reentrant=False)


def test_a_module_that_calls_sdpa(kernels):
    original, fast = pair(lambda: nn.Sequential(Direct(16, 16)))
    x = torch.randn(2, 3, 30, 16, requires_grad=True)
    assert_close(
        *(torch.autograd.grad(model(x).sin().sum(), x)[0] for model in (pickle.loads(pickle.dumps(fast)), original))
    )
    assert "attention_backward" in kernels


SENTENCES = [" ".join(["A quick brown fox jumps over the lazy dog."] * count) for count in (1, 7, 2, 5, 3)]


@pytest.mark.one_in(2)
@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
@torch.no_grad()
def test_pretrained_encoders(name, fused_layers):
    model = (hf.T5EncoderModel if "t5" in name else hf.AutoModel).from_pretrained(name)
    inputs = dict(hf.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt"))
    expected = real_states(model, inputs)
    assert_close(real_states(heedful.accelerate(model), inputs), expected)
    assert len(fused_layers) == 6


@pytest.mark.pretrained
def test_a_pipeline_and_sentence_transformers(fused_layers):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    embedder, extractor = SentenceTransformer(name, device="cpu"), hf.pipeline("feature-extraction", name, device="cpu")
    expected = embedder.encode(SENTENCES, convert_to_tensor=True), extractor(" ".join(SENTENCES), return_tensors=True)
    heedful.accelerate(extractor.model)
    assert_close(heedful.accelerate(embedder).encode(SENTENCES, convert_to_tensor=True), expected[0])
    assert_close(extractor(" ".join(SENTENCES), return_tensors=True), expected[1])
    assert len(fused_layers) == 12


@pytest.mark.usefixtures("no_verdicts")
def test_the_host_is_timed_once(monkeypatch, kernels):
    monkeypatch.undo()
    products.is_faster.cache_clear()
    state, slow = torch.get_rng_state(), products.multiply
    monkeypatch.setattr(products, "multiply", lambda *arguments: [slow(*arguments) for _ in range(20)])
    assert not stack.kernels_are_faster(torch.float32, 1, 16)
    products.is_faster.cache_clear()
    assert torch.equal(state, torch.get_rng_state())
