"""What the contract promises at the edges: hidden keys, NaN, empty rows, huge scores and reproducibility."""

import math

import numpy as np
import pytest
import torch
from oracles.attention import BACKENDS, check, formula, qkv, results

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory")
LOWEST = torch.finfo(torch.float32).min


def run(q, k, v, backend, **options):
    def attend(**arguments):
        if backend == "native":
            return heedful.attention(**arguments, backend=backend), None
        return heedful.attention(**arguments, backend=backend, return_lse=True)

    found = results(attend, q, k, v, options)
    with torch.no_grad():
        found["inference"] = attend(q=q, k=k, v=v, **options)[0]
    return {name: x for name, x in found.items() if x is not None}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [*BACKENDS, "native"])
@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.parametrize(("queries", "kv_heads"), [(1, 4), (1, 2), (70, 2)])
@pytest.mark.parametrize("way", ["holes", "left", "cache", "window"])
def test_padding_may_hold_anything(way, queries, kv_heads, junk, backend):
    q, k, v = qkv(kv_heads=kv_heads, queries=queries, keys=300)
    index = torch.arange(300).expand(2, 300)
    hidden, options = {
        "holes": (index % 3 == 1, {"key_mask": index % 3 != 1}),
        "left": (index < 110, {"key_mask": index >= 110, "causal": True}),
        "cache": (index >= queries + torch.tensor([[5], [120]]), {"causal": True, "q_offset": torch.tensor([5, 120])}),
        "window": (index < 300 - queries - 20, {"window": (20, 0)}),
    }[way]
    hidden = hidden[:, None, :, None]
    found = run(q, k.masked_fill(hidden, junk), v.masked_fill(hidden, junk), backend, **options)
    assert_identical(found, run(q, k, v, backend, **options))
    assert not found["d_k"].masked_select(hidden).any()
    assert not found["d_v"].masked_select(hidden).any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("way", ["mask", "bias"])
def test_a_hidden_finite_key_has_no_effect_however_large(way, softcap, backend):
    q, k, v = qkv()
    visible = (torch.arange(70) != 30).expand(70, 70)
    options = {"mask": visible} if way == "mask" else {"bias": torch.zeros(70, 70).masked_fill(~visible, -math.inf)}
    huge_k, huge_v = (x.index_fill(-2, torch.tensor(30), 3e38) for x in (k, v))
    options["softcap"] = softcap
    assert_identical(run(q * 9, huge_k, huge_v, backend, **options), run(q * 9, k, v, backend, **options))


