"""A CPU kernel as Python sees it: compiled or loaded from the cache on first use."""

import array
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm

from heedful._cpu import portable, target
from heedful._cpu.runtime import cache, compiling
from heedful._cpu.runtime.interruptions import uninterrupted
from heedful._cpu.runtime.notice import notify, progress_line
from heedful._cpu.target import TARGET
from heedful._cpu.variant import PLAIN, Variant

_loading = threading.Lock()
_linked: dict[str, bytes] = {}  # the object code of each unit that is loaded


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


def _link(entry: bytes, name: str) -> int:
    """The kernel's address. A shared unit is loaded once, with the first kernel that has it."""
    with uninterrupted():
        for unit, code in compiling.units_in(entry).items():
            if unit not in _linked:
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _linked[unit] = code
        _engine().finalize_object()
        return _engine().get_function_address(name)


class Kernel:
    """The function `name(queue, job, arena)` in `module`. Every thread runs it, taking items until none is left."""

    def __init__(self, module: str, name: str, variant: Variant = PLAIN, text: str = "") -> None:
        self.source = compiling.Source(module, name, variant.product, text)
        self.name = self.source.symbol
        self.address = 0  # until it is loaded
        self.function: Any = None
        if not text:
            KERNELS[self.name] = self

    def cached(self) -> bytes | None:
        """Its entry for this very processor, or else the portable one that computes the same."""
        entry = cache.read(self.name)
        if entry is None and (level := portable.level_for(self.source.product, target.TARGET)):
            return cache.read(self.name, level)
        return entry


KERNELS: dict[str, Kernel] = {}  # each enters itself, unless it is made from a user's function
_tables: dict[tuple[Kernel, ...], "array.array[int]"] = {}


def variants_of(module: str, name: str, products: Iterable[str]) -> dict[str, Kernel]:
    return {product: Kernel(module, name, Variant(product)) for product in products}


_from_texts: dict[tuple[str, str, str], Kernel] = {}


def kernel_from(module: str, name: str, text: str) -> Kernel:
    """The one that `name(text)` in `module` makes. Its code stays loaded, as every kernel's does."""
    return _from_texts.setdefault((module, name, text), Kernel(module, name, text=text))


def _compiled(kernels: Sequence[Kernel]) -> dict[Kernel, bytes]:
    """Their entries, which also go into the cache."""
    names = dict.fromkeys(
        "a model's routines" if kernel.source.module.endswith("routines") else kernel.name for kernel in kernels
    )
    notify(f"compiling {' and '.join(names)} for this CPU ...")
    start, entries, are_kept = time.perf_counter(), {}, True
    sources = [kernel.source for kernel in kernels]
    with progress_line() as show, contextlib.closing(compiling.machine_code(sources, _linked, show)) as finished:
        for kernel, entry in zip(kernels, finished, strict=True):
            entries[kernel] = entry
            are_kept &= cache.write(kernel.name, entry)
    outcome = f"later runs load it from {cache.cache_dir()}"
    if not are_kept:
        outcome = f"{cache.why_unwritable()}, so set HEEDFUL_CACHE_DIR to keep it for later runs"
    notify(f"compiled in {time.perf_counter() - start:.1f} s; {outcome}")
    return entries


def _load(kernels: Sequence[Kernel], upcoming: Callable[[], Iterable[Kernel]]) -> None:
    entries = {kernel: kernel.cached() for kernel in kernels if not kernel.address}
    if missing := [kernel for kernel, entry in entries.items() if entry is None]:
        missing += [each for each in upcoming() if not (each in entries or each.address or each.cached())]
    for kernel, entry in (entries | (_compiled(missing) if missing else {})).items():
        assert entry is not None
        address = _link(entry, kernel.name)
        kernel.function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        kernel.address = address


def load_together(kernels: tuple[Kernel, ...], upcoming: Callable[[], Iterable[Kernel]] = tuple) -> int:
    """The address of a lasting table of their addresses.

    Those that the cache lacks are compiled side by side. If there are any, so are the `upcoming` ones that it lacks.
    """
    if kernels not in _tables:
        with _loading:
            _load(kernels, upcoming)
            _tables.setdefault(kernels, array.array("q", [kernel.address for kernel in kernels]))
    return _tables[kernels].buffer_info()[0]
