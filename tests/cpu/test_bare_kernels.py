"""The checks that emulators run: they reach every kernel, and they notice a wrong result."""

import sys
from pathlib import Path

import bare_kernels
import pytest
from processes import run

from heedful._cpu.runtime.plans import CpuPath

FOLDER = Path(__file__).parents[1] / "helpers"


def test_they_pass_here_and_reach_every_kernel():
    finished = run(FOLDER / "bare_kernels.py")
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("method", "name", "words"),
    [("forward", "out", "the result"), ("backward", "k", "gradient of k"), ("tangents", "t_out", "the tangent")],
)
def test_they_notice_an_error_of_one_percent(method, name, words, monkeypatch):
    right = getattr(CpuPath, method)

    def wrong(*arguments):
        results = right(*arguments)
        return results | {name: 1.01 * results[name]}

    monkeypatch.setattr(CpuPath, method, wrong)
    with pytest.raises(AssertionError, match=words):
        bare_kernels.CHECKS["linear, tangents"]()


@pytest.mark.skipif(sys.platform == "darwin", reason="not every build for macOS has OpenMP")
def test_the_kernels_run_on_pytorchs_pool():
    finished = run(FOLDER / "pytorchs_pool.py")
    assert finished.returncode == 0, finished.stderr
