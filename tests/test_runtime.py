"""Imports, the kernel cache, threads, interruption and memory."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from oracle import check, qkv
from processes import python

import heedful
from heedful._bench.measure import extra_memory
from heedful._kernels.cpu import cache, launch
from heedful._kernels.cpu.attention import plan

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process and memory interfaces")
ATTEND = """
    import sys, numpy as np, heedful
    x = np.ones((2, 40, 8), np.float32)
    assert (heedful.attention(x, x, x) == 1).all()
    print(sorted({"torch", "numba"} & set(sys.modules)))
"""


def test_importing_loads_no_heavy_library():
    code = "import sys, heedful; print({'torch', 'jax', 'triton', 'transformers', 'numba'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


def test_the_first_process_compiles_and_says_so_and_the_next_only_loads(tmp_path):
    first, second = (python(ATTEND, HEEDFUL_CACHE_DIR=tmp_path / "new") for _ in range(2))
    assert "compiling attention_forward" in first.stderr
    assert (first.stdout.strip(), second.stdout.strip(), second.stderr) == ("['numba']", "[]", "")
    assert os.name != "posix" or (tmp_path / "new").stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert "set HEEDFUL_CACHE_DIR" in python(ATTEND, HEEDFUL_CACHE_DIR=tmp_path / "file" / "cache").stderr


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"!" + b[41:]])
def test_a_damaged_or_misnamed_entry_is_never_loaded(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path))
    assert cache.write("a", b"machine code")
    assert cache.read("a") == b"machine code"
    shutil.copy(cache.entry_path("a"), cache.entry_path("b"))
    cache.entry_path("a").write_bytes(damage(cache.entry_path("a").read_bytes()))
    assert (cache.read("a"), cache.read("b")) == (None, None)


def test_the_cache_key_follows_helpers_and_the_tile_shape(tmp_path):
    shutil.copytree(Path(heedful.__file__).parent, tmp_path / "heedful")

    def key(isa="avx2"):
        code = "from heedful._kernels.cpu import cache; print(cache.build_key())"
        return python(code, PYTHONPATH=tmp_path, HEEDFUL_ISA=isa).stdout

    before = key()
    assert key() == before != key("neon")
    with (tmp_path / "heedful/_kernels/cpu/simd/functions.py").open("a") as helpers:
        helpers.write("\n")
    assert key() != before


def test_thread_counts():
    assert heedful.get_num_threads() == torch.get_num_threads()
    heedful.set_num_threads(5)
    heedful.attention(*qkv())
    assert heedful.get_num_threads() == 5 != torch.get_num_threads()
    assert python("import heedful; print(heedful.get_num_threads())", OMP_NUM_THREADS="3,1").stdout.strip() == "3"


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_calls_from_many_threads_at_once(convert):
    inputs = [[convert(x) for x in qkv(queries=100 + index)] for index in range(8)]
    expected = [heedful.attention(*given) for given in inputs]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda given: heedful.attention(*given), inputs * 4))
    torch.testing.assert_close(found, expected * 4)


@linux_only
def test_a_forked_child_can_use_threads():
    python("""
        import os, signal, torch, heedful
        heedful.set_num_threads(2)
        x = torch.randn(4, 200, 16)
        expected = heedful.attention(x, x, x).numpy(), heedful.attention(*[x.numpy()] * 3)
        if os.fork() == 0:
            signal.alarm(60)
            found = heedful.attention(x, x, x).numpy(), heedful.attention(*[x.numpy()] * 3)
            os._exit(not all((a == b).all() for a, b in zip(found, expected)))
        assert os.wait()[1] == 0
    """)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("heads", [1, 4])
def test_a_long_call_returns_to_python_and_resumes(heads, monkeypatch):
    launches, run_on_threads = [], launch.run_on_threads
    monkeypatch.setattr(launch, "run_on_threads", lambda *given: (launches.append(1), run_on_threads(*given)))
    for module in launch, plan:
        monkeypatch.setattr(module, "FLOPS_PER_LAUNCH", 1)
    heedful.set_num_threads(2)
    check(*qkv((1,), heads, queries=1111, keys=333, dim=128), window=(900, 100))
    assert len(launches) >= 12


@linux_only
def test_no_access_outside_the_inputs():
    """Each input starts or ends at a page that may not be touched, so a stray read kills the process."""
    python("""
        import ctypes, itertools, mmap, torch, heedful

        def guarded(x, at_end):
            size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
            for page in 0, mmap.PAGESIZE + size:
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), mmap.PAGESIZE, 0) == 0
            start = mmap.PAGESIZE + at_end * (size - x.nbytes)
            return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)

        sizes = [1, 3, 67], [1, 18, 101], [3, 19, 32], [torch.float32, torch.float16], [False, True]
        for queries, keys, dim, dtype, at_end in itertools.product(*sizes):
            shapes = (2, queries, dim), (1, keys, dim), (1, keys, dim), (queries, keys), (2, queries, dim)
            q, k, v, bias, d_out = (guarded(torch.randn(shape, dtype=dtype), at_end) for shape in shapes)
            mask, key_mask = (guarded(torch.rand(shape) < 0.9, at_end) for shape in ((queries, keys), (keys,)))
            for options in {}, {"mask": mask, "key_mask": key_mask, "bias": bias}:
                heedful.attention(q.detach(), k, v, **options)
                heedful.attention(q.requires_grad_(), k, v, **options).backward(d_out)
    """)


@linux_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_memory_stays_under_64_mb_at_16k_tokens(dtype):
    heedful.set_num_threads(2)
    inputs = [x.requires_grad_() for x in qkv((1,), heads=8, queries=16384, dim=64, dtype=dtype)]
    padding = (torch.arange(16384) % 2048 < 256).expand(1, 8, 16384, 16384)  # 2 GB if it were ever expanded

    def train():
        out = heedful.attention(*inputs, mask=padding, window=(2048, 0), dropout=0.1)
        return out, *torch.autograd.grad(out, inputs, out)

    train()
    assert extra_memory(train) < 64e6
    assert extra_memory(lambda: [torch.ones(25_000_000).sum()]) > 90e6
