"""Triton's real compiler and launcher against a stand-in driver, which also checks each launch's arguments."""

import json

import pytest
from gpu_bridge import DEVICE
from processes import run

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the real driver is here")


@pytest.fixture(scope="module")
def launches():
    """For each workload: the kernel, its compilation's number, and the programs."""
    workloads = "generation", "decoding", "training", "long_linear", "odd_layouts"
    finished = run("-m", "gpu_workloads", *workloads, TRITON_INTERPRET=0)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("workload", ["generation", "training"])
def test_lengths_and_batches_compile_nothing_new(workload, launches):
    assert len(launches[workload]) > 100
    assert len({module for _, module, _ in launches[workload]}) == 3


def test_a_step_that_skips_its_plan_launches_the_same(launches):
    unsplit, split = launches["decoding"][:4], launches["decoding"][4:]
    assert unsplit == unsplit[:1] * 4
    assert split == split[:2] * 4
    assert [kernel for kernel, _, _ in split[:2]] == ["attention_forward", "attention_merge"]


def test_a_kernel_assumes_no_alignment_or_width_that_is_false(launches):
    assert len({module for _, module, _ in launches["odd_layouts"]}) == 3


def test_a_long_sequence_with_few_heads_fills_the_gpu(launches):
    programs = [count for kernel, _, count in launches["long_linear"] if kernel != "linear_scan"]
    assert len(programs) == 6  # the sums and the sweep, for the outputs, the queries and the keys
    assert min(programs) >= 1000
