"""The Performer layer, and the layers that stand in for performer-pytorch's."""

import copy
import itertools
import re

import pytest
import torch
from oracles.linear import formula
from processes import run
from torch.utils.checkpoint import checkpoint

import heedful
from heedful.compat import performer as compat
from heedful.nn import PerformerAttention

RICH = {"causal": True, "kv_heads": 2, "local_heads": 2, "window": (5, 0), "rotary": True, "num_features": 24}


def heads_of(layer, x, source):
    projected = layer.q_proj(x), layer.k_proj(source), layer.v_proj(source)
    return [t.unflatten(-1, (-1, layer.head_dim)).transpose(1, 2) for t in projected]


def test_cross_attention_is_the_formula():
    layer, x, context = PerformerAttention(32, 4, context_dim=12), torch.randn(2, 9, 32), torch.randn(2, 50, 12)
    real = torch.rand(2, 50) < 0.5
    out, _ = formula(*heads_of(layer, x, context), feature_map="favor", projection=layer.projection, key_mask=real)
    torch.testing.assert_close(layer(x, context, key_mask=real), layer.out_proj(out.transpose(1, 2).flatten(2)))


def test_local_heads_and_rotary_positions_are_the_formula():
    layer, x = PerformerAttention(32, 4, **RICH), torch.randn(2, 40, 32)
    q, k, v = heads_of(layer, x, x)
    turn = torch.polar(torch.ones(()), torch.arange(40)[:, None] * 10000 ** -(torch.arange(4) / 4))
    q, k = (torch.view_as_real(torch.complex(*t.chunk(2, -1)) * turn).mT.flatten(-2) for t in (q, k))
    linear, _ = formula(q[:, :2], k[:, :1], v[:, :1], feature_map="favor", projection=layer.projection, causal=True)
    local = heedful.attention(q[:, 2:], k[:, 1:], v[:, 1:], window=(5, 0), backend="reference")
    torch.testing.assert_close(layer(x), layer.out_proj(torch.cat([linear, local], 1).transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("options", [RICH, RICH | {"local_heads": 4}, {"causal": True, "feature_map": "elu"}])
def test_cached_decoding_with_left_padding_and_beams(options):
    layer, x = PerformerAttention(32, 4, **options).eval(), torch.randn(2, 30, 32)
    real, beams = torch.arange(12) >= torch.tensor([[0], [9]]), torch.tensor([1, 1, 0])
    _, state = layer(x[:, :12], key_mask=real, return_state=True)
    state, outputs = {key: value[beams] for key, value in state.items()}, []
    shapes = [value.shape for value in state.values()]
    for token in x[beams, 12:].split(1, 1):
        y, state = layer(token, state=state, return_state=True)
        outputs.append(y)
    expected = torch.cat([layer(x[1:, 9:])[:, 3:], layer(x[:1])[:, 12:]])
    torch.testing.assert_close(torch.cat(outputs, 1)[1:], expected)
    assert [value.shape for value in state.values()] == shapes


@pytest.mark.parametrize("compiled", [False, True])
def test_features_are_redrawn_on_schedule_in_training_only(compiled):
    layer, x = PerformerAttention(16, 2, redraw_interval=2), torch.randn(1, 5, 16)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    outputs = [call(x) for _ in range(5)]
    assert [torch.equal(a, b) for a, b in itertools.pairwise(outputs)] == [True, False, True, False]
    sum(outputs).sum().backward()
    layer.eval()
    assert all(torch.equal(call(x), outputs[-1]) for _ in range(4))


def test_a_state_dict_resumes_the_schedule():
    first, second, x = *(PerformerAttention(16, 2, redraw_interval=3) for _ in range(2)), torch.randn(1, 5, 16)
    first(x)
    second.load_state_dict(first.state_dict())
    assert {"projection", "schedule.calls"} < set(first.state_dict())
    assert all(torch.equal(first(x), second(x)) for _ in range(7))


@pytest.mark.parametrize("way", ["plain", "reentrant", "compiled inside", "compiled outside"])
def test_checkpointing_repeats_each_call_with_its_own_projection(way):
    plain, x = PerformerAttention(16, 2, redraw_interval=2), torch.randn(1, 5, 16, requires_grad=True)
    saving = copy.deepcopy(plain)
    inner = torch.compile(saving, fullgraph=True, backend="aot_eager") if way == "compiled inside" else saving

    def call(y):
        return checkpoint(inner, y, use_reentrant=way == "reentrant")

    outer = torch.compile(call, fullgraph=True) if way == "compiled outside" else call
    for _ in range(2):
        plain(plain(plain(x))).sum().backward()
        outer(outer(outer(x))).sum().backward()
    torch.testing.assert_close(saving.state_dict(), plain.state_dict())
    torch.testing.assert_close(saving.k_proj.weight.grad, plain.k_proj.weight.grad)


def test_no_redraw_happens_under_a_state():
    layer, x = PerformerAttention(16, 2, causal=True, redraw_interval=1), torch.randn(1, 9, 16)
    second = layer(x[:, 5:], state=layer(x[:, :5], return_state=True)[1])
    torch.testing.assert_close(second, layer.eval()(x)[:, 5:])


@pytest.mark.one_in(2)
def test_the_layer_compiles_and_is_built_on_meta():
    with torch.device("meta"):
        layer = PerformerAttention(32, 4, **RICH)
        assert layer(torch.empty(2, 9, 32)).shape == (2, 9, 32)
    layer, x = PerformerAttention(32, 4, **RICH).eval(), torch.randn(2, 9, 32)
    compiled, state = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer(x, return_state=True)[1]
    torch.testing.assert_close(compiled(x, state=state, return_state=True), layer(x, state=state, return_state=True))


@pytest.mark.parametrize(
    ("built", "called", "words"),
    [
        ({"feature_map": "elu", "num_features": 8}, {}, "num_features"),
        ({"local_heads": 5}, {}, "local_heads"),
        ({"local_heads": 1, "kv_heads": 2}, {}, "multiple of 2"),
        ({"window": (3, 3)}, {}, "window"),
        ({"window": (-1, 0), "local_heads": 1}, {}, "window"),
        ({"feature_map": "elu", "seed": 1}, {}, "seed"),
        ({"redraw_interval": 0}, {}, "redraw_interval"),
        ({"rotary": True, "head_dim": 3}, {}, "even head size"),
        ({"rotary": True}, {"context": torch.zeros(1, 5, 32)}, "context"),
        ({}, {"return_state": True}, "causal=True"),
        (RICH, {"state": {}}, "this layer's"),
        (RICH | {"window": (None, 0)}, {"return_state": True}, "left bound"),
    ],
)
def test_bad_arguments(built, called, words):
    with pytest.raises(ValueError, match=words):
        PerformerAttention(32, 4, **built)(torch.zeros(1, 5, 32), **called)


@pytest.fixture
def original(monkeypatch):
    """performer-pytorch, without the epsilon that makes its FAVOR+ another function."""
    from performer_pytorch import performer_pytorch

    monkeypatch.setitem(performer_pytorch.softmax_kernel.__kwdefaults__, "eps", 0.0)
    monkeypatch.setattr(performer_pytorch.causal_linear_attention_noncuda, "__defaults__", (128, 0.0))
    return performer_pytorch


def exchange_weights(ours, theirs):
    ours.feature_epsilon = 0
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict({name: x for name, x in ours.state_dict().items() if "feature_epsilon" not in name})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"generalized_attention": True, "qkv_bias": True},
        {"generalized_attention": True, "kernel_fn": torch.nn.Softplus()},
        {"no_projection": True},
        {"local_heads": 2, "local_window_size": 8},
    ],
)
def test_self_attention_loads_the_originals_weights(options, causal, original):
    theirs, ours = (module.SelfAttention(32, causal, 4, 16, **options) for module in (original, compat))
    exchange_weights(ours, theirs)
    x = torch.randn(2, 37, 32)
    arguments = {"pos_emb": original.FixedPositionalEmbedding(16, 37)(x), "mask": torch.ones(2, 37, dtype=torch.bool)}
    with torch.no_grad():
        torch.testing.assert_close(ours(x, **arguments), theirs(x, **arguments))


