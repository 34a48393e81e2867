"""`heedful.profile`. Each finding has a model that provokes it, and one that must not."""

import copy
import dataclasses
import functools
import json
import random
import re

import numpy as np
import pytest
import torch
import transformers
from tiny_models import ENCODERS, build
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import heedful
from heedful._tools.diagnose import timing
from heedful._tools.diagnose.profile.findings import RULES
from heedful._tools.diagnose.profile.measurements import AS_IT_IS, HalfPrecision, Option
from heedful._tools.diagnose.profile.report import Report

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # another test may have the other core
    yield
    torch.set_num_threads(threads)


class Block(nn.Module):
    def __init__(self, attend=sdpa, dim=32, heads=4, hidden=0):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.heads, self.qkv, self.out = attend, heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, hidden), nn.Linear(hidden, dim)) if hidden else nn.Identity()

    def forward(self, x, attention_mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.mlp(self.out(self.attend(q, k, v).transpose(1, 2).flatten(2)))


def written_out(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def favor(q, k, v):
    return heedful.linear_attention(q, k, v, feature_map="favor", projection=heedful.random_projection(512, 8))


def gathered(q, k, v):
    """Neighborhoods as people write them by hand."""
    index = (torch.arange(q.shape[-2])[:, None] + torch.arange(-24, 25)).clamp(0, q.shape[-2] - 1)
    return ((q[..., None, :] @ k[:, :, index].mT).softmax(-1) @ v[:, :, index])[..., 0, :]


def gpt2(**config):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "eos_token_id": 0, "bos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, pad_token_id=0, **config))


def pair(old, new, length, **options):
    return heedful.profile(Block(old), torch.randn(1, length, 32), candidate=Block(new), **options)


def padded_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    return heedful.profile(
        model, (torch.randn(4, 20, 32), None, torch.arange(20) >= torch.tensor([[20], [5], [5], [10]]))
    )


def with_bias(q, k, v):
    return sdpa(q, k, v, (q[..., :1] + k[..., 0][..., None, :]))


SCENES = {
    "long": lambda: pair(written_out, heedful.attention, 2048),
    "wide": lambda: heedful.profile(
        Block(dim=256, hidden=8192), {"x": torch.randn(8, 32, 256), "attention_mask": torch.ones(8, 32)}
    ),
    "tiny": lambda: pair(sdpa, sdpa, 4),
    "padded": padded_encoder,
    "dropout": lambda: pair(functools.partial(sdpa, dropout_p=0.1), sdpa, 100, train=True),
    "bias": lambda: pair(with_bias, with_bias, 100, train=True),
    "training": lambda: pair(sdpa, heedful.attention, 1024, train=True),
    "gathers": lambda: pair(gathered, gathered, 1024),
    "short linear": lambda: pair(sdpa, favor, 64),
    "long linear": lambda: pair(heedful.attention, heedful.linear_attention, 2048),
    "no cache": lambda: heedful.profile(gpt2(use_cache=False), torch.ones(1, 5, dtype=torch.long), generate=4),
    "cache": lambda: heedful.profile(gpt2(), {"input_ids": torch.ones(1, 5, dtype=torch.long)}, generate=4),
    "no attention": lambda: heedful.profile(nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), torch.randn(2, 3, 8)),
}


@functools.cache
def report_of(scene):
    return SCENES[scene]()


def messages(report):
    return {finding.code: finding.message for finding in report.findings}


EXPECTED = [
    ("attention-small-share", "wide", "long", r"Attention is \d% .* more than 1\.\d\dx"),
    ("overhead-bound", "tiny", "wide", r"\d+% of the baseline's .* operators"),
    ("no-change", "tiny", "padded", "flash_attention_for_cpu"),
    ("padding-waste", "padded", "wide", r"50% of the tokens are padding \(40 of 80\)\. Both skip"),
    ("quadratic-fallback", "dropout", "training", r"baseline stores .* 160 kB .* dropout is 0\.1.* candidate is free"),
    ("quadratic-fallback", "bias", "tiny", "Like the baseline, the candidate .* its bias takes a gradient"),
    ("quadratic-fallback", "long", "padded", "67 MB .* how its attention is written"),
    ("memory-elsewhere", "wide", "long", r"weights 18 MB.* activations"),
    ("layout-copies", "gathers", "long", r"on copies around attention \(index"),
    ("below-break-even", "short linear", "long linear", r"At 64 tokens .* turns at about [\d,]+ tokens"),
    ("no-cache", "no cache", "cache", "5, then 6, up to 8 queries, 21 token passes where a cache needs 3"),
    ("outputs-differ", "short linear", "padded", "output differs by up to"),
    ("no-attention", "no attention", "gathers", "None of the baseline's"),
]


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("code", "provoking", "innocent", "words"), EXPECTED, ids=lambda x: x[:22])
def test_finding(code, provoking, innocent, words):
    assert re.search(words, messages(report_of(provoking))[code])
    assert code not in messages(report_of(innocent))


