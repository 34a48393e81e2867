"""The checks themselves must be able to fail: the tests' accuracy rule, and `heedful check`."""

import pytest
import torch
from oracles import attention as oracle
from oracles import linear as linear_oracle
from oracles import neighborhood as neighborhood_oracle
from oracles.attention import Expected, assert_accurate, qkv

from heedful._tools.diagnose import checks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def exact_attention(dtype):
    options = {"bias": torch.randn(70, 70), "scale": torch.rand(4) / 4, "sinks": torch.randn(4)}
    return Expected(oracle.formula, *qkv(dtype=dtype), options), {"d_bias", "d_scale", "d_sinks"}


def neighborhood(dtype):
    _, keys, values = neighborhood_oracle.maps(3, dtype=dtype)
    options = {"kernel_size": 5, "rpb": torch.randn(2, 9), "extra_keys": keys, "extra_values": values}
    inputs = neighborhood_oracle.maps(40, dtype=dtype)
    expected = Expected(neighborhood_oracle.dense, *inputs, options, neighborhood_oracle.TRAINED)
    return expected, {"d_rpb", "d_extra_keys", "d_extra_values"}


def decayed(dtype, log_decay):
    options = linear_oracle.map_options("projected", 32) | {"causal": True, "log_decay": log_decay}
    return linear_oracle.expected(*qkv(dtype=dtype), options), {"d_log_decay"}


CALLS = {
    "exact": exact_attention,
    "neighborhood": neighborhood,
    "decay for each token": lambda dtype: decayed(dtype, -torch.rand(70)),
    "harsh decay for each head": lambda dtype: decayed(dtype, torch.full((4, 1), -8.0)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_zeros_and_a_flipped_sign_fail_for_every_result(call, dtype):
    expected, own_names = CALLS[call](dtype)
    assert set(expected.exact) == {"out", "lse", "d_q", "d_k", "d_v"} | own_names
    for name, exact in expected.exact.items():
        expected.assert_accurate(name, exact.to(dtype))
        for factor in 0, -1, 0.5:
            with pytest.raises(AssertionError, match=f"{name}: error"):
                expected.assert_accurate(name, factor * exact.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["out", "d_q", "d_log_decay"])
def test_neither_a_small_result_nor_a_useless_formula_excuses_zeros(name, dtype):
    exact = torch.randn(4, 1).double() * 1e-5
    for naive in exact, exact + 1:
        with pytest.raises(AssertionError, match=f"{name}: error"):
            assert_accurate(name, torch.zeros(4, 1, dtype=dtype), exact, naive, dtype)


def test_a_result_that_cancels_to_zero_may_keep_roundings_of_its_terms_and_no_more():
    expected = Expected(oracle.formula, *qkv(keys=1), {}, with_lse=False)
    assert not expected.exact["d_q"].any()
    expected.assert_accurate("d_q", torch.full((2, 4, 70, 32), 1e-6))
    with pytest.raises(AssertionError, match="d_q: error"):
        expected.assert_accurate("d_q", torch.full((2, 4, 70, 32), 1e-4))


def test_an_infinity_is_right_only_for_a_value_too_large_for_its_dtype():
    exact = torch.tensor([1e5, -1e5, 6e4], dtype=torch.float64)
    assert_accurate("d_q", exact.half(), exact, exact, torch.float16)
    for wrong in exact.abs(), exact * 2:
        with pytest.raises(AssertionError, match="error inf"):
            assert_accurate("d_q", wrong.half(), exact, exact, torch.float16)


@pytest.mark.parametrize("dtype", checks.TOLERANCES)
@pytest.mark.parametrize("factor", [1, 0, -1])
def test_the_self_check_fails_when_any_one_result_is_zero_or_flipped(factor, dtype, monkeypatch):
    operation, platform = "linear, decay", checks.Platform("torch", "cpu", "cpu")
    found = checks._results(checks.samples()[operation], platform, dtype)
    exact = checks._results(checks.samples()[operation], platform._replace(backend="reference"), "float64")
    for index, result in enumerate(found):
        spoilt = [*found[:index], factor * result, *found[index + 1 :]]
        monkeypatch.setattr(checks, "_results", lambda *call, spoilt=spoilt: exact if call[2] == "float64" else spoilt)
        assert checks.run_check(operation, platform, dtype).passed == (factor == 1)
