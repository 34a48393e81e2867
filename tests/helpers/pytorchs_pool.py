"""The kernels run on PyTorch's own threads. It needs no pytest, so Wine can run it."""

import ctypes
import sys
import threading

import torch

import heedful
from heedful._cpu.runtime import pool
from heedful._frameworks.torch import memory


def threads_in_a_team_of(count):
    seen = []
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda argument: seen.append((argument, threading.get_native_id())))
    memory.openmp_parallel()(task, 1 << 40, count, 0)
    assert [argument for argument, _ in seen] == [1 << 40] * count
    return {thread for _, thread in seen}


def check():
    team = threads_in_a_team_of(3)
    assert len(team) == 3
    assert threading.get_native_id() in team
    assert len(threads_in_a_team_of(2)) == 2

    if sys.platform == "win32":  # a second copy of the runtime would not know PyTorch's setting
        torch.set_num_threads(7)
        assert ctypes.CDLL(memory.WINDOWS_OPENMP).omp_get_max_threads() == 7

    torch.set_num_threads(2)
    inputs = torch.randn(3, 2, 4, 300, 32, requires_grad=True)
    results = []
    for given, backend in (inputs, "cpu"), (inputs.double(), "reference"):
        out = heedful.attention(*given, causal=True, backend=backend)
        results.append((out.float(), *torch.autograd.grad(out.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert not pool._workers
    print("the kernels ran on PyTorch's pool")


if __name__ == "__main__":
    check()
