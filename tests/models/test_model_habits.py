"""What people do with a model works after `accelerate` as it did before."""

import copy
import io
import pickle
import types

import onnxruntime
import pytest
import torch
import transformers as hf
from tiny_models import ENCODERS, GENERATORS, SPECIAL, TEXT, build, inputs_for
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import heedful
from heedful._models.running import stack
from heedful.hf._mask import MaskRule

pytestmark = pytest.mark.filterwarnings("ignore")
OWN = pytest.mark.parametrize("own", ["sdpa", "eager"])


def pair(make, own=None, **options):
    model = build(make)
    if own:
        model.set_attn_implementation(own)
    return model, heedful.accelerate(copy.deepcopy(model), **options)


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def reasons(model):
    return " | ".join(heedful.acceleration_report(model).left.values())


@OWN
@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("where", ["module", "config", "call"])
@pytest.mark.parametrize("family", ["bert", "llama"])
@torch.no_grad()
def test_causality_flags_count_where_they_did(family, where, padding, own, kernels):
    models, flag, outputs = pair((ENCODERS | GENERATORS)[family], own, padding="keep"), family == "bert", []
    inputs = inputs_for(models[0], padding) | ({"is_causal": flag} if where == "call" else {})
    for model in models:
        flagged = [part for part in model.modules() if hasattr(part, "is_causal")]
        for target in {"module": flagged, "config": [model.config], "call": []}[where]:
            target.is_causal = flag
        outputs.append(model(**inputs)[0])
    assert_same(*reversed(outputs))
    assert kernels


@OWN
def test_left_padding_gives_what_it_gave_since_a_shifted_loss_reads_it(own, kernels):
    original, fast = pair(GENERATORS["llama"], own)
    inputs = inputs_for(original, "left")
    assert_same(fast(**inputs).logits, original(**inputs).logits)
    assert kernels


@OWN
def test_continuous_batching(own):
    def tokens(model):
        options = hf.GenerationConfig(max_new_tokens=4, do_sample=False, **SPECIAL)
        paging = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        found = model.generate_batch([[5, 6, 7], [9]], options, continuous_batching_config=paging, progress_bar=False)
        return sorted(result.generated_tokens for result in found.values())

    original, fast = pair(GENERATORS["llama"], own)
    assert [len(row) for row in tokens(fast)] == [4, 4]
    assert tokens(fast) == tokens(original)
    assert "" in heedful.acceleration_report(fast).changed


def test_an_eager_model_is_asked_for_weights_in_its_config_and_saved(tmp_path):
    original, fast = pair(ENCODERS["bert"], "eager")
    for model, name in (original, "original"), (fast, "fast"):
        model.config.output_attentions = True
        model.save_pretrained(tmp_path / name)
    assert (tmp_path / "fast/config.json").read_text() == (tmp_path / "original/config.json").read_text()
    inputs = inputs_for(original)
    assert_close(fast(**inputs).attentions, original(**inputs).attentions)


@OWN
def test_the_config_names_heedful_and_survives_copies(own):
    _, fast = pair(GENERATORS["llama"], own)
    for config in fast.config, copy.deepcopy(fast.config), pickle.loads(pickle.dumps(fast.config)):
        assert str(config._attn_implementation) == config._attn_implementation == "heedful"
        assert [name for name in ("sdpa", "eager") if config._attn_implementation == name] == [own]
    assert type(fast)(fast.config)(torch.tensor([[3, 4]])).logits.shape == (1, 2, 99)


def assert_a_hook_sees_the_same_weights(models, name):
    seen, inputs = [], inputs_for(models[0])
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda module, arguments, out: seen.append(out[1]))
        model(**inputs)
    assert_close(*seen)


def test_a_hook_on_an_eager_attention_gets_its_weights():
    assert_a_hook_sees_the_same_weights(pair(GENERATORS["llama"], "eager"), "model.layers.0.self_attn")


