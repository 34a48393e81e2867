import math

import pytest
import torch
from oracle import formula
from torch.testing import assert_close

from heedful.compat import flash_attn as flash


def dense(q, k, v, **options):
    out, lse = formula(*(x.transpose(-2, -3) for x in (q, k, v)), **options)
    return out.transpose(-2, -3), lse


def test_dense_forms():
    qkv, slopes = torch.randn(2, 12, 3, 4, 8), torch.rand(4)
    q, k, v = qkv.unbind(2)
    arguments = 0.0, 0.4, True, (3, -1), 6.0, slopes
    options = {"scale": 0.4, "causal": True, "window": (3, None), "softcap": 6.0, "alibi": slopes}
    assert_close(flash.flash_attn_qkvpacked_func(qkv, *arguments), dense(q, k, v, **options)[0])
    out, lse, _ = flash.flash_attn_kvpacked_func(q[:, :5], qkv[:, :, 1:, :2], *arguments, return_attn_probs=True)
    assert_close((out, lse), dense(q[:, :5], k[:, :, :2], v[:, :, :2], **options))
    assert_close(flash.flash_attn_func(q, k, v), dense(q, k, v)[0])


def test_packed_forms():
    qkv, cu = torch.randn(12, 3, 4, 8), torch.tensor([0, 5, 12], dtype=torch.int32)
    expected = torch.cat([dense(*part.unbind(1), causal=True)[0] for part in (qkv[:5], qkv[5:])])
    assert_close(flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 7, causal=True), expected)
    assert_close(flash.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], cu, cu, 7, 7, causal=True), expected)
    assert_close(flash.flash_attn_varlen_func(*qkv.unbind(1), cu, cu, 7, 7, 0.0, None, True), expected)


def turned(x, angles, interleaved):
    """Rotary positions as complex multiplication, on the first four of the eight features."""
    order = [0, 1, 2, 3] if interleaved else [0, 2, 1, 3]
    pairs = torch.view_as_complex(x[..., order].unflatten(-1, (2, 2)).contiguous())
    return torch.cat([torch.view_as_real(pairs * (1j * angles[:, None]).exp()).flatten(-2)[..., order], x[..., 4:]], -1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [None, False, True])
@pytest.mark.parametrize("storage", ["plain", "left-padded", "indexed", "paged"])
def test_kvcache_appends_and_attends(storage, interleaved, causal):
    filled, angles = torch.tensor([3, 9], dtype=torch.int32), torch.randn(16, 2)
    q, (k, v), past = torch.randn(2, 2, 4, 8), torch.randn(2, 2, 2, 2, 8), torch.randn(2, 2, 16, 2, 8)
    past[:, 0, 3:], past[:, 1, 9:] = math.nan, math.nan
    caches, options = {
        "plain": (past.clone(), {}),
        "left-padded": (past.clone(), {"cache_leftpad": torch.tensor([1, 1])}),
        "indexed": (past[:, [1, 1, 0]], {"cache_batch_idx": torch.tensor([2, 0])}),
        "paged": (past.reshape(2, 8, 4, 2, 8).flip(1), {"block_table": torch.tensor([[7, 6, -1, -1], [3, 2, 1, 0]])}),
    }[storage]
    if interleaved is not None:
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    out = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=filled, causal=causal, **options)

    stored = {"indexed": lambda: caches[:, [2, 0]], "paged": lambda: caches.flip(1).reshape(past.shape)}
    stored, first = stored.get(storage, lambda: caches)(), int(storage == "left-padded")
    for sample, count in enumerate(filled.tolist()):
        new_q, new_k = q[sample], k[sample]
        if interleaved is not None:
            new_q = turned(new_q, angles[[count, count + causal]], interleaved)
            new_k = turned(new_k, angles[count : count + 2], interleaved)
        rows = torch.cat([past[:, sample, :count], torch.stack([new_k, v[sample]])], 1)
        assert_close(stored[:, sample, : count + 2], rows)
        assert_close(out[sample], dense(new_q, *rows[:, first:], causal=causal)[0])


@pytest.mark.parametrize("name", ["block_table", "cache_batch_idx"])
def test_kvcache_reads_in_place_and_gathers_only_for_what_needs_it(name, kernels):
    q, (k, v), order = torch.randn(2, 1, 4, 8), torch.randn(2, 3, 16, 2, 8), torch.tensor([2, 0])
    options = {name: order[:, None] if name == "block_table" else order, "cache_seqlens": 9}
    expected = dense(q.requires_grad_(), k[order, :9], v[order, :9])
    assert_close(flash.flash_attn_with_kvcache(q.detach(), k, v, **options, return_softmax_lse=True), expected)
    assert kernels == ["paged_decode"]

    out = flash.flash_attn_with_kvcache(q, k, v, **options)
    assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, expected[0])))
    out = flash.flash_attn_with_kvcache(q.detach(), k, v, **options, cache_leftpad=torch.tensor([2, 2]))
    assert_close(out, dense(q, k[order, 2:9], v[order, 2:9])[0])
    with torch.autocast("cpu"):
        out = flash.flash_attn_with_kvcache(q.detach(), k, v, **options)
    assert_close(out, expected[0].bfloat16(), atol=0.03, rtol=0.03)


def test_kvcache_without_new_rows():
    q, (k, v) = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 16, 2, 8)
    assert_close(flash.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True), dense(q, k, v))
    assert_close(flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=5), dense(q, k[:, :5], v[:, :5])[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 16}, "cache_seqlens must be from 0 to 15"),
        ({"cache_seqlens": None}, "given together"),
        ({"v": torch.ones(2, 1, 2, 7)}, "v must be .* to fit its cache"),
        ({"q": torch.ones(2, 1, 3, 8)}, "divide"),
        ({"softcap": -1.0}, "softcap"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx must be from 0 to 1"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(changes, message):
    caches, new = torch.zeros(2, 2, 16, 2, 8), torch.ones(2, 1, 2, 8)
    arguments = {"q": new, "k_cache": caches[0], "v_cache": caches[1], "k": new, "v": new, "cache_seqlens": 4}
    with pytest.raises(ValueError, match=message):
        flash.flash_attn_with_kvcache(**(arguments | changes))
    assert not caches.any()