def with_changes(scene, **changes):
    return Report(dataclasses.replace(report_of(scene)._found, **changes))


def test_attention_in_int8_is_tried_on_long_contexts_and_advised_if_it_gains():
    report = heedful.profile(Block(dim=128, heads=2), torch.randn(1, 1500, 128))
    tried = report._found.int8_attention
    assert 0 < tried.difference < 0.05
    assert report_of("wide")._found.int8_attention is report_of("training")._found.int8_attention is None
    gains, loses = (with_changes("long", int8_attention=dataclasses.replace(tried, speedup=x)) for x in (1.5, 1.02))
    assert 'attention="int8") makes it 1.50x' in messages(gains)["int8-attention"]
    assert "int8-attention" not in messages(loses)


def test_within_noise():
    def with_times(*samples):
        found = report_of("long")._found
        sides = {
            name: dataclasses.replace(side, samples=x)
            for (name, side), x in zip(found.sides.items(), samples, strict=True)
        }
        return with_changes("long", **sides)

    noisy, steady = (
        with_times((1.0,) * 5, (0.7, 0.8, 0.8, 0.9, 1.25)),
        with_times((1.0,) * 5, (0.7, 0.8, 0.8, 0.9, 0.9)),
    )
    assert "1.25x cannot be told from none: the rounds range from 0.80x to 1.43x" in messages(noisy)["within-noise"]
    assert noisy.verdict.startswith("The candidate is not measurably faster")
    assert "within-noise" not in messages(steady)
    assert steady.verdict == "The candidate is 1.25x as fast (1.11 to 1.43), with the same outputs."
    assert with_times((1.0,) * 5, (2.0,) * 5).verdict.startswith("The candidate is slower, at 0.50x")


def test_slow_dtype():
    """Whether a dtype is slow depends on the host, so the probe's figure is replaced."""
    probe = heedful.profile(Block().half(), torch.randn(1, 8, 32).half())._found.half_precision
    assert (probe.dtype, probe.slowdown > 0, report_of("wide")._found.half_precision) == ("float16", True, None)
    slow, fast = (with_changes("wide", half_precision=HalfPrecision("float16", slowdown)) for slowdown in (4.0, 0.5))
    assert "4.0 times as long in float16" in messages(slow)["slow-dtype"]
    assert "slow-dtype" not in messages(fast)


def test_every_code_has_a_test():
    tested_apart = {"within-noise", "slow-dtype", "faster-option", "missed-fast-path", "int8-attention", "linearized"}
    assert {code for code, *_ in EXPECTED} | tested_apart == set(RULES)


@pytest.mark.parametrize(
    ("scene", "side", "kernel", "shape", "count"),
    [
        ("long", "baseline", "matmul, softmax, matmul", [1, 4, 2048, 8], 1),
        ("long", "candidate", "heedful::attention", [1, 4, 2048, 8], 1),
        ("padded", "baseline", "aten::_native_multi_head_attention", [4, 4, 20, 8], 2),
        ("padded", "candidate", "heedful::attention", [4, 4, 20, 8], 2),
        ("dropout", "baseline", "aten::_scaled_dot_product_attention_math", [1, 4, 100, 8], 1),
        ("short linear", "candidate", "heedful::linear_attention", [1, 4, 64, 8], 1),
    ],
)
def test_each_call_has_its_shape_and_its_real_kernel(scene, side, kernel, shape, count):
    (calls,) = report_of(scene).to_dict()[side]["calls"]
    assert (calls["kernel"], calls["q_shape"], calls["keys"], calls["count"]) == (kernel, shape, shape[-2], count)


def test_heedfuls_own_fallback_and_another_librarys_performer_are_recognised():
    from performer_pytorch import FastAttention

    inputs = torch.randn(1, 32, 32).double()
    report = heedful.profile(Block(heedful.attention).double(), inputs, candidate=Block(FastAttention(8, 256)).double())
    assert (
        "heedful::attention_reference, because the CPU kernels do not compute" in messages(report)["quadratic-fallback"]
    )
    assert [calls["path"] for calls in report.to_dict()["candidate"]["calls"]] == ["linear"]
    assert report.to_dict()["break_even"]["length"] == 32


