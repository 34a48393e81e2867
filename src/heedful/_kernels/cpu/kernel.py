"""A CPU kernel as Python sees it: compiled or loaded on first use, then launched over work items."""

import array
import ctypes
import functools
import importlib
import os
import sys
import threading
import time
from typing import Any

import llvmlite.binding as llvm

from heedful._kernels.cpu import cache
from heedful._kernels.cpu.jobs import QUEUE_BYTES, Memory, Queue, pack
from heedful._kernels.cpu.target import TARGET
from heedful._kernels.cpu.threads import run_on_threads

FLOPS_PER_LAUNCH = 1e10  # per thread, about 0.2 s: then the kernel returns, so that Python can act on Ctrl-C
FLOPS_WORTH_A_THREAD = 5e5

_NEXT_ITEM, _END_ITEM, _THREADS, _OUT_OF_MEMORY = range(len(Queue.__annotations__))
_EMPTY_QUEUE = bytes(QUEUE_BYTES)
_loading = threading.Lock()


def _forget_lock() -> None:
    global _loading
    _loading = threading.Lock()  # the thread that may have held it does not exist in a forked child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(TARGET.triple).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


class Kernel:
    """The function `name(queue, job)` in `module`. Every thread runs it, taking items until none is left."""

    def __init__(self, module: str, name: str) -> None:
        self.name = name
        self._module = module
        self._function: Any = None

    def source(self) -> Any:
        return getattr(importlib.import_module(self._module), self.name)

    def _compile(self) -> bytes:
        print(f"heedful: compiling {self.name} for this CPU ...", file=sys.stderr, flush=True)
        start = time.perf_counter()
        from heedful._kernels.cpu.simd import build

        code = build.object_code(self.source(), self.name, TARGET)
        if cache.write(self.name, code):
            outcome = f"later runs load it from {cache.cache_dir()}"
        else:
            outcome = f"cannot write to {cache.cache_dir()}, so set HEEDFUL_CACHE_DIR to keep it for later runs"
        print(f"heedful: compiled in {time.perf_counter() - start:.1f} s; {outcome}", file=sys.stderr, flush=True)
        return code

    def load(self) -> Any:
        with _loading:
            if self._function is None:
                code = cache.read(self.name) or self._compile()
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _engine().finalize_object()
                self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_engine().get_function_address(self.name))
        return self._function

    def launch(self, job: tuple[Any, ...], items: int, item_flops: float, threads: int, memory: Memory) -> None:
        """Run items 0 to `items` - 1, each costing about `item_flops`."""
        function = self._function or self.load()
        words = array.array("q", _EMPTY_QUEUE + pack(job))
        address = words.buffer_info()[0]
        if items == 1 or items * item_flops < FLOPS_WORTH_A_THREAD:
            threads = 1
        words[_THREADS] = threads
        openmp_parallel = memory.openmp_parallel() if threads > 1 else None
        items_per_launch = threads * (1 + int(FLOPS_PER_LAUNCH / (item_flops + 1)))
        for first in range(0, items, items_per_launch):
            words[_NEXT_ITEM], words[_END_ITEM] = first, min(first + items_per_launch, items)
            run_on_threads(function, address, threads, openmp_parallel)
            if words[_OUT_OF_MEMORY]:
                raise MemoryError(f"{self.name} could not allocate its scratch memory")
