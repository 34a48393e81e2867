"""Linear attention against its float64 formula."""

import math

import pytest
import torch
from array_api_compat import array_namespace
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.attention import BACKENDS, qkv, results
from oracles.linear import check, formula, in_pieces, map_options

import heedful
from heedful._ops.linear.cpu import plan

pytestmark = pytest.mark.usefixtures("poisoned_memory")
MAPS = ["favor", "elu", "relu", "projected", "identity"]


def options_for(name, dim, features=40):
    # Normalising by a sum that may be near zero is ill-conditioned in any implementation.
    return map_options(name, dim, features) | {"normalize": name != "identity"}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MAPS)
def test_each_feature_map(name, causal, dtype, backend):
    check(*qkv(queries=101, dtype=dtype), backend, causal=causal, **options_for(name, 32))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["favor", "elu"])
@pytest.mark.parametrize(
    ("length", "dim", "value_dim", "features"),
    [
        (0, 8, 8, 8),
        (1, 19, 7, 33),
        (2, 1, 1, 1),
        (31, 16, 15, 16),
        (32, 80, 16, 7),
        (33, 19, 80, 100),
        (257, 64, 64, 256),
    ],
)
def test_ragged_sizes(length, dim, value_dim, features, name, causal):
    inputs = qkv((1,), 2, queries=length, dim=dim, value_dim=value_dim)
    check(*inputs, causal=causal, **options_for(name, dim, features))


def test_the_largest_heads():
    check(*qkv((), 1, queries=50, dim=1024), causal=True, **options_for("elu", 1024))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 130), (130, 1), (70, 0), (0, 70), (50, 111)])
def test_cross_attention(queries, keys, name, backend):
    inputs = qkv(kv_heads=2, queries=queries, keys=keys, value_dim=20)
    check(*inputs, backend, key_mask=torch.rand(2, keys) < 0.7, **options_for(name, 32))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", ["favor", "elu"])
@pytest.mark.parametrize("decay", ["per head", "mild", "harsh", "resets"])
def test_decay(decay, name, normalize, backend):
    log_decay = {
        "per head": -torch.tensor([[0], [0.01], [0.3], [7]]),
        "mild": -torch.rand(2, 4, 150) / 10,
        "harsh": -torch.rand(2, 1, 150).pow(4) * 200,
        "resets": (-torch.rand(150) / 10).masked_fill(torch.rand(150) < 0.05, -math.inf),
    }[decay]
    options = map_options(name, 32) | {"key_mask": torch.rand(2, 150) < 0.8, "log_decay": log_decay}
    check(*qkv(kv_heads=2, queries=150), backend, causal=True, normalize=normalize, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["favor", "identity"])
@pytest.mark.parametrize("log_decay", [-5.0, -12.0, -30.0])
def test_a_harsh_decays_gradient_is_not_lost_beside_each_tokens_own_pair(log_decay, name, dtype, backend):
    """That pair outweighs the others by exp(-log_decay), and has no part in this gradient."""
    options = map_options(name, 16, 8) | {"log_decay": torch.full((1, 9), log_decay), "normalize": False}
    check(*qkv((), 1, queries=9, dim=16, dtype=dtype), backend, causal=True, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_relus_slope_follows_the_projection_as_given_not_as_rounded(dtype, backend):
    q, k, v = torch.ones(3, 1, 2, 2, dtype=dtype)
    projection = torch.tensor([[1 + 2**-13, -1.0]])  # rounded to the dtype, it would map q to 0, where the slope is 0
    options = {"feature_map": "relu", "projection": projection, "normalize": False}
    found = results(in_pieces(backend=backend), q, k, v, options)["d_q"]
    exact = results(formula, q, k, v, options, torch.float64)["d_q"]
    torch.testing.assert_close(found.double(), exact, rtol=0.03, atol=0)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("deviation", [4, 8, 20, 100])
def test_favor_with_large_norms(deviation, causal, backend):
    q, k, v = qkv((1,), 2, queries=200, dim=64)
    cuts = (70, 71, 72) if causal else ()
    check(q * deviation, k * deviation, v, backend, cuts=cuts, causal=causal, **options_for("favor", 64, 64))


@pytest.mark.parametrize("ends", [(60, 1), (1, 60)])
def test_favor_when_each_key_outweighs_all_on_one_side_of_it(ends):
    q, k, v = qkv((1,), 2, queries=100, dim=16)
    sizes = torch.linspace(*ends, 100)
    check(q, k[..., :1, :] * sizes[:, None], v, causal=True, **options_for("favor", 16))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("cuts", [(0,), (1, 2, 3, 3, 60), (32, 96), (109, 110)])
def test_pieces_equal_the_whole_gradients_included(cuts, name, backend):
    key_mask = (torch.rand(2, 110) < 0.8) & (torch.arange(110) >= torch.tensor([[0], [55]]))
    options = options_for(name, 32) | {"key_mask": key_mask, "log_decay": -torch.rand(2, 4, 110) / 5}
    check(*qkv(kv_heads=2, queries=110), backend, cuts=cuts, causal=True, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["favor", "elu"])
def test_a_sweep_that_returns_to_python_resumes(name, causal, monkeypatch):
    monkeypatch.setattr(plan, "FLOPS_PER_LAUNCH", 1)
    options = {"log_decay": -torch.rand(4, 163), "cuts": (101,)} if causal else {}
    check(*qkv(queries=163, dim=13), causal=causal, **options, **options_for(name, 13))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("threads", "flops_per_launch"), [(2, 1e10), (5, 1e10), (3, 1e6)])
