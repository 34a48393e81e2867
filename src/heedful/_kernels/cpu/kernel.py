"""A CPU kernel as Python sees it: compiled or loaded from the cache on first use."""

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
from heedful._kernels.cpu.target import TARGET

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


def load_ir(source: str, name: str) -> int:
    """The address of a function that is given as a few lines of LLVM IR."""
    with _loading:
        _engine().add_module(llvm.parse_assembly(source))
        _engine().finalize_object()
        return _engine().get_function_address(name)


class Kernel:
    """The function `name(queue, job)` in `module`. Every thread runs it, taking items until none is left."""

    def __init__(self, module: str, name: str) -> None:
        self.name = name
        self._module = module
        self._function: Any = None

    def source(self) -> Any:
        return getattr(importlib.import_module(self._module), self.name)

    def compile(self) -> bytes:
        """Its machine code, which also goes into the cache."""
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
        if self._function is not None:
            return self._function
        with _loading:
            if self._function is None:
                code = cache.read(self.name) or self.compile()
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _engine().finalize_object()
                self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_engine().get_function_address(self.name))
        return self._function
