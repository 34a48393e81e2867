"""What every stand-in owes its caller: the original's dtypes under autocast, and no traffic with the host."""

import natten as real_natten
import pytest
import torch
from compat.test_compat_xformers import BIASES
from torch.overrides import TorchFunctionMode

from heedful.compat import fla, natten, performer
from heedful.compat import flash_attn as flash
from heedful.compat import xformers as xops
from heedful.compat.flash_attn import flash_attn_interface as interface
from heedful.compat.flash_attn.layers import rotary
from heedful.compat.natten import _v0_17

SCORES = 0.0, None, True, -1, -1, 0.0, None, False


def counts(like, *shape, step=4):
    return step * torch.arange(torch.Size(shape).numel(), dtype=torch.int32, device=like.device).view(shape)


def separate_flash_passes(x):
    out, lse, _, _ = interface._flash_attn_forward(x, x, x, *SCORES)
    gradients = [torch.empty_like(x) for _ in range(3)]
    interface._flash_attn_backward(x, x, x, x, out, lse, *gradients, *SCORES)
    return out + gradients[0]


def separate_xformers_passes(x):
    out, lse = xops.memory_efficient_attention_forward_requires_grad(x, x, x)
    part = xops.merge_attentions(*zip(*[xops.memory_efficient_attention_partial(x, x, x)] * 2, strict=True))[0]
    return part + xops.memory_efficient_attention_backward(x, out, lse, x, x, x)[0]


def paged_flash(x):
    bounds, pages = counts(x, 3), x.view(2, 4, 2, 8)
    return flash.flash_attn_varlen_func(x[0], pages, pages, bounds, bounds, 4, 4, block_table=counts(x, 2, 1, step=1))


def appending_flash(x):
    caches, table = x.new_zeros(2, 1, 12, 2, 8), x.new_ones(12, 2)
    return flash.flash_attn_with_kvcache(x, *caches, x, x, table, table, cache_seqlens=3, causal=True)


# Each takes (1, 8, 2, 8).
CALLS = {
    "flash": lambda x: flash.flash_attn_func(q=x, k=x, v=x, causal=True),
    "flash, packed": lambda x: flash.flash_attn_varlen_func(x[0], x[0], x[0], counts(x, 3), counts(x, 3), 4, 4),
    "flash, paged": paged_flash,
    "flash, cache": appending_flash,
    "flash, separate passes": separate_flash_passes,
    "rotary": lambda x: rotary.apply_rotary_emb_kv_(x[:, :, :, None] * 1, x.new_ones(8, 2), x.new_ones(8, 2)),
    "xformers": lambda x: xops.memory_efficient_attention(x, x, x, xops.LowerTriangularMask()),
    "xformers, separate passes": separate_xformers_passes,
    "fla, delta": lambda x: fla.fused_recurrent_delta_rule(x, x, x, use_qk_l2norm_in_kernel=True)[0],
    "fla, linear": lambda x: fla.chunk_linear_attn(x * x, x * x, x, initial_state=x.new_zeros(1, 2, 8, 8))[0],
    "natten 0.17": lambda x: _v0_17.na1d(x, x, x, 3),
    "natten, unfused": lambda x: natten.na1d_av(natten.na1d_qk(*[x.transpose(1, 2)] * 2, 3), x.transpose(1, 2), 3),
    "fast-transformers": lambda x: performer.causal_dot_product(x, x, x),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_changes_nothing(name, trains):
    def results():
        out = CALLS[name](x)
        return out, torch.autograd.grad(out, x, out) if out.requires_grad else ()

    x = torch.randn(1, 8, 2, 8, requires_grad=trains)
    expected = results()
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(results(), expected, rtol=1e-5, atol=1e-5)


def test_rotary_positions_keep_a_half_dtype_that_is_not_autocasts():
    qkv, module = torch.randn(1, 5, 3, 2, 8).bfloat16(), rotary.RotaryEmbedding(4)
    with torch.autocast("cpu", torch.float16):
        found = module(qkv.clone())
    assert torch.equal(found, module(qkv))


@pytest.mark.filterwarnings("ignore")
def test_on_a_cpu_nattens_fused_functions_follow_autocast(uncompiled_peers):
    x = torch.randn(1, 8, 2, 8)
    with torch.autocast("cpu"):
        torch.testing.assert_close(natten.na1d(x, x, x, 3), real_natten.na1d(x, x, x, 3), rtol=0.03, atol=0.03)


class Traffic(TorchFunctionMode):
    """Notes what goes to the meta device from the host. Nothing can be read back: that raises."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        given = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_made = function in (torch.tensor, torch.as_tensor, torch.asarray) and not given
        if (is_made or any(x.is_cpu and x.ndim for x in given)) and getattr(out, "is_meta", False):
            self.copies.append(function)
        return out


def assert_stays_on_the_device(call):
    call()
    with Traffic() as traffic:
        assert call().is_meta
    assert not traffic.copies


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_stays_on_the_device(name, trains):
    x = torch.empty(1, 8, 2, 8, device="meta", requires_grad=trains)
    assert_stays_on_the_device(lambda: CALLS[name](x))


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(("bias", "picture"), BIASES, ids=[picture for _, picture in BIASES])
def test_a_warm_call_under_a_bias_stays_on_the_device(bias, picture, is_moved):
    rows, bias = picture.split(), bias.to("meta") if is_moved else bias
    q, k = (torch.empty(1, count, 2, 8, device="meta") for count in (len(rows), len(rows[0])))
    assert_stays_on_the_device(lambda: xops.memory_efficient_attention(q, k, k, bias))


def test_other_warm_calls_stay_on_the_device():
    x, module = torch.empty(1, 8, 2, 8, device="meta"), rotary.RotaryEmbedding(8, device="meta")
    module(x, x[:, :, :, None], max_seqlen=20)
    assert_stays_on_the_device(lambda: module(x, x[:, :, :, None], seqlen_offset=counts(x, 1))[0])
    assert_stays_on_the_device(lambda: interface._flash_attn_forward(x, x, x, 0.5, *SCORES[1:])[0])
    assert_stays_on_the_device(lambda: natten.attention(x, x, x, True, None, counts(x, 2), counts(x, 2)))
    positions = {"rotary_position_emb": False, "axial_position_emb": True, "feature_epsilon": 1e-4}
    model = performer.PerformerLM(num_tokens=9, max_seq_len=8, dim=8, depth=1, heads=1, dim_head=8, **positions)
    model.to("meta").eval()
    assert_stays_on_the_device(lambda: model(counts(x, 1, 8)))
