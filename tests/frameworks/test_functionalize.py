"""Every operation, layer and compatible interface under `torch.func.functionalize`."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import heedful
from heedful import nn
from heedful._ops.sdpa import scaled_dot_product_attention
from heedful.compat import flash_attn, natten, performer, xformers

REAL = (torch.arange(12) < torch.tensor([[12], [9]])).long()
BOUNDS = torch.tensor([0, 5, 12])


def merged(x):
    parts = [heedful.attention(x, keys, keys, return_lse=True) for keys in x.chunk(2, -2)]
    return heedful.merge_attention(*zip(*parts, strict=True))[0]


def continued(x):
    options = {"feature_map": "favor", "projection": heedful.random_projection(6, 8), "causal": True}
    _, state = heedful.linear_attention(x, x, x, return_state=True, log_decay=-x[..., 0].square(), **options)
    return heedful.linear_attention(x, x, x, state=state, **options)


def cached(x):
    keys, values, new = x.detach().clone(), x.detach().clone(), x[:, :1].detach()
    rotary = {"rotary_cos": new[0, 0].cos(), "rotary_sin": new[0, 0].sin()}
    rotary = {name: table[:, :2].repeat(3, 1) for name, table in rotary.items()}
    return flash_attn.flash_attn_with_kvcache(x[:, :1], keys, values, new, new, cache_seqlens=4, **rotary)


def unfused(x):
    return natten.natten1dav(natten.natten1dqkrpb(x, x, x[0, :, 0, :5], 3).softmax(-1), x, 3)


# Each takes x of shape (2, 12, 12, 8), which suits either layout.
FUNCTIONS = {
    "attention": lambda x: heedful.attention(x, x, x, key_mask=REAL, bias=x[..., :1], dropout=0.2, causal=True),
    "masks made inside": lambda x: heedful.attention(x, x, x, key_mask=(x[:, 0, :, 0] > 0).long(), dropout=0.2, seed=1),
    "native": lambda x: heedful.attention(x, x, x, causal=True, backend="native"),
    "varlen": lambda x: heedful.varlen_attention(*[x[0]] * 3, BOUNDS, dropout=0.2),
    "cosine": lambda x: heedful.cosine_attention(x, x, x),
    "weights": lambda x: heedful.attention_weights(x, x, window=(2, 1)),
    "merge": merged,
    "linear": continued,
    "neighborhood": lambda x: heedful.neighborhood_attention(x, x, x, 3, rpb=x[0, :, 0, :5], dropout=0.2),
    "sdpa": lambda x: scaled_dot_product_attention(x, x, x, x[..., :1, :1] > -2),
    "flash_attn": lambda x: flash_attn.flash_attn_func(x, x, x, causal=True),
    "flash_attn's cache": cached,
    "xformers": lambda x: xformers.memory_efficient_attention(
        *[x[:1]] * 3, xformers.BlockDiagonalCausalMask.from_seqlens([5, 7])
    ),
    "natten": lambda x: natten.na1d(x, x, x, 3),
    "natten, unfused": unfused,
}
LAYERS = {
    "Attention": lambda: nn.Attention(8, 2, dropout=0.2),
    "CosineAttention": lambda: nn.CosineAttention(8, 2),
    "NeighborhoodAttention": lambda: nn.NeighborhoodAttention(8, 2, kernel_size=(3, 3), rpb=True),
    "PerformerAttention": lambda: nn.PerformerAttention(8, 2, causal=True, local_heads=1, rotary=True, num_features=8),
    "natten's layer": lambda: natten.NeighborhoodAttention2D(8, 2, 3, attn_drop=0.2),
    "performer's layer": lambda: torch.nn.Sequential(
        torch.nn.Flatten(0, 1), performer.SelfAttention(8, True, 2, 4, local_heads=1, local_window_size=4)
    ),
}


@pytest.fixture(params=[*FUNCTIONS, *LAYERS])
def attend(request):
    function = FUNCTIONS.get(request.param) or LAYERS[request.param]()

    def seeded(x):
        torch.manual_seed(1)
        return function(x)

    return seeded


def test_outputs_and_gradients_are_as_in_eager_mode(attend):
    x = torch.randn(2, 12, 12, 8, requires_grad=True)
    found, expected = torch.func.functionalize(attend)(x), attend(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::heedful.FallbackWarning")
@pytest.mark.parametrize("grad_is_outside", [False, True])
def test_with_grad(attend, grad_is_outside):
    def loss(x):
        return attend(x).sin().sum()

    x, (grad, functionalize) = torch.randn(2, 12, 12, 8), (torch.func.grad, torch.func.functionalize)
    composed = grad(functionalize(loss)) if grad_is_outside else functionalize(grad(loss))
    assert_close(composed(x), grad(loss)(x), rtol=1e-3, atol=1e-3)


def test_the_kernels_run_and_are_traced_under_vmap_too():
    def attend(x):
        return heedful.attention(x.clone().mul_(2), x, x, causal=True)

    x = torch.randn(3, 2, 12, 8)
    graph = make_fx(torch.func.functionalize(torch.vmap(attend)))(x)
    assert "heedful.attention" in graph.code
    assert_close(graph(x + 1), attend(x + 1))
    assert_close(torch.vmap(torch.func.functionalize(attend))(x), attend(x))