@pytest.mark.parametrize("options", [{}, {"no_projection": True}])
def test_cross_attention_leaves_padding_out_altogether(options, original):
    theirs, ours = (module.CrossAttention(32, heads=2, **options) for module in (original, compat))
    exchange_weights(ours, theirs)
    x, context = torch.randn(1, 7, 32), torch.randn(1, 20, 32)
    found = ours(x, context=context, context_mask=torch.arange(20)[None] < 11)
    torch.testing.assert_close(found, theirs(x, context=context[:, :11]))


def test_fast_attention_redraws_and_the_causal_product_is_its_formula():
    layer = compat.FastAttention(16, ortho_scaling=1)
    before = layer.projection_matrix
    layer.redraw_projection_matrix("cpu")
    assert not torch.equal(before, layer.projection_matrix)
    torch.testing.assert_close(layer.projection_matrix.norm(dim=1), torch.full((44,), 4.0))
    q, k, v = torch.randn(3, 2, 2, 50, 8) / 2
    torch.testing.assert_close(compat.causal_dot_product(q, k, v), (q @ k.mT).tril() @ v)


@pytest.mark.one_in(3)
def test_the_example_learns_and_generates():
    finished = run("examples/performer_lm.py", "--steps", "30")
    losses = [float(loss) for loss in re.findall(r"([\d.]+) bits per byte", finished.stdout)]
    assert losses[-1] < 0.6 * losses[0], finished.stderr
    assert len(finished.stdout.split("def read(self")[1]) > 300


