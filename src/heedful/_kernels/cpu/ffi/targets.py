"""A kernel's target, and the *script* that tells it what to run. Neither a script nor a name holds an address."""

import ctypes
import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heedful._kernels.cpu import cache
from heedful._kernels.cpu.jobs import PackedJob
from heedful._kernels.cpu.kernel import Kernel, load_ir
from heedful._kernels.cpu.launch import END_ITEM, THREADS, Plan

HANDLER = Kernel("heedful._kernels.cpu.ffi.handler", "ffi_handler")
WORKER = Kernel("heedful._kernels.cpu.ffi.handler", "ffi_worker")
MESSAGE_WORDS = 12

# XLA passes a target nothing of our own, so each kernel needs one that knows its address. It fills in a `Request`.
_TARGET = """
define i64 @{name}(i64 %frame) {{
  %request = alloca [6 x i64]
  %scratch = alloca [5 x i64]
  %address = ptrtoint ptr %scratch to i64
  %constants = insertvalue [6 x i64] [i64 0, i64 {kernel}, i64 {worker}, i64 0, i64 0, i64 {madvise}], i64 %frame, 0
  %fields = insertvalue [6 x i64] %constants, i64 %address, 4
  store [6 x i64] %fields, ptr %request
  call void inttoptr (i64 {handler} to ptr)(ptr %request)
  %answered = load [6 x i64], ptr %request
  %error = extractvalue [6 x i64] %answered, 3
  ret i64 %error
}}
"""


def target_name(kernel: Kernel) -> str:
    """With the build in it, a program that was saved elsewhere cannot give a kernel another version's job."""
    return f"heedful_{kernel.name}_{cache.build_key()}"


def load_target(kernel: Kernel) -> int:
    """The address of an XLA_FFI_Handler that runs this kernel. Call it once for each."""
    parts = {"kernel": kernel, "worker": WORKER, "handler": HANDLER}
    functions = {name: part.load() for name, part in parts.items()}
    functions["madvise"] = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    return load_ir(_TARGET.format(name=target_name(kernel), **addresses), target_name(kernel))


def script(plan: Plan, job: PackedJob, places: Sequence[int]) -> NDArray[np.int64]:
    """An error message; the number of operands and where the job starts; each operand's word, place and size; the job.

    A place is an index into the call's inputs, or -1 - an index into its results. Only results have a size.
    """
    message = f"heedful: {plan.kernel.name} could not allocate its scratch memory".encode()
    sizes = [math.prod(result.layout.shape) * result.layout.stride_bytes for result in plan.results if result]
    pairs = zip(job.address_words, places, strict=True)
    table = [entry for word, place in pairs for entry in (word, place, sizes[-1 - place] if place < 0 else 0)]
    table += [0] * (-(MESSAGE_WORDS + 2 + len(table)) % 8)  # the job starts a cache line
    words = np.frombuffer(job.data, np.int64).copy()
    words[END_ITEM], words[THREADS] = plan.items, plan.useful_threads
    text = np.frombuffer(message.ljust(8 * MESSAGE_WORDS, b"\0"), np.int64)
    return np.concatenate([text, [len(places), MESSAGE_WORDS + 2 + len(table)], table, words])
