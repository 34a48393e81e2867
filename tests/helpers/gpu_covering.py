"""The cases that `.ci/gpu` runs, most important first. Compiling takes most of their time, so they are few."""

import pytest

ALL = 1000
# The start of a test's name, and how many of its cases run. Of a shared test, only those on the GPU's backends count.
COVERING = {
    "test_gpu.py::test_each_tiling_that_may_be_chosen": ALL,
    "test_guarantees.py::test_huge_scores": ALL,
    "test_gpu_vendor.py": ALL,
    "test_gpu_first_use.py::test_right_kernels_pass": 20,
    "test_gpu_first_use.py": ALL,
    "test_gpu_decoding.py": ALL,
    "test_gpu.py::test_a_benchmark_case": 0,  # the benchmark itself follows
    "test_gpu.py": ALL,
    "test_guarantees.py": 16,
    "test_attention.py": 16,
    "test_varlen.py": 6,
    "test_paged.py": 8,
    "test_linear.py": 8,
    "test_linear_guarantees.py": 6,
    "test_neighborhood.py": 8,
}


def chosen(items, backend_of):
    groups = {start: [] for start in COVERING}
    for item in items:
        name = f"{item.path.name}::{item.name}"
        if name.startswith("test_gpu") or backend_of(item) in ("triton", "native", "jax-xla"):
            groups.get(next(filter(name.startswith, COVERING), None), []).append(item)
    if empty := [start for start, group in groups.items() if not group]:
        raise pytest.UsageError(f"no test's name starts with {' or '.join(empty)}")
    spread = [(group, min(COVERING[start], len(group))) for start, group in groups.items()]
    return [group[index * len(group) // count] for group, count in spread for index in range(count)]