def doubled(function):
    return lambda *arguments, **keywords: function(arguments[0], 2 * arguments[1], *arguments[2:], **keywords)


@pytest.mark.parametrize("replaced", ["eager function", "eager source", "registered sdpa", "pytorch's sdpa"])
def test_a_replaced_attention_function_still_runs(replaced, monkeypatch):
    original, fast = pair(GENERATORS["llama"], "eager" if "eager" in replaced else "sdpa")
    inputs, eager = inputs_for(original), modeling_llama.eager_attention_forward
    before = fast(**inputs).logits
    if replaced == "eager function":
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", doubled(eager))
    elif replaced == "eager source":  # as if a new release computed something else under the same name
        monkeypatch.setattr(modeling_llama, "sharper", doubled(eager), raising=False)
        function = eval("lambda *arguments, **keywords: sharper(*arguments, **keywords)", vars(modeling_llama))
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    elif replaced == "registered sdpa":
        mapping = hf.AttentionInterface._global_mapping
        monkeypatch.setitem(mapping, "sdpa", doubled(mapping["sdpa"]))
    else:
        monkeypatch.setattr(
            functional, "scaled_dot_product_attention", doubled(functional.scaled_dot_product_attention)
        )
    assert_same(fast(**inputs).logits, original(**inputs).logits)
    assert not torch.allclose(fast(**inputs).logits, before, atol=1e-3)


@pytest.mark.parametrize("how", ["sdpa", "eager", "heedful", "with weights", "float64"])
@pytest.mark.parametrize("family", ["llama", "mistral", "bert"])
def test_packed_sequences_stay_apart(family, how):
    original = build((ENCODERS | GENERATORS)[family]).to(torch.float64 if how == "float64" else torch.float32)
    fast = heedful.accelerate(copy.deepcopy(original))
    if how in ("eager", "heedful"):
        heedful.restore(fast).set_attn_implementation(how)
        heedful.accelerate(fast)
    sequences, bounds = torch.randint(3, 98, (1, 24)).split([3, 12, 9], 1), torch.tensor([0, 3, 15, 24]).int()
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 12, "max_length_k": 12}
    packing["position_ids"] = torch.cat([torch.arange(x.shape[1]) for x in sequences])[None]
    found = fast(torch.cat(sequences, 1), **packing, output_attentions=how == "with weights")[0]
    assert_same(found, torch.cat([original(x)[0] for x in sequences], 1))


def test_the_hooks_of_a_device_map_keep_the_mask_as_structure(tmp_path, monkeypatch, kernels):
    original = build(GENERATORS["llama"])
    original.save_pretrained(tmp_path)
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"), "cpu")
    places["model.layers.1"] = "disk"
    fast = heedful.accelerate(type(original).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path))
    monkeypatch.delattr(MaskRule, "dense")
    inputs = inputs_for(original)
    assert_same(fast(**inputs).logits, original(**inputs).logits)
    assert kernels.count("attention_forward") == 2


class Direct(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, **self.options)


class SelfAttention(nn.MultiheadAttention):
    def __call__(self, x):
        return super().__call__(x, x, x, need_weights=False)[0]


WIDE = {"hidden_size": 1030, "num_attention_heads": 1, "num_hidden_layers": 1, "use_cache": False}
UNUSUAL = {
    "a wide MultiheadAttention": (lambda: SelfAttention(1030, 1), lambda: torch.randn(5, 2, 1030)),
    "a wide encoder layer": (lambda: nn.TransformerEncoderLayer(1030, 1, 8), lambda: torch.randn(5, 2, 1030)),
    "a wide BERT": (lambda: hf.BertModel(hf.BertConfig(**TEXT | WIDE)), lambda: torch.randint(99, (2, 5))),
    "a wide Llama": (lambda: hf.LlamaModel(hf.LlamaConfig(**TEXT | WIDE)), lambda: torch.randint(99, (2, 5))),
    "a wide SDPA": (Direct, lambda: torch.randn(2, 1, 5, 1030)),
    "heads of size 0": (Direct, lambda: torch.randn(2, 3, 5, 0)),
    "no heads": (Direct, lambda: torch.randn(2, 0, 5, 8)),
    "no tokens": (lambda: SelfAttention(8, 2), lambda: torch.randn(0, 2, 8)),
    "a tensor as dropout_p": (lambda: Direct(dropout_p=torch.tensor(0.0)), lambda: torch.randn(2, 3, 5, 8)),
    "float64": (lambda: SelfAttention(8, 2).double(), lambda: torch.randn(5, 2, 8).double()),
}


