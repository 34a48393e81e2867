"""Sends CPU tensors through Triton's real compiler and launcher, into the stand-in driver of `gpu_driver.c`.

No kernel runs, so results hold nothing. Use it in a process without TRITON_INTERPRET, on a machine without a GPU.
"""

import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

from heedful._gpu import devices
from heedful._ops import dispatch

_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}


class Launch(NamedTuple):
    kernel: str
    module: int  # one for each compilation
    programs: int


def install():
    """As an H100. Returns the driver's library."""
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source], check=True)
        library = ctypes.CDLL(str(path))  # from now on, the loader finds it by its name
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = (lambda: 0), (lambda device=0: 0)
    driver.get_device_capability = lambda device=0: (9, 0)
    triton.runtime.driver.set_active(driver)
    devices.describe, devices.refusal = (lambda device: devices.Device(devices.HOPPER, 132)), (lambda *device: None)
    del dispatch.BACKENDS["cpu"]
    return library


def _parameters(value, kind, place, compiled):
    """The bytes of each one that the kernel takes. What the kernel assumes of it must be true."""
    if isinstance(kind, tuple):
        parts = enumerate(zip(value, kind, strict=True))
        return [each for index, part in parts for each in _parameters(*part, (*place, index), compiled)]
    if kind == "constexpr":
        assert compiled.src.constants[place] == value, (place, value)
        return []
    number = value.data_ptr() if kind.startswith("*") else value
    assert not compiled.src.attrs.get(place) or number % 16 == 0, (place, number)
    return [struct.pack("Q" if kind.startswith("*") else _FORMATS[kind], number)]


def record(library):
    """A list that gets each launch, once the driver has been seen to receive its job's own values."""
    launches, received, on_grid = [], [], CompiledKernel.__getitem__

    def checked_launch(compiled, grid, job, first):
        expected = _parameters((job, first), tuple(compiled.src.signature.values()), (), compiled)

        @_OnLaunch
        def on_launch(sizes, module, parameters):
            values = [ctypes.string_at(parameters[index], len(each)) for index, each in enumerate(expected)]
            received.append((sizes[0], module, values))

        ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
        on_grid(compiled, grid)(job, first)
        programs, module, values = received.pop()
        assert (programs, values) == (grid[0], expected)
        launches.append(Launch(compiled.name, module, programs))

    CompiledKernel.__getitem__ = lambda compiled, grid: functools.partial(checked_launch, compiled, grid)
    return launches
