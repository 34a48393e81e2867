"""A short run of `fuzz.py`, in a process of its own, which a stray access would kill."""

import pytest
from processes import run


@pytest.mark.parametrize(
    ("backend", "first", "count"),
    [
        ("cpu", 0, 150),
        ("cpu", -36, 36),
        ("jax-cpu", 0, 4),
        pytest.param("cpu", 6583, 1, id="one relu feature near zero", marks=pytest.mark.exhaustive),
        pytest.param("cpu", 208673, 1, id="gradients too large for float16", marks=pytest.mark.exhaustive),
        pytest.param("triton", 40103, 1, id="relu's slope in float16", marks=pytest.mark.exhaustive),
    ],
)
def test_a_short_fuzz(backend, first, count):
    finished = run("-m", "fuzz", str(first), str(count), backend)
    lines = finished.stdout.splitlines()
    assert finished.returncode == 0, ([line for line in lines if "FAILED" in line], lines[-1:], finished.stderr)
    assert len(lines) == count
