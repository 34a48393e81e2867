import math

import pytest
import torch
from oracles.attention import formula
from torch.testing import assert_close

from heedful.compat import flash_attn as flash
from heedful.compat.flash_attn import bert_padding
from heedful.compat.flash_attn import flash_attn_interface as interface
from heedful.compat.flash_attn.layers import rotary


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
    assert kernels == ["attention_decode"]

    out = flash.flash_attn_with_kvcache(q, k, v, **options)
    assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, expected[0])))
    out = flash.flash_attn_with_kvcache(q.detach(), k, v, **options, cache_leftpad=torch.tensor([2, 2]))
    assert_close(out, dense(q, k[order, 2:9], v[order, 2:9])[0])
    with torch.autocast("cpu"):
        out = flash.flash_attn_with_kvcache(q.detach(), k, v, **options)
    assert_close(out, expected[0])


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


def exact(q, k, v, **options):
    return formula(*(x.transpose(-3, -2) for x in (q, k, v)), **options)[0].transpose(-3, -2)


def rotated(x, angles, interleaved):
    """`angles` are (..., length, pairs)."""
    width = 2 * angles.shape[-1]
    pairs = x[..., :width].unflatten(-1, (-1, 2)) if interleaved else x[..., :width].unflatten(-1, (2, -1)).mT
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles[..., None, :]).exp())
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., width:]], -1)


def test_a_tensor_as_window_size():
    q, k, v = torch.randn(3, 2, 30, 2, 8)
    assert_close(flash.flash_attn_func(q, k, v, window_size=torch.tensor([4, 2])), exact(q, k, v, window=(4, 2)))


@pytest.mark.parametrize("trains", [False, True])
def test_packed_queries_over_pages(trains):
    q, (k, v) = torch.randn(7, 4, 8, requires_grad=trains), torch.randn(2, 5, 4, 2, 8)
    table, bounds = torch.tensor([[4, 1, 0], [2, 3, 0]]).int(), torch.tensor([[0, 2, 7], [0, 9, 15]]).int()
    found = flash.flash_attn_varlen_func(q, k, v, *bounds, 5, 9, causal=True, block_table=table)
    samples = zip(q.split([2, 5]), table, (9, 6), strict=True)
    expected = [exact(rows, *(x[own].flatten(0, 1)[:n] for x in (k, v)), causal=True) for rows, own, n in samples]
    assert_close(found, torch.cat(expected))
    assert found.requires_grad == trains


def test_without_causality_all_queries_turn_as_the_first_new_token():
    q, (k, v), caches, angles = (
        torch.randn(1, 9, 2, 8),
        torch.randn(2, 1, 1, 2, 8),
        torch.randn(2, 1, 6, 2, 8),
        torch.randn(6, 4),
    )
    found = flash.flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), cache_seqlens=5)
    assert_close(found, exact(rotated(q, angles[5:], True), *caches))
    assert_close(caches[0][:, 5:], rotated(k, angles[5:], True))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_positions(interleaved):
    x, angles, offsets = torch.randn(2, 5, 3, 10), torch.randn(9, 4), torch.tensor([4, 1])
    tables, expected = (angles.cos(), angles.sin()), rotated(x, torch.stack([angles[4:], angles[1:6]]), interleaved)
    assert_close(rotary.apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=offsets), expected)
    packed = x.flatten(0, 1).clone()
    rotary.apply_rotary(packed, *tables, offsets, torch.tensor([0, 5, 10]).int(), 5, interleaved, inplace=True)
    assert_close(packed, expected.flatten(0, 1))
    assert_close(rotary.apply_rotary(expected, *tables, offsets, interleaved=interleaved, conjugate=True), x)
    with pytest.raises(ValueError, match="positions 5 to 9"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=5)


@pytest.mark.parametrize("trains", [False, True])
def test_the_rotary_module_takes_every_packing(trains):
    module, qkv = rotary.RotaryEmbedding(8, base=100), torch.randn(2, 5, 3, 2, 8, requires_grad=trains)
    angles = torch.arange(3, 8)[:, None] * 100 ** -(torch.arange(4) / 4)
    expected = torch.stack(
        [rotated(qkv[:, :, 0], angles, False), rotated(qkv[:, :, 1], angles, False), qkv[:, :, 2]], 2
    )
    q, kv = module((qkv * 1).unbind(2)[0], qkv[:, :, 1:] * 1, seqlen_offset=3)
    flat = module(qkv.flatten(2, 3) * 1, seqlen_offset=3, num_heads_q=2).view_as(qkv)
    for found in module(qkv * 1, seqlen_offset=3), torch.cat([q[:, :, None], kv], 2), flat:
        assert_close(found, expected)
        if trains:
            assert_close(*(torch.autograd.grad(x.sin().sum(), qkv, retain_graph=True) for x in (found, expected)))