@pytest.mark.parametrize("backend", [*BACKENDS, "native"])
@pytest.mark.parametrize("queries", [1, 70])
def test_a_hidden_bias_has_no_effect_whatever_it_is(queries, backend):
    inputs, bias = qkv(queries=queries, keys=70), torch.randn(2, 4, queries, 70)
    mask, key_mask = torch.rand(queries, 70) < 0.7, torch.rand(2, 70) < 0.8
    options = {"mask": mask, "key_mask": key_mask, "window": (40, 0)}
    is_hidden = heedful.attention_weights(*inputs[:2], **options) == 0
    junk = torch.where(is_hidden, torch.tensor([math.inf, math.nan]).repeat(35), bias)
    assert_identical(*(run(*inputs, backend, bias=x, **options) for x in (junk, bias)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_future_never_changes_the_past(backend):
    q, k, v = qkv(queries=200)
    before = run(q, k, v, backend, causal=True)
    k[:, :, 150:], v[:, :, 150:] = 1e6, -1e6
    after = run(q, k, v, backend, causal=True)
    for name in "out", "lse", "d_q":
        assert_identical(before[name][:, :, :150], after[name][:, :, :150])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("where", ["q", "k", "v", "bias"])
def test_nan_reaches_its_outputs_and_no_other_sample(where, dtype, queries, backend):
    inputs = dict(zip("qkv", qkv(queries=queries, keys=1200, dtype=dtype), strict=True))
    inputs["bias"] = torch.zeros(2, 4, queries, 1200)
    inputs[where][0, 1, 0, 3] = math.nan
    found = run(**inputs, backend=backend, softcap=None if queries == 1 else 30.0)
    for name in "out", "inference":
        assert found[name][0, 1, 0, 3].isnan()
    assert all(x[1].isfinite().all() for x in found.values())


@pytest.mark.parametrize("backend", [*BACKENDS, "native"])
def test_a_query_that_sees_no_key_gives_zeros(backend):
    q, k, v = qkv()
    q[:, :, :20] = math.nan
    found = run(q, k, v, backend, causal=True, key_mask=torch.arange(70) >= 20, scale=torch.ones(4))
    assert not found["out"][:, :, :20].any()
    assert not found["d_q"][:, :, :20].any()
    assert all(x.isfinite().all() for name, x in found.items() if name != "lse")
    assert backend == "native" or (found["lse"][:, :, :20] == -math.inf).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_row_reports_its_sink(backend):
    sinks = torch.tensor([-3.0, 0.5, 80.0, -math.inf])
    found = run(*qkv(), backend, key_mask=torch.zeros(70, dtype=torch.bool), sinks=sinks)
    assert_identical(found["lse"], sinks[:, None].expand(2, 4, 70))
    assert not found["out"].any()
    assert found["d_sinks"].isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("way", ["mask", "key_mask", "-inf", "lowest"])
def test_first_key_blocks_wholly_masked(way, backend):
    visible = torch.arange(300) >= torch.randint(100, 290, (70, 1))
    options = {
        "mask": {"mask": visible},
        "key_mask": {"key_mask": visible[:2]},
        "-inf": {"bias": torch.randn(70, 300).masked_fill(~visible, -math.inf)},
        "lowest": {"bias": torch.randn(70, 300).masked_fill(~visible, LOWEST)},
    }[way]
    check(*qkv(keys=300), backend, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_of_finfo_min_is_uniform_with_right_gradients(backend):
    q, k, v = qkv(keys=200)
    bias = torch.zeros(70, 200).index_fill(0, torch.tensor(5), LOWEST)
    check(q, k, v, backend, bias=bias)
    lse = heedful.attention(q, k, v, bias=bias, return_lse=True, backend=backend)[1]
    torch.testing.assert_close(lse, formula(q, k, v, bias=bias)[1])  # row by row, or that row's size would excuse all
    torch.testing.assert_close(heedful.attention(q, k, v, bias=bias, backend=backend)[:, :, 5], v.mean(-2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [30.0, 1e4, 1e12])
@pytest.mark.parametrize("queries", [1, 70])
def test_huge_scores(queries, size, backend):
    q, k, v = qkv(queries=queries, keys=200, dim=64)
    check(q * size, k * size, v, backend)


def test_offsets_and_windows_beyond_64_bits():
    q, k, v = qkv()
    plain = heedful.attention(q, k, v)
    assert_identical(heedful.attention(q, k, v, window=(10**30, 10**30)), plain)
    assert_identical(heedful.attention(q, k, v, causal=True, q_offset=10**30), plain)
    assert not heedful.attention(q, k, v, causal=True, q_offset=torch.tensor([-(2**63), -(2**40)])).any()


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("queries", [1, 500])
def test_the_same_inputs_give_the_same_bits(queries, threads):
    heedful.set_num_threads(threads)
    inputs = qkv((3,), heads=2, kv_heads=1, queries=queries, keys=1500)
    options = {"bias": torch.randn(queries, 1500), "scale": torch.rand(2), "dropout": 0.1, "seed": 3, "causal": True}
    first = run(*inputs, "cpu", **options)
    for _ in range(4):
        assert_identical(run(*inputs, "cpu", **options), first)


def test_a_sample_alone_equals_the_sample_in_a_batch():
    q, k, v = qkv((5,), queries=300)
    alone = heedful.attention(q[3], k[3], v[3], causal=True)
    torch.testing.assert_close(heedful.attention(q, k, v, causal=True)[3], alone, rtol=0, atol=1e-6)


def test_numpy_views_of_every_kind():
    q, k, v = (x.numpy() for x in qkv())
    expected = heedful.attention(q, k, v)
    assert type(expected) is np.ndarray
    backwards = [np.flip(np.flip(x).copy()) for x in (q, k, v)]
    swapped = [x.astype(x.dtype.newbyteorder()) for x in (q, k, v)]
    unaligned = [np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape) for x in (q, k, v)]
    for views in backwards, swapped, unaligned:
        np.testing.assert_array_equal(heedful.attention(*views), expected)


def test_inputs_are_left_alone_and_outputs_are_dense():
    inputs = qkv()
    copies = [x.clone() for x in inputs]
    for layout in "bhld", "blhd":
        assert heedful.attention(*inputs, layout=layout).is_contiguous()
    assert_identical(inputs, copies)


def test_the_floating_point_mode_is_restored():
    heedful.attention(*qkv())
    assert np.float32(1e-38) / np.float32(100) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_passes_through_and_means_round_to_even(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # float32 denormals count as zero, and the sum of two values must not overflow
        values = values.masked_fill((values.abs() < 1e-37) | (values.abs() > 1e38) & values.isfinite(), 0)
    pairs = torch.stack([values, values.roll(1)]).reshape(2, 128, 1, 512).movedim(0, -2)
    for v in pairs[..., :1, :], pairs:
        out = heedful.attention(torch.zeros(128, 1, 1, 1, dtype=dtype), torch.zeros_like(v[..., :1]), v)
        torch.testing.assert_close(out, v.float().mean(-2, keepdim=True).to(dtype), rtol=0, atol=0, equal_nan=True)
