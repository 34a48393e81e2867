"""Every option, on every backend that serves it, against the float64 formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from options import EDGES, NATIVE_OPTIONS, OPTIONS, chance, strided
from oracles.attention import BACKENDS, check, qkv

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(130, 201), (2, 130)], ids=["tiled", "decoding"])
@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend in BACKENDS for name in OPTIONS] + [("native", n) for n in NATIVE_OPTIONS],
)
def test_option(backend, name, queries, keys, dtype):
    inputs = qkv(kv_heads=2, queries=queries, keys=keys, value_dim=48, dtype=dtype)
    check(*inputs, backend, **OPTIONS[name](2, 4, queries, keys))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [19, 80])
@pytest.mark.parametrize("length", [257, 1025])
def test_ragged_lengths_and_head_sizes(length, dim, causal):
    check(*qkv((1,), heads=2, queries=length, dim=dim), causal=causal)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (1024, 3), (7, 1024), (256, 200)])
@pytest.mark.parametrize("queries", [1, 70])
def test_extreme_head_sizes(queries, dim, value_dim):
    check(*qkv((1,), heads=2, queries=queries, keys=100, dim=dim, value_dim=value_dim), scale=torch.tensor(dim**-0.5))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sizes", [{"queries": 0, "keys": 5}, {"keys": 0}, {"queries": 0}, {"batch": (0,)}], ids=str)
def test_empty_inputs(sizes, backend):
    q, k, v = qkv(**sizes)
    check(q, k, v, backend, causal=True)
    check(q, k, v, backend, sinks=torch.randn(4), bias=torch.randn(q.shape[-2], k.shape[-2]), dropout=0.5, seed=1)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("keys", "dim", "value_dim"), [(1, 16, 16), (203, 8, 40), (2100, 64, 3)])
@pytest.mark.parametrize("name", ["plain", "offsets", "window", "holes", "bias", "dropout", "all-dropped"])
def test_one_query_for_each_key_head(name, keys, dim, value_dim, dtype):
    inputs = qkv((3,), heads=2, queries=1, keys=keys, dim=dim, value_dim=value_dim, dtype=dtype)
    check(*inputs, **OPTIONS[name](3, 2, 1, keys))
    check(
        *inputs,
        **{"bias": torch.randn(3, 2, 1, keys).to(dtype), "key_mask": chance(3, keys)} | OPTIONS[name](3, 2, 1, keys),
    )


def test_float64_is_exact_to_float64():
    q, k, v = qkv(dtype=torch.float64)
    check(q, k, v, causal=True, softcap=3.0, dropout=0.3, seed=1, bias=torch.randn(70, 70, dtype=torch.float64))


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("shape", [(3, 4, 150, 210), (1, 4, 150, 210), (3, 1, 150, 210), (150, 210), (3, 1, 1, 210),
                                   (1, 210), (1, 4, 150, 1), (1, 1, 1, 1)], ids=str)  # fmt: skip
def test_bias_gradient_has_the_shape_of_the_bias(shape, threads):
    heedful.set_num_threads(threads)
    inputs = qkv((3,), kv_heads=2, queries=150, keys=210)
    check(*inputs, bias=torch.randn(shape), key_mask=chance(3, 210), sinks=torch.randn(4))


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "keys", "heads"), [(1, 3000, 4), (1, 2100, 32), (600, 600, 1)])
def test_one_problem_shared_among_threads(queries, keys, heads, dtype, threads):
    heedful.set_num_threads(threads)
    inputs = qkv((1,), heads, 1, queries, keys, dtype=dtype)
    check(*inputs, causal=True, sinks=torch.randn(heads), scale=torch.rand(heads) / 4, dropout=0.2, seed=3)
    check(*inputs, key_mask=torch.arange(keys) > keys - 40)


@pytest.mark.parametrize("backend", [*BACKENDS, "native"])
@pytest.mark.parametrize(
    ("q_batch", "kv_batch"), [((), ()), ((2, 1, 3), (2, 1, 3)), ((2, 3), (1, 3)), ((2, 1), (3,)), ((), (2,))], ids=str
)
def test_batch_axes_broadcast(q_batch, kv_batch, backend):
    q, (_, k, v) = qkv(q_batch, queries=20)[0], qkv(kv_batch, kv_heads=2, queries=33)
    batch = torch.broadcast_shapes(q_batch, kv_batch)
    bias = torch.randn(*batch[:1], *[1] * len(batch[1:]), 4, 20, 33)
    check(q, k, v, backend, "blhd", bias=bias, key_mask=chance(*batch, 33))


@settings(max_examples=100)
@given(st.data())
def test_random_shapes_strides_and_options(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    heedful.set_num_threads(pick(1, 2, 3))
    batch, kv_heads, group, queries, keys = pick(1, 3), pick(1, 2), pick(1, 1, 3), pick(*EDGES), pick(*EDGES)
    dims = pick(4, 16, 19, 64, 72), pick(3, 16, 40, 64, 80)
    inputs = qkv((batch,), kv_heads * group, kv_heads, queries, keys, *dims, dtype=pick(*DTYPES))
    options = {}
    for name in data.draw(st.lists(st.sampled_from(list(OPTIONS)), max_size=4)):
        options |= OPTIONS[name](batch, kv_heads * group, queries, keys)
    styles = "dense", "sliced", "spaced", "heads-last", "columns-first"
    for name in {"mask", "bias"} & set(options):
        options[name] = strided(options[name], styles[keys % 5])
    check(*(strided(x, pick(*styles)) for x in inputs), "cpu", pick("bhld", "blhd"), **options)


def test_strides_of_zero():
    q, k, v = qkv()
    check(q[:, :, :1].expand_as(q), k[..., :1].expand_as(k), v[:1, :1].expand_as(v))
