"""A short run of `fuzz.py`, in a process of its own, which a stray access would kill."""

import pytest
from processes import run


@pytest.mark.parametrize(("backend", "count"), [("cpu", 150), ("jax-cpu", 4)])
def test_a_short_fuzz(backend, count):
    finished = run("-m", "fuzz", "0", str(count), backend)
    lines = finished.stdout.splitlines()
    assert finished.returncode == 0, ([line for line in lines if "FAILED" in line], lines[-1:], finished.stderr)
    assert len(lines) == count