STACK = {"num_tokens": 30, "max_seq_len": 40, "dim": 32, "depth": 2, "heads": 4, "dim_head": 8, "local_window_size": 8}
STACKS = [
    {},
    {"reversible": True, "local_attn_heads": (2, 4), "tie_embed": True},
    {"use_scalenorm": True, "shift_tokens": True, "ff_glu": True, "ff_chunks": 3, "rotary_position_emb": False},
    {"use_rezero": True, "cross_attend": True, "rotary_position_emb": False, "axial_position_emb": True},
    {"no_projection": True, "local_attn_heads": 1, "shift_tokens": True, "cross_attend": True, "reversible": True},
]


def stack_inputs(options):
    return torch.randint(30, (2, 32)), {"context": torch.randn(2, 5, 32)} if options.get("cross_attend") else {}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("options", STACKS)
def test_the_language_model_loads_the_originals_weights(options, causal, original):
    theirs, ours = (module.PerformerLM(**STACK, **options, causal=causal) for module in (original, compat))
    exchange_weights(ours, theirs)
    tokens, inputs = stack_inputs(options)
    found, expected = ours(tokens, **inputs), theirs(tokens, **inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    found.sin().mean().backward()
    expected.sin().mean().backward()
    gradients = [{name: x.grad for name, x in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("options", STACKS)
@torch.no_grad()
def test_a_state_continues_the_language_model(options):
    model, (tokens, inputs) = compat.PerformerLM(**STACK, **options, causal=True).eval(), stack_inputs(options)
    mask, state, pieces = torch.arange(32) >= torch.tensor([[0], [2]]), None, []
    for part in torch.arange(32).split([3, 1, 1, 12, 1, 6, 1, 1, 6]):
        logits, state = model(tokens[:, part], mask=mask[:, part], state=state, return_state=True, **inputs)
        pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces, 1), model(tokens, mask=mask, **inputs), rtol=1e-4, atol=1e-4)


def test_generation_reads_each_token_once_and_gives_the_originals_tokens(original):
    from performer_pytorch import AutoregressiveWrapper

    theirs, ours = (module.PerformerLM(**STACK, causal=True, local_attn_heads=2) for module in (original, compat))
    theirs, ours, prompt, read = (
        AutoregressiveWrapper(theirs),
        compat.AutoregressiveWrapper(ours),
        torch.arange(1, 9),
        [],
    )
    exchange_weights(ours, theirs)
    torch.testing.assert_close(ours(prompt[None]), theirs(prompt[None]))
    ours.net.token_emb.register_forward_pre_hook(lambda module, given: read.append(given[0].shape[1]))
    assert torch.equal(*(model.generate(prompt, 35, filter_thres=0.95) for model in (ours, theirs)))
    assert read == [8, *[1] * 32, 40, 40]
    assert ours.net.training


def test_the_stack_redraws_on_its_schedule():
    model = compat.Performer(16, 1, 2, 8, feature_redraw_interval=2)
    attention, drawn = model.net.layers[0][0].fn.fast_attention, []
    for _ in range(4):
        model(torch.randn(1, 5, 16))
        drawn.append(attention.projection_matrix)
    assert [x is drawn[0] for x in drawn] == [True, True, False, False]
