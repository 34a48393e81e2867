"""A choice between two kernels that was made by timing is the same in every later process."""

import pytest
import torch
from processes import python

import heedful
from heedful._cpu.runtime import verdicts
from heedful._cpu.target import TARGET
from heedful._models.running import stack
from heedful._models.weights import products

APPLE, OTHER = "arm64-apple-darwin24.0.0", "aarch64-unknown-linux-gnu"


def ask(monkeypatch, question, seconds):
    monkeypatch.setattr(verdicts, "_least_seconds", lambda runs: seconds)
    return verdicts.ours_is_faster(question, (list, list))


@pytest.mark.parametrize(("seconds", "verdict"), [([1.0, 0.5], False), ([1.0, 0.9], True), ([0.5, 1.0], True)])
def test_the_first_timing_decides_for_good(seconds, verdict, monkeypatch, tmp_path):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path))
    assert ask(monkeypatch, "one", seconds) == verdict
    opposite = [1.0, 0.1] if verdict else [0.1, 1.0]
    assert ask(monkeypatch, "one", opposite) == verdict
    assert ask(monkeypatch, "another", opposite) != verdict


def test_where_no_verdict_can_be_kept_no_timing_decides(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert ask(monkeypatch, "one", [1.0, 0.1])


def test_no_timing_keeps_an_output_head_from_the_kernels(monkeypatch):
    """On a busy machine, PyTorch's one thread beats a team that must wait for a core."""
    monkeypatch.setattr(products, "is_faster", lambda *sizes: False)
    assert products.products_are_faster(torch.float32, 1, torch.empty(32_000, 512), False)
    assert not products.products_are_faster(torch.float32, 1, torch.empty(512, 512), False)


@pytest.fixture
def pytorch_wins_from_32_tokens(request, monkeypatch):
    for module, timing in (stack, "kernels_are_faster"), (products, "is_faster"):
        monkeypatch.setattr(module, "TARGET", TARGET._replace(triple=request.getfixturevalue("triple")))
        monkeypatch.setattr(module, timing, lambda dtype, threads, tokens: tokens < 32)
    heedful.set_num_threads(8)


@pytest.mark.usefixtures("pytorch_wins_from_32_tokens")
@pytest.mark.parametrize("triple", [APPLE, OTHER])
@pytest.mark.parametrize("tokens", [16, 31, 32, 100])
def test_on_apple_silicon_short_inputs_are_timed_near_their_own_size(triple, tokens):
    is_ours = triple != APPLE or tokens < 32
    assert products.products_are_faster(torch.float32, tokens, torch.ones(8, 8), False) == is_ours
    for is_encoder in False, True:
        assert stack.prefers_kernels(torch.float32, tokens, tokens, is_encoder) == is_ours
    assert stack.prefers_kernels(torch.float32, tokens, 1, is_encoder=False)


def test_on_apple_silicon_float32_attention_goes_to_whichever_was_timed_faster():
    python(
        """
        from unittest import mock
        import torch, heedful
        from heedful._cpu.target import Target

        with mock.patch.object(Target, "is_apple_silicon", True):
            from heedful._ops.attention.native import preference
        x = torch.randn(1, 2, 128, 16)
        for sdpa_wins, backend in (True, "native"), (False, "cpu"):
            with mock.patch.object(preference, "_sdpa_wins", return_value=sdpa_wins):
                assert heedful.explain(x, x, x).backend == backend
        """
    )
