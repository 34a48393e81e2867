"""What goes to PyTorch's own GPU kernels. Without a GPU, the arguments that they would get are evaluated here."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import transformers
from gpu_bridge import DEVICE
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention as sdpa

import heedful
from heedful._gpu import devices
from heedful._models.running.packing import CAUSAL, WHOLE, Packing
from heedful._ops.attention.native import in_torch, packed
from heedful.hf._mask import describe_mask

REAL = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 0]], dtype=torch.bool, device=DEVICE)


def each_sequence_apart(q, k, v, q_bounds, k_bounds, most_queries, most_keys, *, scale, window_size):
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    assert 0 < q_bounds.diff().min() <= q_bounds.diff().max() <= most_queries
    assert 0 < k_bounds.diff().min() <= k_bounds.diff().max() <= most_keys
    causal, outs = {(-1, -1): False, (-1, 0): True}[window_size], []
    for queries, keys in zip(itertools.pairwise(q_bounds), itertools.pairwise(k_bounds), strict=True):
        rows = [x[slice(*span)].transpose(0, 1) for x, span in ((q, queries), (k, keys), (v, keys))]
        outs.append(sdpa(*rows, scale=scale, is_causal=causal).transpose(0, 1))
    return torch.cat(outs)


@pytest.fixture
def flash(monkeypatch):
    if torch.version.hip:
        pytest.skip("only CUDA's is used")
    kernel = mock.create_autospec(varlen.varlen_attn, side_effect=varlen.varlen_attn)
    if DEVICE == "cpu":
        kernel.side_effect = each_sequence_apart
        monkeypatch.setattr(packed, "_is_built_for", lambda device: True)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    return kernel


@pytest.mark.parametrize(
    ("real", "keeps", "window", "options", "dtype", "is_taken"),
    [
        (REAL, False, WHOLE, {"scale": 0.3, "softcap": None, "dropout": 0.0}, torch.float16, True),
        (REAL, False, CAUSAL, {}, torch.float16, True),
        (REAL, True, WHOLE, {}, torch.float16, True),
        (REAL.flip(1), False, WHOLE, {}, torch.float16, True),
        (REAL, True, CAUSAL, {}, torch.float16, False),
        (REAL & REAL[:, -1:], False, WHOLE, {}, torch.float16, False),  # a sample without keys
        (REAL, False, (1, 1), {}, torch.float16, False),
        (REAL, False, WHOLE, {"softcap": 2.0}, torch.float16, False),
        (REAL, False, WHOLE, {"scale": -0.3}, torch.float16, False),
        (REAL, False, WHOLE, {"backend": "reference"}, torch.float16, False),
        (REAL, False, WHOLE, {}, torch.float32, False),
    ],
)
def test_packed_tokens_go_to_flash(real, keeps, window, options, dtype, is_taken, flash):
    packing, rows = Packing(2, 6, real, False, keeps), torch.randn(3, 2, 6, 2, 16).to(DEVICE, dtype)
    exact = options | {"key_mask": real, "window": window, "layout": "blhd", "backend": "reference"}
    found = packing.attend(*map(packing.pack, rows), window, None, **options)
    torch.testing.assert_close(found, packing.pack(heedful.attention(*rows, **exact)), atol=4e-3, rtol=0)
    assert flash.called == is_taken


def test_training_does_not_go_to_flash(flash):
    packing = Packing(2, 6, REAL, False)
    rows = torch.randn(3, packing.tokens, 2, 16, device=DEVICE, dtype=torch.float16, requires_grad=True)
    assert packing.attend(*rows, WHOLE, None).requires_grad
    assert not flash.called


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
@pytest.mark.parametrize("padding", [{}, {"padding": "skip"}], ids=str)
def test_an_accelerated_encoder_uses_flash(padding, flash):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=9)).to(DEVICE, torch.float16).eval()
    fast, ids = heedful.accelerate(copy.deepcopy(model), **padding), torch.randint(9, REAL.shape, device=DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(fast(ids, REAL)[0][REAL], model(ids, REAL)[0][REAL], atol=1e-2, rtol=0)
    assert flash.called


@pytest.mark.parametrize(("hides", "can_wait"), [(False, True), (True, True), (False, False)])
def test_a_mask_of_ones_is_dropped(hides, can_wait, monkeypatch):
    monkeypatch.setattr(devices, "can_wait_for", lambda device: can_wait)
    rule = describe_mask(REAL | (not hides), batch_size=2, q_length=6, kv_length=6, device=DEVICE)
    assert (rule.options()["key_mask"] is None) == (can_wait and not hides)


@pytest.mark.parametrize(
    ("dtype", "key_mask", "stays_grouped"),
    [(torch.float16, None, True), (torch.float16, REAL, False), (torch.float32, None, False)],
)
def test_sdpa_gets_grouped_heads_only_where_it_fuses_them(dtype, key_mask, stays_grouped):
    q, k, v = (torch.randn(2, heads, 6, 16).to(DEVICE, dtype) for heads in (4, 2, 2))
    expected = heedful.attention(q, k, v, key_mask=key_mask, backend="reference")
    with mock.patch.object(torch.Tensor, "is_cuda", True), mock.patch.object(in_torch, "SDPA", wraps=sdpa) as kernel:
        found = heedful.attention(q, k, v, key_mask=key_mask, backend="native")
    torch.testing.assert_close(found, expected, atol=4e-3, rtol=0)
    assert kernel.call_args.kwargs["enable_gqa"] == stays_grouped