@pytest.mark.parametrize("case", UNUSUAL)
@pytest.mark.filterwarnings("error::heedful.FallbackWarning")
def test_what_no_kernel_takes_keeps_its_own_code(case):
    (original, fast), x = pair(UNUSUAL[case][0]), UNUSUAL[case][1]()
    assert_close(fast(x), original(x))


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **options)


@pytest.mark.parametrize("dropout", [nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout])
@pytest.mark.parametrize("place", ["dropout", "dropout2", "activation"])
def test_other_kinds_of_dropout_stay_what_they_are(dropout, place):
    original, x, outputs = encoder_layer(dropout=0.0), torch.randn(4, 30, 32), []
    setattr(original, place, dropout(0.5))
    for model in heedful.accelerate(copy.deepcopy(original)), original:
        torch.manual_seed(1)
        outputs.append(model(x))
    assert_same(*outputs)


class Doubling(torch.Tensor):
    """Its memory is not its values, as with quantised and sharded weights."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        return function(args[0], 2 * args[1].as_subclass(torch.Tensor), *args[2:])


@pytest.mark.parametrize("form", ["sparse", "negated", "subclass", "transposed"])
@torch.no_grad()
def test_weights_that_are_not_plain_dense_memory(form):
    models = pair(ENCODERS["bert"], padding="keep")
    for model in models:
        linear = model.encoder.layer[0].intermediate.dense
        linear.weight = nn.Parameter(
            {
                "sparse": torch.Tensor.to_sparse,
                "negated": torch._neg_view,
                "subclass": lambda x: x.as_subclass(Doubling),
                "transposed": lambda x: x.T.contiguous().T,
            }[form](linear.weight.data),
            requires_grad=False,
        )
    inputs = inputs_for(models[0])
    assert_same(models[1](**inputs)[0], models[0](**inputs)[0])
    assert ("not plain dense memory" in str(heedful.acceleration_report(models[1]))) == (form != "transposed")


@torch.no_grad()
def test_weights_mapped_from_a_checkpoint_run_fused_though_they_are_not_aligned(fused_layers, monkeypatch):
    monkeypatch.setattr(stack, "kernels_are_faster", lambda *sizes: True)
    original, fast = pair(ENCODERS["bert"], padding="keep")
    for weight in fast.parameters():
        moved = torch.frombuffer(bytearray(2 + weight.nbytes), dtype=weight.dtype, offset=2)
        weight.data = moved.view_as(weight).copy_(weight)
    inputs = inputs_for(original)
    assert_same(fast(**inputs)[0], original(**inputs)[0])
    assert len(fused_layers) == 2


def test_the_report_says_when_the_implementation_has_been_changed_since():
    _, fast = pair(GENERATORS["llama"])
    fast.set_attn_implementation("eager")
    assert "since been set to 'eager'" in reasons(fast)
    assert "" in heedful.acceleration_report(heedful.accelerate(fast)).changed


def test_a_layer_with_extra_keys_does_not_share_a_plain_layers_trial():
    x, original = torch.randn(2, 9, 32), encoder_layer(dropout=0.0)
    heedful.accelerate(copy.deepcopy(original))(x)
    original.self_attn = nn.MultiheadAttention(32, 4, add_bias_kv=True, batch_first=True)
    assert_same(heedful.accelerate(copy.deepcopy(original))(x), original(x))


def test_a_recording_may_fall_inside_a_checkpoint():
    models, x = pair(encoder_layer, padding="skip"), torch.randn(2, 9, 32, requires_grad=True)
    padding = torch.arange(9) > torch.tensor([[8], [3]])
    outputs = (torch.utils.checkpoint.checkpoint(model, x, None, padding, use_reentrant=False) for model in models)
    losses = (out[~padding].sin().sum() for out in outputs)
    assert_same(*(torch.autograd.grad(loss, x)[0] for loss in losses))


class Whole(nn.Module):
    """With every kind of module that `accelerate` changes."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = ENCODERS["bert"](), GENERATORS["llama"]().model
        self.layer, self.direct = nn.TransformerEncoderLayer(36, 3, 48, batch_first=True), Direct()

    def forward(self, input_ids, attention_mask):
        x = self.encoder(input_ids, attention_mask)[0]
        x = self.decoder(inputs_embeds=x, attention_mask=attention_mask, use_cache=False)[0]
        return self.direct(self.layer(x)[:, None])


