"""Very large inputs, and very many calls."""

import math
import sys

import numpy as np
import pytest
import torch
from oracles.attention import check, qkv
from processes import python

import heedful

OPERATIONS = {  # all on (batch, length, heads, dim)
    "exact": lambda *rows, **options: heedful.attention(*rows, window=(3, 0), layout="blhd", **options),
    "linear": lambda *rows, **options: heedful.linear_attention(*rows, causal=True, layout="blhd", **options),
    "neighborhood": lambda *rows, **options: heedful.neighborhood_attention(*rows, 3, **options),
}
each_operation = pytest.mark.parametrize("attend", OPERATIONS.values(), ids=OPERATIONS)


def with_gradient(attend, x, **options):
    out = attend(x.requires_grad_(), x, x, **options)
    return out, *torch.autograd.grad(out, x, out)


@each_operation
@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(axis, attend):
    x = torch.randn(3, 3, 3, 3).half()
    strides = list(x.stride())
    strides[axis] = 2**30 + 64
    spread = torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x)  # only the pages in use are ever touched
    torch.testing.assert_close(with_gradient(attend, spread), with_gradient(attend, x), rtol=0, atol=0)


@pytest.mark.exhaustive
@each_operation
def test_an_output_of_more_than_2_to_the_31_elements(attend):
    q, v = torch.randn(1, 64, 1, 4).half(), torch.randn(1, 64, 1, 1024).half()
    out = attend(q.expand(2**15 + 9, -1, -1, -1), q, v)
    assert torch.equal(out[[0, -1]], attend(q, q, v).expand(2, -1, -1, -1))


@each_operation
def test_a_batch_of_70_000(attend):
    x = torch.randn(70_000, 4, 1, 2)
    found, expected = with_gradient(attend, x), with_gradient(attend, x.detach().double(), backend="reference")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", ["exact", "neighborhood"])
def test_windows_on_a_length_of_70_000(name):
    x = torch.randn(1, 70_000, 1, 4)
    found, expected = with_gradient(OPERATIONS[name], x), with_gradient(OPERATIONS[name], x.detach()[:, -50:].double())
    ends = ([each[:, -40:] for each in results] for results in (found, expected))
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(("queries", "keys"), [(70_000, 20), (20, 70_000), (1, 70_000)])
def test_dense_attention_on_a_length_of_70_000(queries, keys):
    check(*qkv((), 1, queries=queries, keys=keys, dim=4), alibi=torch.tensor([1e-5]), dropout=0.1, seed=1)


@each_operation
@pytest.mark.parametrize("batch", [2**40, 2**55])
def test_an_output_too_large_for_memory_raises(batch, attend):
    x = np.broadcast_to(np.ones((1, 4, 1, 2), np.float32), (batch, 4, 1, 2))
    with pytest.raises(MemoryError):
        attend(x, x, x)
    with pytest.raises(RuntimeError, match="allocate"):
        attend(*[torch.ones(1, 4, 1, 2).expand(x.shape)] * 3)


@each_operation
@pytest.mark.parametrize(("shape", "words"), [((1, 2**30, 1, 1), "at most 1073741823"), ((1, 4, 1, 1025), "to 1024")])
def test_input_past_a_limit_is_refused(shape, words, attend):
    with pytest.raises(ValueError, match=words):
        attend(*[torch.ones(()).expand(shape)] * 3)


@pytest.mark.one_in(3)
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize("count", [20_000, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_many_calls_leak_nothing(count):
    finished = python(f"""
        import gc, itertools, os, threading, torch, heedful
        from heedful._tools.diagnose import proc

        def calls(count):
            for index, attend in zip(range(count), itertools.cycle(operations)):
                x = rows[index // 90 % len(rows)]  # more shapes than there are plans kept
                attend(x.requires_grad_()).sum().backward() if index % 20 == 0 else attend(x.detach().numpy())
            gc.collect()
            counts = len(gc.get_objects()), len(os.listdir("/proc/self/fd")), threading.active_count()
            return proc.size("self/status", "VmRSS"), *counts

        rows = [torch.randn(1, length, 1, dim) for length in range(3, 18) for dim in range(1, 11)]
        operations = (
            lambda x: heedful.attention(x, x, x, layout="blhd"),
            lambda x: heedful.linear_attention(x, x, x, causal=True, layout="blhd"),
            lambda x: heedful.neighborhood_attention(x, x, x, 3),
        )
        print(*(after - before for before, after in zip(calls(14_000), calls({count}))))
    """)
    memory, objects, files, threads = map(int, finished.stdout.split())
    assert (memory < 2e6, math.fabs(objects) < 1000, files, threads) == (True, True, 0, 0), finished.stdout
