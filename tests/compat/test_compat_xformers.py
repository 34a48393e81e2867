import math

import pytest
import torch
from oracles.attention import formula
from torch.testing import assert_close

from heedful._frameworks.torch import arrays
from heedful.compat import xformers as xops

QUERIES, KEYS = [2, 3], [3, 4]
PAGES = torch.tensor([[3, 0], [2, 1]], dtype=torch.int32)


def blocks(queries=QUERIES, keys=KEYS):
    return xops.BlockDiagonalMask.from_seqlens(queries, keys)


# Each picture has one word per query and one character per key. They were checked against xformers itself.
BIASES = [
    (xops.LowerTriangularMask(), "x... xx.."),
    (xops.LowerTriangularFromBottomRightMask(), "xxx. xxxx"),
    (xops.LowerTriangularFromBottomRightMask().make_local_attention(2), ".xx. ..xx"),
    (xops.LocalAttentionFromBottomRightMask(window_left=1, window_right=2), "xxxx. .xxxx ..xxx ...xx"),
    (blocks(), "xxx.... xxx.... ...xxxx ...xxxx ...xxxx"),
    (blocks().make_causal(), "x...... xx..... ...x... ...xx.. ...xxx."),
    (blocks(keys=None).make_causal(), "x.... xx... ..x.. ..xx. ..xxx"),
    (blocks().make_causal_from_bottomright(), "xx..... xxx.... ...xx.. ...xxx. ...xxxx"),
    (blocks().make_local_attention(2), "x...... xx..... ...x... ...xx.. ....xx."),
    (blocks().make_local_attention_from_bottomright(2), "xx..... .xx.... ...xx.. ....xx. .....xx"),
    (xops.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 4, [2, 3]), "xx...... ....xxx."),
    (
        xops.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 2], 4, [2, 3]),
        "x....... xx...... ....xx.. ....xxx.",
    ),
    (xops.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 2], 4, [2, 3]), "xx...... ....xx.. ....xxx."),
    (
        xops.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local([1, 1], 4, [4, 3], 2),
        "..xx.... .....xx.",
    ),
    (
        xops.BlockDiagonalPaddedKeysMask.from_seqlens([2, 2], 4, [4, 3]).make_local_attention(0, 1),
        "..xx.... ...x.... .....xx. ......x.",
    ),
    (xops.BlockDiagonalGappyKeysMask.from_seqlens([1, 2], [4, 1, 7], [2, 4]), "....xx. .xxxx.. .xxxx.."),
    (
        xops.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([1, 2], [4, 1, 7], [2, 4]),
        "....xx. .xxx... .xxxx..",
    ),
    (xops.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1, 2], [3, 4], PAGES, 2), "x.....xx ..xxxx.. ..xxxx.."),
    (
        xops.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 2], [3, 4], PAGES, 2),
        "x.....xx ..x.xx.. ..xxxx..",
    ),
    (
        xops.PagedBlockDiagonalGappyKeysMask.from_seqlens([1, 2], [1, 1, -1], [2, 3], PAGES, 2),
        "x......x ..xx.x.. ..xx.x..",
    ),
    (
        xops.BlockDiagonalGappyKeysMask.from_seqlens([1, 2], [1, 7, 12], [2, 3]).make_paged(
            PAGES, 2, 6, xops.PagedBlockDiagonalCausalWithOffsetGappyKeysMask
        ),
        "x......x ..x..x.. ..xx.x..",
    ),
]


def dense(q, k, v, **options):
    return formula(*(x.transpose(1, 2) for x in (q, k, v)), **options)[0].transpose(1, 2)


@pytest.mark.parametrize(("bias", "picture"), BIASES, ids=[type(bias).__name__ for bias, _ in BIASES])
def test_structured_biases(bias, picture):
    mask = torch.tensor([[cell == "x" for cell in row] for row in picture.split()])
    assert torch.equal(bias.materialize(mask.shape), torch.where(mask, 0.0, -math.inf))
    inputs = [torch.randn(1, mask.shape[axis], 2, 8, requires_grad=True) for axis in (0, 1, 1)]
    outputs = xops.memory_efficient_attention(*inputs, bias, scale=0.5), dense(*inputs, mask=mask, scale=0.5)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in outputs))


