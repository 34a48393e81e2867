"""A choice between two kernels that was made by timing is the same in every later process."""

import pytest

from heedful._cpu.runtime import verdicts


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
