"""cosine_attention, merge_attention, attention_weights and explain."""

import math
import warnings
from unittest import mock

import pytest
import torch
from oracles.attention import formula, qkv, results
from torch.nn.functional import normalize

import heedful
from heedful._cpu.runtime import verdicts
from heedful._ops.attention.native import preference


def assert_results_close(ours, exact, inputs, options):
    found, expected = results(ours, *inputs, options), results(exact, *inputs, options, torch.float64)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [10.0, torch.tensor([1.0, 5.0, 10.0, 20.0])], ids=["number", "learned"])
def test_cosine_normalises_each_row(scale):
    assert_results_close(
        lambda **given: heedful.cosine_attention(**given, return_lse=True),
        lambda q, k, **given: formula(normalize(q, dim=-1), normalize(k, dim=-1), **given),
        qkv(kv_heads=2),
        {"scale": scale, "causal": True},
    )


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize(("dim", "dtype"), [(3, torch.float32), (40, torch.float32), (64, torch.bfloat16)])
def test_cosine_in_any_layout_and_over_several_items(dim, dtype, layout):
    inputs = qkv((2, 1), 2, 1, 5, 1100, dim, 8, dtype=dtype)
    inputs = [x.transpose(-2, -3) for x in inputs] if layout == "blhd" else inputs
    options = {"layout": layout, "scale": 2.0, "return_lse": True}
    found = results(heedful.cosine_attention, *inputs, options)
    exact = results(heedful.cosine_attention, *inputs, options | {"backend": "reference"}, torch.float64)
    for name, x in exact.items():
        assert (found[name] - x).abs().max() < (1e-5 if dtype == torch.float32 else 3e-2) * x.abs().max(), name


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e30])
def test_cosine_ignores_the_length_of_rows(size):
    q, k, v = qkv()
    plain, scaled = (results(heedful.cosine_attention, q * x, k, v, {"return_lse": True}) for x in (1, size))
    torch.testing.assert_close(scaled["d_q"] * size, plain["d_q"], rtol=1e-4, atol=1e-4)
    found = heedful.cosine_attention((q * size).numpy(), (k * size).numpy(), v.numpy())
    torch.testing.assert_close(torch.from_numpy(found), heedful.cosine_attention(q, k, v))


def test_cosine_with_zero_rows_and_nan():
    q, k, v = qkv()
    q[:, :, 3], k[:, :, 60:65], k[:, :, 65:, 1] = 0, math.nan, math.inf
    options = {"key_mask": torch.arange(70) < 60, "return_lse": True}
    found = results(heedful.cosine_attention, q, k, v, options)
    assert all(x.isfinite().all() for x in found.values())
    torch.testing.assert_close(found["out"][:, :, 3], v[:, :, :60].mean(-2))
    assert heedful.cosine_attention(q, k, v).isnan().all()


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_split_equals_whole(layout):
    def flip(x):
        return x.swapaxes(-2, -3) if layout == "blhd" else x

    def in_parts(q, k, v, sinks=None):
        parts = [
            heedful.attention(flip(q), flip(k[:, :, a:b]), flip(v[:, :, a:b]), causal=True, q_offset=-5 - a,
                              sinks=None if a else sinks, layout=layout, return_lse=True)
            for a, b in ((0, 20), (20, 20), (20, 70))
        ]  # fmt: skip
        out, lse = heedful.merge_attention(*zip(*parts, strict=True), layout=layout)
        return flip(out), lse

    for options in {}, {"sinks": torch.randn(4)}:
        assert_results_close(in_parts, lambda **given: formula(**given, causal=True, q_offset=-5), qkv(), options)


def test_merge_keeps_the_kind_and_dtype():
    q, k, v = (x.numpy() for x in qkv(dtype=torch.float16))
    parts = [heedful.attention(q, k[:, :, s], v[:, :, s], return_lse=True) for s in (slice(30), slice(30, None))]
    merged, whole = heedful.merge_attention(*zip(*parts, strict=True)), heedful.attention(q, k, v, return_lse=True)
    torch.testing.assert_close(merged, whole, rtol=2e-3, atol=2e-3)


