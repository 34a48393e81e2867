"""The stand-ins that are plain PyTorch, under their originals' names, against PyTorch's own layers."""

import importlib
import sys

import pytest
import torch
from processes import run
from torch.nn import functional as F
from torch.testing import assert_close

from heedful import compat


@pytest.fixture
def load(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "natten"]:
        monkeypatch.delitem(sys.modules, name)
    compat.install(force=True)
    yield importlib.import_module
    compat.uninstall()


def randomised(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight)
    return module


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm"])
def test_flash_attns_norms(kind, load):
    ops, norm = load(f"flash_attn.ops.{kind}"), getattr(F, kind)
    (x, other, residual), (weight, bias, layerscale), rowscale = (
        torch.randn(3, 2, 50, 8),
        torch.randn(3, 8),
        torch.rand(2, 50),
    )
    out, total, mask = getattr(ops, f"dropout_add_{kind}")(
        x, residual, weight, bias, 0.25, 1e-3, rowscale, layerscale, True, False, True
    )
    assert 0.65 < mask.float().mean() < 0.85
    assert_close(total, x * rowscale[..., None] * layerscale * mask / 0.75 + residual)
    assert_close(out, norm(total, (8,), weight, eps=1e-3) + bias)
    first, second = getattr(ops, f"dropout_add_{kind}_parallel_residual")(
        x, other, None, weight, None, None, None, 0.0, 1e-3
    )
    assert_close((first, second), (norm(x + other, (8,), weight, eps=1e-3), None))

    layer = (ops.DropoutAddRMSNorm if kind == "rms_norm" else ops.DropoutAddLayerNorm)(
        8, True, 0.5, residual_in_fp32=True
    )
    assert list(layer.state_dict()) == ["weight", "bias"][: 1 + (kind == "layer_norm")]
    assert_close(
        layer.eval()(x.bfloat16()), (norm(x.bfloat16().float(), (8,), eps=1e-5).bfloat16(), x.bfloat16().float())
    )


def test_flash_attns_norms_under_their_newer_names(load):
    ops, (x, other, residual), (weight, bias) = (
        load("flash_attn.ops.triton.layer_norm"),
        torch.randn(3, 2, 50, 8),
        torch.randn(2, 8),
    )
    options = {"dropout_p": 0.25, "prenorm": True, "return_dropout_mask": True}
    first, second, total, mask, other_mask = ops.layer_norm_fn(x, weight, bias, residual, other, bias, **options)
    assert_close(total, (x * mask + other * other_mask) / 0.75 + residual)
    assert_close(
        (first, second), (F.layer_norm(total, (8,), weight, bias, 1e-6), F.layer_norm(total, (8,), bias, eps=1e-6))
    )

    layer = randomised(ops.RMSNorm(8, dropout_p=0.5, zero_centered_weight=True)).eval()
    assert list(layer.state_dict()) == ["weight"]
    assert_close(layer(x, residual, True), (F.rms_norm(x + residual, (8,), layer.weight + 1, 1e-5), x + residual))


def test_flash_attns_dense_layers(load):
    ops, x = load("flash_attn.ops.fused_dense"), torch.randn(3, 8)
    mlp, dense = ops.FusedMLP(8, activation="sqrelu", return_residual=True), ops.FusedDense(8, 5)
    assert_close(mlp(x), (mlp.fc2(mlp.fc1(x).relu() ** 2), x))
    assert (mlp.fc1.out_features, list(dense.state_dict())) == (32, ["weight", "bias"])
    assert_close(dense(x), F.linear(x, dense.weight, dense.bias))
    assert_close(load("flash_attn.ops.activations").swiglu(x, x + 1), x * x.sigmoid() * (x + 1))
    assert_close(
        randomised(norm := load("flash_attn.ops.rms_norm").RMSNorm(8))(x), F.rms_norm(x, (8,), norm.weight, 1e-5)
    )
    with pytest.raises(ValueError, match="tensor parallelism"):
        dense(x, object())


def convolution(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x, (weight.shape[-1] - 1, 0)), weight[:, None], bias, groups=len(weight)))