@pytest.mark.parametrize("causal", [False, True])
def test_tensor_biases_with_three_four_and_five_axes(causal):
    def attend(q, k, v, bias):
        return xops.memory_efficient_attention(q, k, v, xops.LowerTriangularMask().add_bias(bias) if causal else bias)

    q, (k, v), bias = torch.randn(2, 5, 6, 8), torch.randn(2, 2, 7, 2, 8), torch.randn(2, 6, 5, 7)
    expected = dense(q, k, v, bias=bias, causal=causal, q_offset=0)
    assert_close(attend(q, k, v, bias), expected)
    assert_close(attend(q[:, :, 0], k[:, :, 0], v[:, :, 0], bias[:, 0]), expected[:, :, 0])
    grouped = [x[:, :, :, None].expand(2, 7, 2, 3, 8) for x in (k, v)]
    assert_close(attend(q.unflatten(2, (2, 3)), *grouped, bias.unflatten(1, (2, 3))), expected.unflatten(2, (2, 3)))


def test_packing_and_splitting_lists():
    tensors = [torch.randn(2, 3, 2, 8), torch.randn(1, 5, 2, 8)]
    bias, x = xops.BlockDiagonalMask.from_tensor_list(tensors)
    assert_close(bias.split(xops.memory_efficient_attention(x, x, x, bias)), [dense(t, t, t) for t in tensors])
    keys = [torch.randn(2, 4, 2, 8), torch.randn(1, 2, 2, 8)]
    bias, q, k, v = xops.BlockDiagonalMask.from_tensor_lists_qkv(tensors, keys, keys)
    assert_close(bias.split_kv(k), keys)
    assert_close(
        bias.split_queries(xops.memory_efficient_attention(q, k, v, bias))[1], dense(tensors[1], *keys[1:] * 2)
    )


def test_forward_has_no_gradient():
    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    out = xops.memory_efficient_attention_forward(x, x, x, output_dtype=torch.float16)
    assert (out.requires_grad, out.dtype) == (False, torch.float16)


@pytest.mark.parametrize(
    ("batch", "options", "error", "message"),
    [
        (1, {"attn_bias": blocks()}, ValueError, "describes 5 queries and 7 keys, got 5 and 5"),
        (2, {"attn_bias": blocks(keys=None)}, ValueError, "needs a batch of 1"),
        (1, {"attn_bias": blocks(keys=None).make_local_attention(0)}, ValueError, "window_size must be"),
        (1, {"attn_bias": "causal"}, TypeError, "attn_bias must be"),
        (1, {"op": "flash"}, ValueError, "op must be None"),
    ],
)
def test_bad_input(batch, options, error, message):
    with pytest.raises(error, match=message):
        xops.memory_efficient_attention(*torch.zeros(3, batch, 5, 2, 8), **options)


@pytest.mark.parametrize(("bias", "picture"), BIASES, ids=[picture for _, picture in BIASES])
def test_the_separate_passes_under_each_bias(bias, picture):
    mask = torch.tensor([[x == "x" for x in row] for row in picture.split()])
    q, k, v = (torch.randn(1, count, 2, 8, requires_grad=True) for count in (len(mask), mask.shape[1], mask.shape[1]))
    expected, expected_lse = formula(*(x.transpose(1, 2) for x in (q, k, v)), mask=mask)
    out, lse = xops.memory_efficient_attention_forward_requires_grad(q, k, v, bias, op=xops.flash.FwOp)
    assert_close((out, lse), (expected.transpose(1, 2), expected_lse))
    d_out = torch.randn_like(out)
    found = xops.memory_efficient_attention_backward(d_out, out, lse, q, k, v, bias)
    assert_close(found, torch.autograd.grad(expected, (q, k, v), d_out.transpose(1, 2)))


@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_parts_merge_and_each_parts_gradients_follow_from_the_merged_output(heads):
    q, k, v = torch.randn(3, 2, 10, *heads, 8, requires_grad=True).unbind()
    whole, d_out = xops.memory_efficient_attention(q, k, v), torch.randn_like(q)
    pieces = list(zip(k.split(4, 1), v.split(4, 1), strict=True))
    outs, lses = zip(*(xops.memory_efficient_attention_partial(q, *piece) for piece in pieces), strict=True)
    out, lse = xops.merge_attentions(outs, lses)
    assert_close(out, whole)
    assert lse.shape == (2, *(heads or (1,)), 10)
    assert xops.merge_attentions(torch.stack(outs), torch.stack(lses), False, torch.float16)[1] is None
    d_q, d_k, d_v = zip(
        *(xops.memory_efficient_attention_backward(d_out, out, lse, q, *x) for x in pieces), strict=True
    )
    assert_close((sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1)), torch.autograd.grad(whole, (q, k, v), d_out))


def test_only_xformers_own_ops_are_taken():
    x = torch.randn(1, 5, 2, 8)
    found = xops.memory_efficient_attention(x, x, x, op=xops.MemoryEfficientAttentionFlashAttentionOp)
    assert torch.equal(found, xops.memory_efficient_attention(x, x, x, op=(xops.cutlass.FwOp, None)))
    with pytest.raises(ValueError, match="op must be None or"):
        xops.memory_efficient_attention(x, x, x, op=(object(), None))


