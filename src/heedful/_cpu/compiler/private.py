"""All that heedful takes from llvmlite's internals: its two long calls, without the lock that it puts around each.

LLVM itself needs no lock for modules that have their own contexts and target machines, as each unit does.
"""

import ctypes
from typing import Any

from llvmlite.binding import ffi


def run_passes(manager: Any, module: Any, pass_builder: Any) -> None:
    ffi.lib._lib.LLVMPY_RunNewModulePassManager(manager, module, pass_builder)


def emit(machine: Any, module: Any, as_object: bool) -> bytes:
    """Object code, or else assembly."""
    unlocked = ffi.lib._lib
    with ffi.OutputString() as error:
        if not (buffer := unlocked.LLVMPY_TargetMachineEmitToMemory(machine, module, int(as_object), error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(unlocked.LLVMPY_GetBufferStart(buffer), unlocked.LLVMPY_GetBufferSize(buffer))
    unlocked.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