@pytest.mark.parametrize("kind", ["whole", "causal", "decaying", "forgetting"])
@pytest.mark.parametrize("name", ["favor", "elu", "identity"])
def test_one_head_is_cut_into_pieces_for_the_threads(name, kind, threads, flops_per_launch, monkeypatch, kernels):
    monkeypatch.setattr(plan, "_LEAST_PIECE", 32)
    monkeypatch.setattr(plan, "FLOPS_PER_LAUNCH", flops_per_launch)
    heedful.set_num_threads(threads)
    length, keys = 700, 450 if kind == "whole" else 700
    options = {"causal": kind != "whole", "key_mask": (torch.arange(keys) > 170) & (torch.rand(1, keys) < 0.9)}
    if kind in ("decaying", "forgetting"):
        options |= {"log_decay": -torch.rand(1, length) / 50, "cuts": (200,)}
    if kind == "forgetting":
        options["log_decay"][:, 333::150] = -math.inf
    inputs = qkv((1,), 1, queries=length, keys=keys, dim=13)
    heedful.linear_attention(*inputs, causal=options["causal"])
    assert len(kernels) >= 2
    check(*inputs, **options, **options_for(name, 13))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_a_callable_feature_map(layout, backend):
    def both_signs(x):
        xp = array_namespace(x)
        return xp.exp(xp.tanh(xp.concat([x, -x], axis=-1)))

    check(*qkv(kv_heads=2), backend, layout, cuts=(30, 31), causal=True, feature_map=both_signs)


def test_float64_is_exact_to_float64():
    check(
        *qkv(dtype=torch.float64),
        cuts=(40,),
        causal=True,
        log_decay=-torch.rand(70).double(),
        **map_options("favor", 32),
    )


@settings(max_examples=120)
@given(st.data())
def test_random_shapes_strides_and_options(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    causal, batch, kv_heads = pick(True, False), pick((), (2,), (2, 1, 2)), pick(1, 2)
    queries, dim = data.draw(st.integers(1, 120)), data.draw(st.integers(2, 40))
    keys = queries if causal else data.draw(st.integers(1, 120))
    dtype = pick(torch.float32, torch.float32, torch.bfloat16, torch.float16)
    inputs = qkv(batch, kv_heads * pick(1, 3), kv_heads, queries, keys, dim, data.draw(st.integers(1, 40)), dtype)
    restride = pick(lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]])
    options = options_for(pick(*MAPS), dim, data.draw(st.integers(1, 70)))
    if pick(True, False):
        options["key_mask"] = torch.rand(*batch, keys) < pick(0.1, 0.9)
    if causal and pick(True, False):
        options["log_decay"] = -torch.rand(pick((queries,), (inputs[0].shape[-3], 1))) * pick(0.1, 3)
    if causal:
        options["cuts"] = tuple(sorted(data.draw(st.lists(st.integers(0, queries), max_size=2))))
    check(*map(restride, inputs), layout=pick("bhld", "blhd"), causal=causal, **options)