def test_memory_is_counted_by_what_holds_it():
    old, new = (report_of("long").to_dict()[side]["memory"] for side in ("baseline", "candidate"))
    scores, rows = 4 * 2048**2 * 4, 2048 * 32 * 4
    assert (old["weights"], old["inputs"]) == (4 * 33 * 32 * 4, rows)
    assert old["activations"] == pytest.approx(3 * rows, abs=64)  # and a scalar or two
    assert old["attention"] == pytest.approx(2 * scores, abs=64)
    assert new["attention"] + new["activations"] <= 6 * rows
    memory = heedful.profile(Block(hidden=4096), torch.randn(1, 2, 32), train=True).to_dict()["baseline"]["memory"]
    assert memory["gradients"] == pytest.approx(memory["weights"], rel=0.02)


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_the_backward_pass_counts_towards_its_attention(side):
    found = report_of("training").to_dict()[side]
    assert sum(found["time"].values()) == pytest.approx(found["seconds"])
    assert found["calls"][0]["seconds"] == pytest.approx(found["time"]["attention"])
    assert found["time"]["attention"] > 2 * found["time"]["matrix_products"]


@pytest.mark.parametrize("train", [False, True])
def test_the_callers_things_are_left_as_they_were(train):
    class Meddler(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.norm, self.block = nn.Embedding(9, 32, max_norm=1), nn.BatchNorm1d(5), Block()

        def forward(self, ids, x):
            return self.block(
                self.norm(self.embedding(ids) + x.add_(random.random() + np.random.rand() + torch.rand(1)))
            )

    def everything():
        states = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()[1]
        return copy.deepcopy((model.state_dict(), [x.grad for x in model.parameters()], inputs, states))

    model, inputs = Meddler(), (torch.randint(9, (2, 5)), torch.randn(2, 5, 32))
    model.norm.eval()
    model.block.out.weight.grad = torch.ones(32, 32)
    before = everything()
    with torch.inference_mode():
        heedful.profile(model, inputs, train=train)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert (model.training, model.norm.training, heedful.acceleration_report(model).changed) == (True, False, {})


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (lambda x: x + 1e-6, None),
        (lambda x: x * 1.1, "differs by up to 1.0e-01"),
        (lambda x: x[:1], "has the shape"),
        (lambda x: x / 0, "NaN or infinite"),
        (lambda x: (x, x), "returns 2 tensors, not 1"),
    ],
)
def test_ways_in_which_outputs_differ(new, words):
    candidate = type("Candidate", (nn.Module,), {"forward": lambda _, x: new(x)})()
    message = messages(heedful.profile(nn.Identity(), torch.randn(2, 3), candidate=candidate)).get("outputs-differ")
    assert message is None if words is None else words in message


