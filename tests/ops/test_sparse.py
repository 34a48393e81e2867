"""Attention over chosen keys, against the dense formula with the logarithm of each key's count as a bias."""

import copy
import math

import jax
import pytest
import torch
import transformers as hf
from jax_bridge import to_jax
from options import OPTIONS
from oracles.attention import Expected, formula, qkv, results
from tiny_models import SPECIAL, build

import heedful

each_backend = pytest.mark.parametrize("backend", ["cpu", "native", "reference", "jax-cpu", "jax-xla"])


def check(q, k, v, indices, backend=None, layout="bhld", **options):
    counts = torch.zeros(*indices.shape[:-1], k.shape[-2] + 1, dtype=torch.float64)
    counts = counts.scatter_add_(-1, indices.long() + 1, torch.ones(indices.shape, dtype=torch.float64))[..., 1:]
    bias = counts.repeat_interleave(q.shape[-3] // counts.shape[-3], -3).log()

    def ours(q, k, v, **options):
        inputs = (x.swapaxes(-2, -3) if layout == "blhd" else x for x in (q, k, v))
        out, lse = heedful.sparse_attention(
            *inputs, indices, **options, layout=layout, return_lse=True, backend=backend
        )
        return out.swapaxes(-2, -3) if layout == "blhd" else out, lse

    expected = Expected(lambda q, k, v, **options: formula(q, k, v, bias=bias, **options), q, k, v, options)
    expected.assert_met_by(results(ours, q, k, v, options))


def some_indices(heads=1, queries=21, keys=90, chosen=19):
    """With unused places, repeats and a query that lists nothing."""
    indices = torch.randint(-keys // 4, keys, (2, heads, queries, chosen)).clamp(min=-1)
    indices[0, 0, 0] = -1
    return indices


@each_backend
@pytest.mark.parametrize("option", ["plain", "scales", "softcap", "sinks"])
@pytest.mark.parametrize("heads", [1, 2])
def test_options(heads, option, backend, poisoned_memory):
    check(*qkv((2,), 6, 2, 21, 90, 24, 40), some_indices(heads), backend, **OPTIONS[option](2, 6, 0, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "dim", "chosen"), [(2, 3, 1), (16, 128, 300), (2, 64, 64)])
def test_sizes_and_dtypes(heads, dim, chosen, dtype, kernels, poisoned_memory):
    check(*qkv((2,), heads, 2, 21, 90, dim, dtype=dtype), some_indices(chosen=chosen).int(), layout="blhd")
    assert any("sparse" in name for name in kernels)


@each_backend
def test_no_other_row_is_read(backend):
    (q, k, v), indices = qkv((2,), 2, 1, 21, 90), some_indices(keys=40) * 2 + 1
    expected = heedful.sparse_attention(q, k, v, indices, backend=backend)
    k[:, :, ::2] = v[:, :, ::2] = math.nan
    assert torch.equal(heedful.sparse_attention(q, k, v, indices, backend=backend), expected)


@pytest.mark.parametrize("index", [90, -2, 2**40])
def test_an_index_out_of_range_is_refused_also_after_a_right_call(index):
    inputs, indices = qkv((2,), 2, 1, 21, 90), some_indices()
    heedful.sparse_attention(*inputs, indices)
    indices[1, 0, 5, 7] = index
    for convert in torch.clone, torch.Tensor.numpy:
        with pytest.raises(ValueError, match=f"below the number of keys, 90.* got {index}"):
            heedful.sparse_attention(*map(convert, (*inputs, indices)))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_under_jit_an_index_out_of_range_is_an_unused_place(backend):
    inputs, indices = qkv((2,), 2, 1, 21, 90), some_indices().int()
    attend = jax.jit(lambda *given: heedful.sparse_attention(*given, backend=backend))
    found, expected = (
        attend(*map(to_jax, (*inputs, x))) for x in (indices.where(indices >= 0, 90 + 7 * torch.arange(19)), indices)
    )
    assert (found == expected).all()


@pytest.mark.parametrize(
    ("change", "message"), [(torch.Tensor.float, "integers"), (lambda x: x[:, 0], "shape"), (lambda x: x.mT, "shape")]
)
def test_other_indices_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        heedful.sparse_attention(*qkv((2,), 2, 2, 21, 90), change(some_indices()))


@pytest.mark.parametrize("way", ["accelerate", "by name"])
def test_deepseeks_top_k_attention(way, kernels, without_gradients):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
    sizes |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 2}
    sizes |= {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 16}
    stock = build(lambda: hf.DeepseekV32ForCausalLM(hf.DeepseekV32Config(**sizes, **SPECIAL)))
    fast, ids = copy.deepcopy(stock), torch.randint(3, 98, (2, 80))
    heedful.accelerate(fast) if way == "accelerate" else fast.set_attn_implementation("heedful")
    mask = (torch.arange(80) >= torch.tensor([[0], [9]])).long()
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (model.generate(ids, attention_mask=mask, **options).logits for model in (fast, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert any("sparse" in name for name in kernels)
