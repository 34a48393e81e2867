"""A CPU kernel as Python sees it: compiled or loaded from the cache on first use."""

import ctypes
import functools
import os
import threading
import time
from typing import Any

import llvmlite.binding as llvm

from heedful._kernels.cpu import cache, compiler
from heedful._kernels.cpu.interruptions import uninterrupted
from heedful._kernels.cpu.notice import notify
from heedful._kernels.cpu.target import TARGET

_loading = threading.Lock()


def _forget_lock() -> None:
    global _loading
    _loading = threading.Lock()  # the thread that may have held it does not exist in a forked child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


@functools.cache
def _engine() -> Any:
    """Use it under `uninterrupted()`, or llvmlite may be left locked, or holding a half-linked function."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(TARGET.triple).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def load_ir(source: str, name: str) -> int:
    """The address of a function that is given as a few lines of LLVM IR."""
    with uninterrupted():
        _engine().add_module(llvm.parse_assembly(source))
        _engine().finalize_object()
        return _engine().get_function_address(name)


def _load_object(code: bytes, name: str) -> int:
    with uninterrupted():
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return _engine().get_function_address(name)


class Kernel:
    """The function `name(queue, job)` in `module`. Every thread runs it, taking items until none is left."""

    def __init__(self, module: str, name: str) -> None:
        self.name = name
        self.source = compiler.Source(module, name)
        self._function: Any = None

    def _compile(self) -> bytes:
        """Its machine code, which also goes into the cache."""
        notify(f"compiling {self.name} for this CPU ...")
        start = time.perf_counter()
        (code,) = compiler.machine_code([self.source])
        if cache.write(self.name, code):
            outcome = f"later runs load it from {cache.cache_dir()}"
        else:
            outcome = f"{cache.why_unwritable()}, so set HEEDFUL_CACHE_DIR to keep it for later runs"
        notify(f"compiled in {time.perf_counter() - start:.1f} s; {outcome}")
        return code

    def load(self) -> Any:
        if self._function is not None:
            return self._function
        with _loading:
            if self._function is None:
                address = _load_object(cache.read(self.name) or self._compile(), self.name)
                self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        return self._function