def by_onnx(dynamo):
    def run(model, example, inputs):
        file = io.BytesIO()
        if dynamo:
            file.write(torch.onnx.export(model, example, verbose=False).model_proto.SerializeToString())
        else:
            torch.onnx.export(model, example, file, dynamo=False)
        session = onnxruntime.InferenceSession(file.getvalue())
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


TRACERS = {
    "jit.trace": lambda model, example, inputs: torch.jit.trace(model, example)(*inputs),
    "export": lambda model, example, inputs: torch.export.export(model, example).module()(*inputs),
    "strict export": lambda model, example, inputs: torch.export.export(model, example, strict=True).module()(*inputs),
    "onnx": by_onnx(dynamo=False),
    "onnx by export": by_onnx(dynamo=True),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_the_models_own_code(tracer, kernels):
    original, fast = pair(Whole, padding="keep")
    example, inputs = (tuple(inputs_for(original.encoder, batch=2, length=9).values()) for _ in range(2))
    traced = TRACERS[tracer]
    found = traced(fast, example, inputs)
    assert_same(found, original(*inputs))
    assert tracer == "jit.trace" or not kernels  # jit.trace checks its trace against an ordinary call


def test_operator_counts_are_as_before():
    counts, models = [], pair(Whole)
    for model in models:
        with FlopCounterMode(display=False) as counter:
            model(**inputs_for(model.encoder))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_torchscript_and_fx(convert):
    (original, fast), x = pair(lambda: nn.Sequential(encoder_layer(), encoder_layer())), torch.randn(2, 9, 32)
    assert_same(convert(fast)(x), original(x))
    assert_same(fast(x), original(x))


@pytest.mark.one_in(3)
@OWN
def test_a_whole_model_compiles(own, kernels):
    original = build(Whole)
    for part in original.encoder, original.decoder:
        part.set_attn_implementation(own)
    fast, inputs = heedful.accelerate(copy.deepcopy(original)), inputs_for(original.encoder)
    assert_same(torch.compile(fast, fullgraph=True, backend="eager")(**inputs), original(**inputs))
    assert kernels.count("attention_forward") == (6 if own == "sdpa" else 2)


class Processor:
    def __call__(self, module, x):
        return functional.scaled_dot_product_attention(x, x, module.to_v(x))


class ProcessedAttention(nn.Module):
    """Built as diffusers' is."""

    def __init__(self, processor):
        super().__init__()
        self.to_v, self.processor = nn.Linear(8, 8), processor

    def forward(self, x):
        return self.processor(self, x)


def test_a_processors_sdpa_runs_on_heedful(kernels):
    (original, fast), x = pair(lambda: ProcessedAttention(Processor())), torch.randn(2, 3, 20, 8)
    assert_same(fast(x), original(x))
    assert kernels
    assert reasons(ProcessedAttention(lambda module, x: x)) == "heedful found no call of SDPA in its code"


@torch.no_grad()
def test_the_report_says_what_runs_fused_and_what_does_not():
    _, fast = pair(ENCODERS["bert"])
    inputs = inputs_for(fast)
    assert heedful.acceleration_report(fast).fused_share is None
    for dtype in torch.float32, torch.bfloat16:
        fast.to(dtype)(**inputs)
        assert "changed encoder.layer.* (2): runs fused, and skips padding" in str(heedful.acceleration_report(fast))
        assert "100% of the layers' weights ran fused" in str(heedful.acceleration_report(fast))
    fast.double()(**inputs)
    assert "float64" in reasons(fast)
    torch.ao.quantization.quantize_dynamic(fast.float(), {nn.Linear}, inplace=True)(**inputs)
    assert heedful.acceleration_report(fast).fused_share in (None, 0)

    _, fast = pair(lambda: hf.DebertaModel(hf.DebertaConfig(**TEXT)))
    fast(**inputs)
    report = heedful.acceleration_report(fast)
    assert "DisentangledSelfAttention.forward (modeling_deberta.py:" in report.left["encoder.layer.0"]
    assert report.fused_share < 1


class CheckpointsALambda(nn.Module):
    def forward(self, q, v, reentrant):
        attend = lambda q, v: functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5)  # noqa: E731
        return torch.utils.checkpoint.checkpoint(attend, q, v, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_forward_repeats_the_same_dropout(reentrant):
    (q, upstream), v = torch.randn(2, 1, 2, 30, 8), torch.randn(1, 2, 30, 8, requires_grad=True)
    out = heedful.accelerate(CheckpointsALambda())(q, v, reentrant)
    out.backward(upstream)
    assert_same((v.grad * v).sum(), (upstream * out).sum())  # the output is linear in v


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_checkpointing_while_the_config_asks_for_weights(family):
    gradients, models = [], pair((ENCODERS | GENERATORS)[family], "eager")
    inputs = inputs_for(models[0])
    for model in models:
        model.config.output_attentions = True
        model.activation_checkpointing_enable()
        torch.manual_seed(1)
        model.train()(**inputs)[0].sin().sum().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_same(*gradients)


class ReadsItsWeights(modeling_llama.LlamaAttention):
    def forward(self, *arguments, **keywords):
        out, weights = super().forward(*arguments, **keywords)
        return out * weights.amax(), weights


def halved_attention(module, query, key, value, mask, **keywords):
    return modeling_llama.eager_attention_forward(module, query, key, value / 2, mask, **keywords)


def forward_with_halved_attention(self, hidden_states, attention_mask, **_):
    q, k, v = (
        p(hidden_states).unflatten(-1, (-1, 12)).transpose(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj)
    )
    attend = modeling_llama.ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, halved_attention)
    out, weights = attend(self, q, k, v, attention_mask, scaling=self.scaling)
    return self.o_proj(out.flatten(2)), weights


