import copy
import pickle

import pytest
import torch
from oracles.attention import formula
from torch.nn.functional import normalize
from torch.testing import assert_close

from heedful.nn import Attention, CosineAttention


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("context_dim", [None, 32, 20])
def test_it_loads_multihead_attention_and_agrees_with_it(context_dim, bias):
    theirs = torch.nn.MultiheadAttention(32, 4, bias=bias, kdim=context_dim, vdim=context_dim, batch_first=True)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    ours = Attention(32, 4, context_dim=context_dim, bias=bias)
    saved = torch.nn.Sequential(theirs).state_dict()
    names = list(saved)
    torch.nn.Sequential(ours).load_state_dict(saved)
    assert list(saved) == names

    x = torch.randn(3, 11, 32, requires_grad=True)
    context = context_dim and torch.randn(3, 17, context_dim)
    source = x if context is None else context
    real = torch.arange(source.shape[1]) < torch.tensor([[11], [4], [9]])
    found, expected = ours(x, context, key_mask=real), theirs(x, source, source, key_padding_mask=~real)[0]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)))


def test_weights_that_it_cannot_use_are_refused():
    with pytest.raises(RuntimeError, match="bias_k"):
        Attention(32, 4).load_state_dict(torch.nn.MultiheadAttention(32, 4, add_bias_kv=True).state_dict())


@pytest.mark.parametrize("layer_type", [Attention, CosineAttention])
def test_grouped_heads_and_a_learned_scale(layer_type):
    layer = layer_type(30, 4, kv_heads=2, head_dim=8, causal=True, window=(5, None), scale=2.0, learn_scale=True)
    x, bias = torch.randn(2, 13, 30), torch.randn(13, 13)
    q, k, v = (p(x).unflatten(-1, (-1, 8)).transpose(1, 2) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    if layer_type is CosineAttention:
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    out, lse = formula(q, k, v, window=(5, 0), scale=layer.log_scale.exp(), bias=bias)
    found, expected = layer(x, bias=bias), layer.out_proj(out.transpose(1, 2).flatten(2))
    assert_close(layer.log_scale.exp(), torch.full((4,), 2.0))
    assert_close(found, expected)
    assert_close(layer(x, bias=bias, return_lse=True)[1], lse)
    assert_close(*(torch.autograd.grad(y.sin().sum(), layer.log_scale) for y in (found, expected)))


def test_dropout_only_in_training():
    layer, x = Attention(16, 2, dropout=0.5), torch.randn(9, 16)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x, dropout=0.0))


def test_the_saved_form():
    layer, x = CosineAttention(16, 2), torch.randn(2, 9, 16)
    projections = {f"{name}_proj.{kind}" for name in ("q", "k", "v", "out") for kind in ("weight", "bias")}
    assert set(layer.state_dict()) == projections | {"log_scale"}
    loaded = CosineAttention(16, 2)
    loaded.load_state_dict(layer.state_dict())
    for twin in loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(twin(x), layer(x))


def test_it_compiles_and_trains_under_autocast():
    layer, x = CosineAttention(16, 2, causal=True), torch.randn(2, 9, 16)
    assert_close(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x), layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        layer(x).sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Attention(30, 4), "heads must divide dim"),
        (lambda: Attention(32, 4, kv_heads=3), "kv_heads must divide heads"),
        (lambda: Attention(32, 0), "heads must be a positive integer"),
        (lambda: Attention(32, 4, dropout=2), "dropout must be"),
        (lambda: CosineAttention(32, 4, scale=0), "must start positive"),
        (lambda: Attention(32, 4)(torch.zeros(2, 5, 31)), r"x must be \(\*batch, length, 32\)"),
        (lambda: Attention(32, 4)(torch.zeros(2, 5, 32), torch.zeros(2, 5, 8)), "context must be"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
