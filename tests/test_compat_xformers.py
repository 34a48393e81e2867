import math

import pytest
import torch
from oracle import formula
from torch.testing import assert_close

from heedful.compat import xformers as xops

QUERIES, KEYS = [2, 3], [3, 4]


def blocks(queries=QUERIES, keys=KEYS):
    return xops.BlockDiagonalMask.from_seqlens(queries, keys)


# Each picture has one word per query and one character per key. They were checked against xformers 0.0.29.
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