@pytest.mark.parametrize("how", ["subclass", "instance"])
def test_a_users_own_forward_in_an_eager_model(how):
    models = pair(GENERATORS["llama"], "eager")
    for model in models:
        attention = model.model.layers[0].self_attn
        if how == "subclass":
            attention.__class__ = ReadsItsWeights
        else:
            attention.forward = types.MethodType(forward_with_halved_attention, attention)
    inputs = inputs_for(models[0])
    assert_same(*(model(**inputs).logits for model in models))


@torch.no_grad()
def test_a_hook_on_the_parent_of_an_eager_attention_gets_its_weights():
    models = pair(ENCODERS["bert"], "eager")
    assert_a_hook_sees_the_same_weights(models, "encoder.layer.0.attention")
    assert "runs fused" in heedful.acceleration_report(models[1]).changed["encoder.layer.1"]


def test_a_class_that_calls_sdpa_may_be_patched_later(monkeypatch):
    fast, x = heedful.accelerate(Direct()), torch.randn(1, 2, 5, 8)
    monkeypatch.setattr(Direct, "forward", lambda self, x: 2 * x)
    assert torch.equal(fast(x), 2 * x)


class StaticAttention(nn.Module):
    @staticmethod
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x[..., :4])

    def forward(self, x):
        return self.attend(x.transpose(1, 2)).view(-1, 5, 4).mul_(2)