@pytest.mark.parametrize(("bias", "picture"), BIASES, ids=[picture for _, picture in BIASES])
def test_each_bias_where_its_lengths_cannot_be_read(bias, picture, monkeypatch):
    """As on a GPU, and in a compiled function."""
    monkeypatch.setattr(arrays, "has_values", lambda tensor: False)
    test_the_separate_passes_under_each_bias(bias, picture)


CACHES = {
    "padded": lambda q, keys: xops.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(q, 4, keys),
    "gappy": lambda q, keys: xops.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens(q, [4, 1, 8], keys),
    "paged": lambda q, keys: xops.PagedBlockDiagonalPaddedKeysMask.from_seqlens(q, keys, PAGES, 2),
    "paged gappy": lambda q, keys: xops.PagedBlockDiagonalGappyKeysMask.from_seqlens(q, [1, 0], keys, PAGES, 2),
}


@pytest.mark.parametrize("is_readable", [False, True])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", CACHES)
def test_lengths_that_are_advanced_in_place(kind, trains, is_readable, monkeypatch):
    bias, q, k = CACHES[kind]([1, 2], [1, 2]), torch.randn(1, 3, 2, 8, requires_grad=trains), torch.randn(1, 8, 2, 8)
    masks = [CACHES[kind](queries, [3, 4]).materialize((sum(queries), 8)) for queries in ([1, 2], [1, 1])]
    if not is_readable:
        monkeypatch.setattr(arrays, "has_values", lambda tensor: False)
    bias.k_seqinfo.seqlen.add_(2)
    assert_close(xops.memory_efficient_attention(q, k, k, bias), dense(q, k, k, bias=masks[0]))
    bias.q_seqinfo.from_seqlens_inplace([1, 1])
    expected = torch.cat([dense(q[:, :2], k, k, bias=masks[1]), torch.zeros(1, 1, 2, 8)], 1)
    assert_close(xops.memory_efficient_attention(q, k, k, bias), expected)
    assert_close(xops.memory_efficient_attention(q[:, :2], k, k, bias), expected[:, :2])
    if is_readable:
        bias.k_seqinfo.seqlen.add_(2)
        with pytest.raises(ValueError, match=r"must lie within|must be from 0"):
            xops.memory_efficient_attention(q, k, k, bias)


def test_updates_in_place_reach_the_biases_that_share_their_lengths():
    padded, square = CACHES["padded"]([1, 1], [4, 1]), blocks(keys=None)
    paged, causal = padded.make_paged(PAGES, 2, xops.PagedBlockDiagonalPaddedKeysMask), square.make_causal()
    padded.k_seqinfo.from_seqlens_padded_inplace([2, 3])
    square.q_seqinfo.from_seqlens_inplace([3, 2])
    assert paged.k_seqinfo.seqlen_py == paged.k_seqinfo.seqlen.tolist() == [2, 3]
    assert torch.equal(causal.materialize((5, 5)), blocks([3, 2], None).make_causal().materialize((5, 5)))
    with pytest.raises(ValueError, match="2 lengths of at most max_seqlen = 3"):
        square.q_seqinfo.from_seqlens_inplace([4, 1])
    moved = paged.to("meta")
    assert {x.device.type for x in (moved.q_seqinfo.seqstart, moved.k_seqinfo.seqlen, moved.block_tables)} == {"meta"}
    assert paged.k_seqinfo.seqlen.is_cpu


def test_a_bias_of_the_callers_own_class_is_refused():
    class Own(xops.AttentionBias):
        pass

    with pytest.raises(TypeError, match="got Own"):
        xops.memory_efficient_attention(*torch.zeros(3, 1, 5, 2, 8), Own())


def test_wide_outputs_have_all_their_digits():
    q, k, v = torch.randn(3, 1, 20, 2, 8).bfloat16()
    expected = dense(q.float(), k.float(), v.float())
    assert_close(xops.memory_efficient_attention(q, k, v, output_dtype=torch.float32), expected)
    halves = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    parts = [xops.memory_efficient_attention_partial(q, *half, op=xops.triton_splitk.FwOp) for half in halves]
    out, lse = xops.merge_attentions(*zip(*parts, strict=True))
    assert_close(out, expected)
    assert lse.dtype == torch.float64

    outs, lses = zip(*(xops.memory_efficient_attention_partial(q, *half) for half in halves), strict=True)
    assert (outs[0].dtype, lses[0].dtype) == (torch.bfloat16, torch.float32)
    merged = (torch.stack(lses).softmax(0).mT[..., None] * torch.stack(outs)).sum(0)
    assert_close(xops.merge_attentions(outs, lses, output_dtype=torch.float32)[0], merged)
