import pytest
import torch
from torch.testing import assert_close

from heedful.compat.torch import scaled_dot_product_attention

Q, KV = (2, 4, 9, 8), (2, 4, 13, 8)


def visible(*shape):
    return (torch.rand(shape) < 0.6).index_fill(-1, torch.tensor(0), True)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ((Q, KV, KV), dict),
        ((Q, KV, KV), lambda: {"is_causal": True, "scale": 0.7}),
        ((KV, Q, Q), lambda: {"is_causal": True}),
        ((Q, KV, KV), lambda: {"attn_mask": visible(2, 1, 1, 13)}),
        ((Q, KV, KV), lambda: {"attn_mask": visible(2, 1, 1, 13).expand(2, 4, 9, 13)}),
        ((Q, KV, KV), lambda: {"attn_mask": visible(4, 9, 13)}),
        ((Q, KV, KV), lambda: {"attn_mask": torch.randn(4, 9, 13)}),
        ((Q, (2, 2, 13, 8), (2, 2, 13, 5)), lambda: {"enable_gqa": True}),
        ((Q, (2, 2, 13, 8), (2, 1, 13, 8)), lambda: {"enable_gqa": True}),
        ((Q, (1, 1, 13, 8), (13, 8)), dict),
        (((2, 1, 9, 8), KV, KV), dict),
        (((9, 8), (13, 8), (13, 8)), lambda: {"attn_mask": visible(9, 13)}),
        (((3, 9, 8), (3, 13, 8), (3, 13, 8)), lambda: {"attn_mask": visible(3, 1, 13)}),
        (((3, *Q), (3, *KV), (3, *KV)), lambda: {"attn_mask": visible(2, 1, 9, 13)}),
    ],
)
def test_it_agrees_with_pytorch(shapes, options):
    inputs, options = [torch.randn(shape, requires_grad=True) for shape in shapes], options()
    outputs = [
        f(*inputs, **options) for f in (scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention)
    ]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in outputs))


def test_the_output_lies_as_the_query_does():
    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    out = scaled_dot_product_attention(q, q, q)
    assert out.stride() == q.stride()
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))


def test_grouped_heads_must_be_asked_for():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        scaled_dot_product_attention(torch.zeros(Q), *torch.zeros(2, 2, 2, 13, 8))
