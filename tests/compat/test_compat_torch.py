import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

from heedful._ops.sdpa import can_take, scaled_dot_product_attention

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
        ((Q, KV, KV), lambda: {"attn_mask": causal_lower_right(9, 13)}),
        ((Q, KV, KV), lambda: {"attn_mask": causal_upper_left(9, 13)}),
        ((Q, KV, KV), lambda: {"attn_mask": causal_lower_right(4, 4)}),
        ((Q, KV, KV), lambda: {"attn_mask": causal_lower_right(1, 13)}),
        ((Q, KV, KV), lambda: {"dropout_p": torch.tensor(0.0), "scale": torch.tensor(0.3)}),
        ((Q, KV, KV), lambda: {"dropout_p": torch.tensor(1), "scale": torch.tensor(2)}),
        ((Q, KV, KV), lambda: {"dropout_p": False}),
        (((2, 9, 1025),) * 3, lambda: {"is_causal": True}),
        ((Q, KV, (2, 4, 13, 1025)), lambda: {"attn_mask": causal_lower_right(9, 13)}),
        (((2, 4, 9, 0), (2, 4, 13, 0), KV), dict),
        ((Q, KV, (2, 4, 13, 0)), dict),
        (((2, 0, 9, 8),) * 3, dict),
    ],
)
def test_it_agrees_with_pytorch(shapes, options):
    inputs, options = [torch.randn(shape, requires_grad=True) for shape in shapes], options()
    outputs = [
        f(*inputs, **options) for f in (scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention)
    ]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True) for y in outputs))


def test_the_output_lies_as_the_query_does():
    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    out = scaled_dot_product_attention(q, q, q)
    assert out.stride() == q.stride()
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))


def test_grouped_heads_must_be_asked_for():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        scaled_dot_product_attention(torch.zeros(Q), *torch.zeros(2, 2, 2, 13, 8))


@pytest.mark.parametrize("mask", [visible(9, 13), torch.randn(9, 13)])
def test_causality_and_a_mask_intersect_in_wide_heads_too(mask):
    q, k, v = torch.randn(Q), torch.randn(KV), torch.randn(2, 4, 13, 1025)
    wide, narrow = (scaled_dot_product_attention(q, k, x, mask, is_causal=True) for x in (v, v[..., :8]))
    assert_close(wide[..., :8], narrow)


def test_a_causal_bias_is_refused_where_pytorch_cannot_read_it_either():
    q, bias = torch.randn(Q), causal_upper_left(9, 9)
    with pytest.raises(ValueError, match="is_causal=False"):
        scaled_dot_product_attention(q, q, q, bias, is_causal=True)
    with pytest.raises(TypeError, match="view or copy of a CausalBias"):
        scaled_dot_product_attention(q, q, q, bias[:1])


def test_a_subclass_keeps_its_own_meaning():
    class Diagonal(torch.Tensor):
        """As CausalBias, it stands for a rule, and its memory means nothing."""

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                return arguments[2]
            return super().__torch_function__(function, types, arguments, keywords)

    q, v = torch.randn(2, *Q)
    assert_close(scaled_dot_product_attention(q, q, v, torch.zeros(9, 9).as_subclass(Diagonal)), v)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors():
    samples = [torch.randn(4, length, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(samples)
    assert not can_take(x, x, x)
    assert_close(
        scaled_dot_product_attention(x, x, x).unbind(), [scaled_dot_product_attention(s, s, s) for s in samples]
    )


q, k = torch.ones(Q), torch.ones(KV)
TAKEN = [
    ((q, k, k), {}),
    ((q.half(), k.half(), k.half(), torch.zeros(9, 13), 0.1), {"scale": 2}),
    ((torch.nn.Parameter(q), k[:1, :2]), {"value": k[:, :1], "enable_gqa": True, "is_causal": True}),
    ((q, k, k, causal_lower_right(9, 13)), {}),
]
LEFT = [
    ((), {}),
    ((q, k, "value"), {}),
    ((q, k, k), {"key": k}),
    ((q, k, k), {"window": 3}),
    ((q, k, k, None, 0.0, False, 1.0), {}),
    ((q, k, k), {"dropout_p": -0.1}),
    ((q, k, k), {"scale": float("inf")}),
    ((q, k, k), {"is_causal": 1}),
    ((q, k, k, torch.zeros(9, 13)), {"is_causal": True}),
    ((q, k, k, torch.zeros(9, 12)), {}),
    ((q, k, k, torch.zeros(9, 13).long()), {}),
    ((q, k, k, causal_lower_right(9, 12)), {}),
    ((q, k, q), {}),
    ((q, k[:, :2], k[:, :2]), {}),
    ((q, k[:, :3], k[:, :3]), {"enable_gqa": True}),
    ((q, k.half(), k), {}),
    ((q.double(),) * 3, {}),
    ((q.to("meta"),) * 3, {}),
    ((q.to_sparse(),) * 3, {}),
    ((q[0, 0, 0],) * 3, {}),
    ((q[:, :0],) * 3, {}),
    ((torch.ones(1, 2, 1025),) * 3, {}),
]


def test_which_calls_the_kernels_take():
    assert [call for call in TAKEN if not can_take(*call[0], **call[1])] == []
    assert [call for call in LEFT if can_take(*call[0], **call[1])] == []
    with torch.autocast("cpu"):
        assert can_take(q, k.bfloat16(), k)


@pytest.mark.parametrize("mask", [visible(9, 13), causal_lower_right(9, 13)], ids=["bool", "CausalBias"])
def test_asking_and_attending_compile_into_one_graph(mask):
    def attend(*arguments):
        return scaled_dot_product_attention(*arguments) if can_take(*arguments) else None

    torch.compiler.reset()
    arguments = torch.randn(Q), torch.randn(KV), torch.randn(KV), mask
    found = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)(*arguments)
    assert_close(found, torch.nn.functional.scaled_dot_product_attention(*arguments))