def test_xpos_leaves_scores_to_depend_on_distance_alone():
    rows = torch.randn(1, 1, 3, 1, 8).expand(1, 6, 3, 1, 8).clone()
    q, k, _ = rotary.RotaryEmbedding(8, scale_base=4)(rows)[0, :, :, 0].unbind(1)
    assert_close(q[3] @ k[1], q[5] @ k[3])
    assert not torch.allclose(q[0].norm(), q[5].norm())


def test_sequences_that_share_a_row_are_unpadded():
    x, lengths = torch.randn(2, 6, 3), torch.tensor([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]])
    rows, indices, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (bounds.tolist(), bounds.dtype, longest) == ([0, 2, 5, 9], torch.int32, 4)
    assert_close(
        bert_padding.pad_input(rows, indices, 2, 6), x * (torch.arange(6) < torch.tensor([[5], [4]]))[..., None]
    )


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_separate_passes(is_packed, dropout):
    qkv = torch.randn(3, *(() if is_packed else (2,)), 12, 2, 8, requires_grad=True).unbind()
    name, bounds = "_wrapped_flash_attn" + "_varlen" * is_packed, torch.tensor([0, 5, 12]).int()
    options = *(bounds, bounds, 7, 7) * is_packed, dropout, 0.4, True, 6, -1, 0.0, None, False
    out, lse, _, rng_state = getattr(interface, f"{name}_forward")(*qkv, *options)
    d_out, found = torch.randn_like(out), torch.empty(3, *out.shape).unbind()
    getattr(interface, f"{name}_backward")(d_out, *qkv, out, lse, *found, *options, rng_state)
    assert_close(found, torch.autograd.grad(out, qkv, d_out))
    if not (dropout or is_packed):
        assert_close(out, exact(*qkv, scale=0.4, causal=True, window=(6, None)))


@pytest.mark.parametrize("kind", ["result", "leaf", "unbound"])
@pytest.mark.parametrize("parts", [2, 3])
def test_rotation_in_place_with_gradients(parts, kind):
    source, angles = torch.randn(1, 5, parts, 2, 8, requires_grad=True), torch.randn(5, 4)
    *rows, v = source.clone().unbind(2)
    expected = torch.stack([*(rotated(x, angles, False) for x in rows), v], 2)
    given = {"result": source * 1, "leaf": source, "unbound": (source[None] * 1).unbind()[0]}[kind]
    function = rotary.apply_rotary_emb_qkv_ if parts == 3 else rotary.apply_rotary_emb_kv_
    found = function(given, angles.cos(), angles.sin())
    assert found.data_ptr() == given.data_ptr()
    assert_close(given, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), source) for x in (found, expected)))


def test_rotation_promotes_only_in_plain_pytorch_and_spares_unused_rows():
    x, angles = torch.randn(6, 2, 8).bfloat16(), torch.randn(6, 4)
    assert_close(rotary.apply_rotary_emb_torch(x, angles.cos(), angles.sin()), rotated(x.float(), angles, False))
    found = rotary.apply_rotary(x, angles.cos(), angles.sin(), 0, torch.tensor([0, 4]), 4)
    assert_close(found, torch.cat([rotated(x[:4].float(), angles[:4], False).bfloat16(), x[4:]]))


def test_a_query_that_sees_no_key_has_an_lse_of_plus_infinity():
    q, k = torch.randn(1, 4, 2, 8, requires_grad=True), torch.randn(1, 2, 2, 8)
    bounds, options = torch.tensor([[0, 4], [0, 2]]).int(), (0.0, None, True, -1, -1, 0.0, None, False)
    out, lse, _, _ = interface._flash_attn_forward(q, k, k, *options)
    expected = torch.cat([torch.full((1, 2, 2), math.inf), dense(q[:, 2:], k, k, causal=True)[1]], -1)
    for found in (
        lse,
        flash.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)[1],
        flash.flash_attn_varlen_func(q[0], k[0], k[0], *bounds, 4, 2, causal=True, return_attn_probs=True)[1][None],
        flash.flash_attn_with_kvcache(q, k, k, causal=True, return_softmax_lse=True)[1],
    ):
        assert_close(found, expected)
    d_q = torch.empty_like(q)
    interface._flash_attn_backward(q, q, k, k, out, lse, d_q, None, None, *options)
    assert_close(d_q, torch.autograd.grad(out, q, q)[0])