def test_weights_times_values_is_attention():
    q, k, v = qkv(kv_heads=2)
    options = {"causal": True, "sinks": torch.randn(4), "dropout": 0.2, "seed": 4, "softcap": 3.0}
    weights = heedful.attention_weights(q.swapaxes(1, 2), k.swapaxes(1, 2), layout="blhd", **options)
    torch.testing.assert_close(weights @ v.repeat_interleave(2, 1), heedful.attention(q, k, v, **options))


@pytest.mark.parametrize(
    ("target", "options", "backend", "reason"),
    [
        (torch.float32, {}, "cpu", "not 'native': it could serve"),
        (torch.float32, {"softcap": 5.0}, "cpu", "cannot serve softcap"),
        (torch.float32, {"backend": "reference"}, "reference", "asked for"),
        (torch.float64, {}, "reference", "not 'cpu': the CPU kernels do not compute in float64"),
        ("meta", {"causal": True}, "native", "not 'cpu': the inputs are on meta"),
        ("meta", {"return_lse": True}, "reference", "cannot serve return_lse"),
    ],
)
def test_explain(target, options, backend, reason):
    explanation = heedful.explain(*(x.to(target) for x in qkv()), **options)
    assert explanation.backend == backend
    assert reason in str(explanation)
    assert all(name in str(explanation) for name in ("cpu", "triton", "xla", "native", "reference"))


def test_a_quadratic_fallback_warns_once_with_the_reason():
    inputs = qkv(dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        heedful.attention(*inputs, backend="reference")
        assert not caught
        heedful.attention(*inputs)
        heedful.attention(*inputs)
    assert [(w.category, "float64" in str(w.message)) for w in caught] == [(heedful.FallbackWarning, True)]


@pytest.mark.parametrize(("sdpa_seconds", "backend"), [(0.5, "native"), (1.0, "cpu")])
@pytest.mark.usefixtures("no_verdicts")
def test_a_cpu_with_a_matrix_unit_gets_whichever_kernel_is_faster(sdpa_seconds, backend, monkeypatch):
    monkeypatch.setattr(preference, "_MATRIX_UNIT_DTYPES", {torch.bfloat16})
    monkeypatch.setattr(preference, "_sdpa_wins", preference._sdpa_wins.__wrapped__)
    monkeypatch.setattr(verdicts, "_least_seconds", lambda runs: [1.0, sdpa_seconds])
    large = qkv(queries=512, dtype=torch.bfloat16)
    assert heedful.explain(*large, causal=True).backend == backend
    others = (
        heedful.explain(*large, window=(9, 0)),
        heedful.explain(*qkv(queries=512)),
        heedful.explain(*qkv(dtype=torch.bfloat16)),
    )
    assert {explanation.backend for explanation in others} == {"cpu"}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("slower", "sdpa_wins"), [("run_kernels", True), ("attend_natively", False)])
@pytest.mark.usefixtures("no_verdicts")
def test_the_timing_finds_the_faster_kernel_and_draws_no_random_number(slower, sdpa_wins, trains, monkeypatch):
    """Both kernels run, but on a clock that moves only while the slower one does."""
    slow_kernel = mock.Mock(wraps=getattr(preference, slower))
    monkeypatch.setattr(preference, slower, slow_kernel)
    monkeypatch.setattr(verdicts, "time", mock.Mock(perf_counter=lambda: slow_kernel.call_count))
    state = torch.get_rng_state()
    assert preference._sdpa_wins.__wrapped__(torch.float16, trains) == sdpa_wins
    assert torch.equal(state, torch.get_rng_state())


def test_the_native_backend_has_second_derivatives():
    def second(backend):
        (first,) = torch.autograd.grad(
            heedful.attention(x, x, x, causal=True, backend=backend).sin().sum(), x, create_graph=True
        )
        return first, torch.autograd.grad(first.square().sum(), x)

    x = torch.randn(2, 2, 9, 8, requires_grad=True)
    torch.testing.assert_close(second("native"), second("reference"), rtol=1e-4, atol=1e-4)