def test_sdpa_in_a_static_method_whose_result_is_viewed_and_changed_in_place(kernels):
    x = torch.randn(2, 5, 3, 8, requires_grad=True)
    assert_same(*(torch.autograd.grad(model(x).sin().sum(), x)[0] for model in pair(StaticAttention)))
    assert "attention_backward" in kernels


def test_a_registry_of_classes_gets_no_subclass():
    registry = []

    class Registered(Direct):
        def __init_subclass__(cls):
            registry.append(cls)

    assert "__init_subclass__" in reasons(heedful.accelerate(Registered()))
    assert not registry


@torch.no_grad()
def test_layers_that_differ_in_a_dtype_or_a_flag_do_not_share_a_trial():
    models = [model.bfloat16() for model in pair(ENCODERS["t5"], padding="keep")]
    inputs = inputs_for(models[0])
    models[1](**inputs)
    for model in models:
        for block in model.encoder.block:
            block.layer[1].DenseReluDense.wo.float()
    exact = copy.deepcopy(models[0]).float()(**inputs)[0]
    stock_error, our_error = ((model(**inputs)[0] - exact).abs().max() for model in models)
    assert our_error < 2 * stock_error < 0.2

    x, original = torch.randn(2, 9, 32), encoder_layer().eval()
    heedful.accelerate(encoder_layer(activation="gelu").eval())(x)
    original.activation = functional.gelu  # PyTorch's inference shortcut goes on with ReLU
    assert_same(heedful.accelerate(copy.deepcopy(original))(x), original(x))


def test_restore_gives_back_the_implementation_that_the_user_last_chose():
    def restored(model):
        return repr(heedful.restore(model).config._attn_implementation)

    model = heedful.accelerate(hf.BertForMaskedLM(hf.BertConfig(**TEXT)))
    assert restored(hf.BertModel(copy.deepcopy(model.config))) == "'sdpa'"
    heedful.linearize(model.bert, num_features=4)
    assert restored(model) == "'sdpa'"
    heedful.accelerate(model).set_attn_implementation("eager")
    assert restored(model) == "'eager'"


def test_a_mask_buffer_may_be_refilled_before_backward():
    gradients, models = [], pair(GENERATORS["llama"])
    inputs = inputs_for(models[0])
    for model in models:
        mask = inputs["attention_mask"].bool()
        loss = model(inputs["input_ids"], mask).logits.sin().sum()
        mask.fill_(True)
        gradients += torch.autograd.grad(loss, model.get_input_embeddings().weight)
    assert_same(*gradients)


def _stricter_than_causal():
    return torch.ones(9, 9).triu(1).bool() | torch.ones(9, 9).tril(-3).bool()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {"src_mask": _stricter_than_causal(), "is_causal": True},
        {"src_mask": _stricter_than_causal(), "is_causal": True, "src_key_padding_mask": torch.zeros(2, 9).bool()},
        {"src_mask": torch.ones(9, 9).triu(1)},
        {"src_key_padding_mask": -torch.eye(9)[:2]},
    ],
    ids=["a false hint", "a false hint beside padding", "a bias", "a bias as padding"],
)
def test_pytorchs_layer_gives_what_it_did_where_its_shortcut_departs_from_its_documentation(masks, gradients):
    original, x = build(lambda: nn.TransformerEncoderLayer(32, 4, 50, batch_first=True)), torch.randn(2, 9, 32)
    fast = heedful.accelerate(copy.deepcopy(original))
    with torch.set_grad_enabled(gradients):
        assert_same(fast(x, **masks), original(x, **masks))
        with torch.autocast("cpu", torch.bfloat16):
            assert fast(x).dtype == original(x).dtype
