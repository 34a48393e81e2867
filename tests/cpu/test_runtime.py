"""Imports, threads, processes, interruption and memory."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu.test_limits import OPERATIONS
from oracles.attention import check, qkv
from processes import python, run

import heedful
from heedful._cpu.products.peak import PEAK, PeakJob
from heedful._cpu.runtime import launch, programs, threads
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Image, Program, Stage
from heedful._cpu.runtime.quota import cpu_limit
from heedful._ops.attention.cpu import plan
from heedful._tools.bench.measure import extra_memory

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process and memory interfaces")


def test_importing_loads_no_heavy_library():
    code = "import sys, heedful; print({'torch', 'jax', 'triton', 'transformers'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


def test_thread_counts():
    assert heedful.get_num_threads() == torch.get_num_threads()
    heedful.set_num_threads(5)
    heedful.attention(*qkv())
    assert heedful.get_num_threads() == 5 != torch.get_num_threads()
    assert python("import heedful; print(heedful.get_num_threads())", OMP_NUM_THREADS="3,1").stdout.strip() == "3"


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_calls_from_eight_threads_at_once(threads, convert):
    def every_operation(x):
        x = x.detach().requires_grad_() if torch.is_tensor(x) else x
        outs = [attend(x, x, x) for attend in OPERATIONS.values()]
        return [*outs, *torch.autograd.grad(outs, x, outs)] if torch.is_tensor(x) else outs

    inputs = [convert(torch.randn(2, 300 + index, 4, 32)) for index in range(8)]
    expected = list(map(every_operation, inputs))
    heedful.set_num_threads(threads)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(every_operation, inputs * 4))
    torch.testing.assert_close(found, expected * 4, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a", {"a/cpu.max": "1000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("nonsense", {"cpu.max": ""}, 64),
    ],
)
def test_a_containers_cpu_limit_bounds_the_default_threads(membership, files, count, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(
        "heedful._cpu.runtime.quota.cpu_limit", lambda: cpu_limit.__wrapped__(tmp_path, tmp_path / "membership")
    )
    assert threads.process_threads() == count


@pytest.mark.one_in(3)
@pytest.mark.parametrize("start", ["spawn", pytest.param("fork", marks=linux_only)])
def test_data_loader_workers_after_the_parent_has_used_a_kernel(start, tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import sys, torch, heedful

        def attend(batch):
            heedful.set_num_threads(2)
            return heedful.attention(*batch * 3), torch.from_numpy(heedful.attention(*[batch[0].numpy()] * 3))

        if __name__ == "__main__":
            samples = torch.randn(4, 4, 200, 16)
            expected = [attend([x]) for x in samples]
            options = {"num_workers": 2, "timeout": 120, "multiprocessing_context": sys.argv[1]}
            loader = torch.utils.data.DataLoader(samples, collate_fn=attend, **options)
            torch.testing.assert_close(list(loader), expected)
    """)
    finished = run(tmp_path / "job.py", start)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.one_in(3)
@linux_only
def test_ctrl_c_ends_calls_that_would_take_minutes():
    """It measures the CPU time of each thread, which a busy machine does not stretch. The system's is left out: a
    virtual machine may need seconds to provide the pages of a gigabyte of results."""
    finished = python("""
        import functools, os, signal, threading, torch, heedful
        from unittest import mock

        def rows(*shape):
            return torch.randn(shape[-1]).expand(shape)

        def backward(attend, x, *others):
            with mock.patch("heedful._cpu.runtime.launch.run"):  # skips the forward pass
                out = attend(x.requires_grad_(), x, x, *others)
            return lambda: torch.autograd.grad(out, [x, *others][-1], out)

        def interrupt():
            sent.append(os.times().user)
            os.kill(os.getpid(), signal.SIGINT)

        def calls(n):
            line, many, image = rows(2, n * 1000, 64), rows(n // 4, 1, n * 4, 64), rows(1, n // 2, n // 2, 2, 32)
            windows = functools.partial(heedful.neighborhood_attention, kernel_size=n // 4)
            options = {"feature_map": "favor", "projection": rows(4 * n, 64).numpy(), "causal": True}
            favor = functools.partial(heedful.linear_attention, **options)
            for attend, x in (heedful.attention, line), (favor, line), (windows, image):
                yield functools.partial(attend, x, x, x)
                yield functools.partial(attend, *[x.numpy()] * 3)
                yield backward(attend, x.detach())
            biased = lambda q, k, v, bias: heedful.attention(q, k, v, bias=bias)
            yield backward(biased, many, rows(1, 4 * n).requires_grad_())

        heedful.set_num_threads(2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for call in calls(4):
            call()
        x, start = rows(2, 6250, 64), os.times().user
        heedful.attention(x, x, x)  # one launch's work for each thread
        print((os.times().user - start) / 2)
        for call in calls(1000):
            sent = []
            threading.Timer(0.4, interrupt).start()
            try:
                call()
            except KeyboardInterrupt:
                print((os.times().user - sent[0]) / 2)
    """)
    launch, *delays = map(float, finished.stdout.split())
    assert len(delays) == 10
    assert max(delays) < max(1.5, 15 * launch), (launch, delays)  # the second bound is for slow processors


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
    for module in programs, plan:
        monkeypatch.setattr(module, "FLOPS_PER_LAUNCH", 1)
    heedful.set_num_threads(2)
    check(*qkv((1,), heads, queries=1111, keys=333, dim=128), window=(900, 100))
    assert len(launches) >= 12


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


def test_a_job_is_checked_by_name():
    with pytest.raises(TypeError, match="for stepz"):
        PeakJob(steps=1, stepz=2)
    with pytest.raises(TypeError, match="for steps"):
        PeakJob()
    program = Program([Stage(PEAK["float32"], PeakJob(steps=1), 1, 1)], {"sum": result((1, 16))}, 1)
    with pytest.raises(TypeError, match="has an operand for sum"):
        Image(program, {})


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("given", [1, 2, 16])
def test_stages_stay_in_order_however_many_threads_the_pool_gives(given, monkeypatch):
    """One problem's backward pass, planned for seven threads, is seven stages that add to the same gradients."""
    heedful.set_num_threads(7)
    inputs = [x.requires_grad_() for x in qkv((1,), heads=1, queries=700)]
    out = heedful.attention(*inputs)
    expected, run_on_threads = torch.autograd.grad(out, inputs, out, retain_graph=True), launch.run_on_threads
    monkeypatch.setattr(launch, "run_on_threads", lambda run, image, _, pool: run_on_threads(run, image, given, pool))
    for _ in range(20):
        torch.testing.assert_close(torch.autograd.grad(out, inputs, out, retain_graph=True), expected, rtol=0, atol=0)