@pytest.mark.parametrize("is_ring", [False, True])
def test_causal_conv1d(is_ring, load):
    ops, x, weight, bias = load("causal_conv1d"), torch.randn(2, 5, 20), torch.randn(5, 4), torch.randn(5)
    expected = convolution(x, weight, bias)
    first, state = ops.causal_conv1d_fn(x[..., :2], weight, bias, return_final_states=True, activation="silu")
    assert_close(
        torch.cat([first, ops.causal_conv1d_fn(x[..., 2:], weight, bias, None, state, activation="silu")], -1), expected
    )
    packed = ops.causal_conv1d_fn(x, weight, bias, (torch.arange(20) // 9).expand(2, -1), activation="swish")
    assert_close(packed, torch.cat([convolution(part, weight, bias) for part in x.split(9, -1)], -1))

    states, places = torch.zeros(4, 5, 6), torch.tensor([3, 1])
    for start, end in (0, 1), (1, 9), (9, 11), (11, 12):
        lengths = torch.tensor([start, start + 2]) if is_ring else None
        found = ops.causal_conv1d_update(x[..., start:end].squeeze(-1), states, weight, bias, "silu", lengths, places)
        assert_close(found, expected[..., start:end].squeeze(-1))
    assert_close(states[3], x[0, :, 6:12])
    assert not states[::2].any()


def test_flas_modules(load):
    modules, (x, g, residual) = load("fla.modules"), torch.randn(3, 2, 9, 6)
    norm, gated = (
        randomised(modules.RMSNorm(6, bias=True)),
        randomised(modules.FusedRMSNormGated(6, activation="sigmoid")),
    )
    assert_close(norm(x, residual, True), (F.rms_norm(x + residual, (6,), norm.weight, 1e-5) + norm.bias, x + residual))
    assert_close(gated(x, g), F.rms_norm(x, (6,), gated.weight, 1e-5) * g.sigmoid())
    assert list(gated.state_dict()) == ["weight"]

    short = modules.ShortConvolution(6, 4, bias=True)
    expected = convolution(x.mT, short.weight[:, 0], short.bias).mT
    out, cache = short(x[:, :8], output_final_state=True)
    assert_close((out, cache), (expected[:, :8], x[:, 4:8].mT))
    with torch.no_grad():
        assert_close(short(x[:, 8:], residual[:, 8:], cache=cache), (expected[:, 8:] + residual[:, 8:], None))
    packed = short(x.view(1, 18, 6), cu_seqlens=torch.tensor([0, 9, 18]), output_final_state=True)
    assert_close(packed, (expected.reshape(1, 18, 6), cache))


def test_fused_chunk_gla_takes_either_layout_or_asks(load):
    ops, (q, k, v), g = load("fla.ops.gla"), torch.randn(3, 1, 40, 2, 8), -torch.rand(1, 40, 2, 8)
    expected = ops.chunk_gla(q, k, v, g)[0]
    assert_close(ops.fused_chunk_gla(q, k, v, g)[0], expected)
    assert_close(ops.fused_chunk_gla(*(x.transpose(1, 2) for x in (q, k, v, g)))[0], expected.transpose(1, 2))
    with pytest.raises(ValueError, match="head_first"):
        ops.fused_chunk_gla(*(x[:, :1] for x in (q, k, v, g)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_fused", [False, True])
def test_nattens_flops(is_fused, load):
    natten = load("natten.functional")

    class Attention(torch.nn.Module):
        def forward(self, x):
            return natten.na2d(x, x, x, 3) if is_fused else natten.na2d_av(natten.na2d_qk(x, x, 3).softmax(-1), x, 3)

    pairs = 6**3 * 9
    assert load("natten.flops").get_flops(Attention(), torch.randn(1, 6, 6, 6, 8), True) == pairs * (16 + is_fused)


@pytest.mark.one_in(3)
def test_run_trains_pytorchs_flex_attention_on_a_cpu(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

q = torch.randn(1, 2, 200, 16, requires_grad=True)
mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 200, 200, device="cpu")
expected = torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum(), q)
for attend in flex_attention, torch.compile(flex_attention, backend="aot_eager"):
    found = torch.autograd.grad(attend(q, q, q, block_mask=mask).sum(), q)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
q = q.detach()
print("finite", bool(flex_attention(q, q, q, lambda s, b, h, i, j: s + torch.lgamma(1.0 + i)).isfinite().all()))
""")
    finished = run("-m", "heedful", "run", str(script))
    assert "finite True" in finished.stdout, finished.stderr