def test_every_form_leads_with_the_verdict_and_keeps_a_name_as_text():
    report = Report(report_of("wide")._found, title="<script>[bold]:smile:\x1b[2J&")
    text, page, data = str(report), report.to_html(), report.to_dict()
    assert text.splitlines()[0] == data["verdict"] == report.verdict
    assert r"<script>[bold]:smile:\x1b[2J&" in text
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|\x1b|https?:|src=", page)
    assert report._repr_html_().strip() in page
    assert all(finding.code in text and finding.code in page for finding in report.findings)
    assert json.loads(json.dumps(data, allow_nan=False)) == data


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": sdpa}, TypeError, "model must be a torch.nn.Module"),
        ({"candidate": "fast"}, TypeError, "candidate must be a torch.nn.Module"),
        ({"inputs": np.zeros(3)}, TypeError, "inputs must be a tensor, a tuple"),
        ({"inputs": torch.zeros(1, 4, 7)}, ValueError, r"the model rejects its inputs, \(1, 4, 7\)"),
        ({"candidate": Block(dim=16)}, ValueError, "the candidate rejects"),
        ({"model": Block(lambda *_: torch.empty(2**50))}, MemoryError, "does not fit in memory"),
        ({"model": Block().requires_grad_(False), "train": True}, ValueError, "trainable"),
        ({"generate": 3}, ValueError, "generate method"),
        ({"generate": 3, "train": True}, ValueError, "exclude"),
        ({"model": Block().to("meta")}, ValueError, "meta"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        heedful.profile(**{"model": Block(), "inputs": torch.zeros(1, 4, 32)} | arguments)


@pytest.mark.parametrize(
    ("gains", "length"), [([0.5, 2, 4], 140), ([2, 0.5, 2], 280), ([2, 3, 4], 100), ([2, 3, 0.9], None)]
)
def test_the_break_even_is_where_the_gain_last_passes_one(gains, length):
    assert timing.crossing([100, 200, 400], gains) == length


def test_exploring_lists_lines_of_code_that_give_the_stated_differences():
    model, x = Block(dim=64, hidden=64).eval(), torch.randn(2, 20, 64)
    report = heedful.profile(model, x, explore=True)
    options, expected = report.to_dict()["options"], model(x)
    assert len(options) == 5
    assert [option["speedup"] for option in options] == sorted((option["speedup"] for option in options), reverse=True)
    for option in options:
        changed = eval(option["code"], {"heedful": heedful, "model": copy.deepcopy(model)})
        with torch.no_grad():
            found = (changed(x.to(changed.qkv.weight.dtype)) - expected).abs().max() / expected.abs().max()
        assert option["difference"] == pytest.approx(float(found), rel=0.01, abs=1e-6)
        assert option["code"] in str(report)
    assert model.qkv.weight.dtype == torch.float32
    assert "speed-up" in report.to_html()


def test_an_option_that_fails_is_named_and_training_has_no_int8():
    def float32_only(q, k, v):
        return sdpa(q, k, v) @ torch.eye(8)

    report = heedful.profile(Block(float32_only), torch.randn(1, 9, 32), train=True, explore=True)
    assert {option["code"] for option in report.to_dict()["options"]} == {AS_IT_IS, "heedful.accelerate(model)"}
    assert re.search(r"bfloat16\(\)\).* did not run: RuntimeError", str(report))


def test_a_faster_option_is_a_finding():
    found = report_of("wide")._found
    for speedup, is_reported in (2 * max(found.speedup, 1), True), (found.speedup, False):
        report = Report(dataclasses.replace(found, options=(Option("faster(model)", speedup, 0.01, 1.0),)))
        assert ("faster(model)" in messages(report).get("faster-option", "")) == is_reported


@pytest.mark.parametrize(
    ("changes", "remedies"),
    [
        ({}, {"int8", "bfloat16"}),
        ({"task": "generation", "batch": 1, "has_fast_bfloat16": False}, {"int8", "several prompts"}),
        ({"task": "training", "tokens": 10, "padded_tokens": 5}, {"bfloat16", "skip padding"}),
        ({"device": "cuda", "has_fast_bfloat16": False}, {"smaller model"}),
    ],
)
def test_advice_names_only_the_remedies_that_apply(changes, remedies):
    found = dataclasses.replace(report_of("wide")._found, **{"has_fast_bfloat16": True} | changes)
    advice = messages(Report(found))["attention-small-share"]
    assert {
        x for x in ("int8", "bfloat16", "several prompts", "skip padding", "smaller model") if x in advice
    } == remedies


@pytest.mark.one_in(3)
def test_generation_has_its_phases_and_the_layers_that_missed_the_fast_path():
    model = gpt2()
    model.transformer.h[0].mlp.register_forward_hook(lambda *given: None)
    report = heedful.profile(model, torch.ones(1, 5, dtype=torch.long), generate=40)
    assert (
        "transformer.h.0: it ran its own code, because it has a module with hooks"
        in messages(report)["missed-fast-path"]
    )
    assert "missed-fast-path" not in messages(report_of("cache"))
    phases = report.to_dict()["baseline"]["phases"]
    assert phases["weight_bytes"] == 4 * (12 * 16 * 16 + 50 * 16)
    assert min(phases.values()) > 0
    assert "bandwidth limit" in str(report)


@pytest.mark.one_in(3)
@pytest.mark.pretrained
def test_sentence_transformers_models_take_texts_or_their_features():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    encoder, texts = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"), ["Hello", "A rather longer text."]
    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    for model, inputs in (encoder, texts), (encoder, encoder.tokenize(texts)), (ranker, [texts, texts[::-1]]):
        report = heedful.profile(model, inputs)
        assert 0 < report.to_dict()["difference"]["relative"] < 1e-4
    with pytest.raises(ValueError, match="neither trains nor generates"):
        heedful.profile(encoder, texts, train=True)


def padded_bert():
    mask = (torch.arange(40) < torch.tensor([[40], [10]])).long()
    return build(ENCODERS["bert"]), {"input_ids": torch.randint(3, 98, (2, 40)), "attention_mask": mask}


def test_it_measures_what_skipping_the_padding_would_gain():
    report = heedful.profile(*padded_bert())
    (message,) = [finding.message for finding in report.findings if finding.code == "padding-waste"]
    assert f'padding="skip") gives {report.to_dict()["skipping_speedup"]:.2f}x in place of' in message
    assert "with the same outputs" in report.verdict


def test_outputs_that_differ_only_at_the_padding_are_not_called_the_same():
    model, inputs = padded_bert()
    report = heedful.profile(model, inputs, candidate=heedful.accelerate(copy.deepcopy(model), padding="skip"))
    assert "changes the outputs at the padding" in report.verdict
    assert report.findings[0].code == "outputs-differ"
    assert report.to_dict()["skipping_speedup"] is None
