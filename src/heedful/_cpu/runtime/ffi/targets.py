"""A program's target, and the *script* that tells it what to run. Neither a script nor a name holds an address."""

import ctypes
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heedful._cpu.runtime import cache
from heedful._cpu.runtime.kernel import Kernel, load_ir, load_together
from heedful._cpu.runtime.programs import Image

HANDLER = Kernel("heedful._cpu.runtime.ffi.handler", "ffi_handler")
WORKER = Kernel("heedful._cpu.runtime.ffi.handler", "ffi_worker")
MESSAGE_WORDS = 12

# XLA passes a target nothing of our own, so each set of kernels needs one that knows their addresses. It fills in a
# `Request`.
_TARGET = """
define i64 @{name}(i64 %frame) {{
  %request = alloca [6 x i64]
  %scratch = alloca [5 x i64]
  %address = ptrtoint ptr %scratch to i64
  %constants = insertvalue [6 x i64] [i64 0, i64 {kernels}, i64 {worker}, i64 0, i64 0, i64 {madvise}], i64 %frame, 0
  %fields = insertvalue [6 x i64] %constants, i64 %address, 4
  store [6 x i64] %fields, ptr %request
  call void inttoptr (i64 {handler} to ptr)(ptr %request)
  %answered = load [6 x i64], ptr %request
  %error = extractvalue [6 x i64] %answered, 3
  ret i64 %error
}}
"""


def target_name(kernels: Sequence[Kernel]) -> str:
    """With the build in it, a program that was saved elsewhere cannot give a kernel another version's job."""
    return "_".join(["heedful", *(kernel.name for kernel in kernels), cache.build_key()])


def load_target(kernels: Sequence[Kernel]) -> int:
    """The address of an XLA_FFI_Handler that runs programs of these kernels. Call it once for each name."""
    name, table = target_name(kernels), load_together((*kernels, WORKER, HANDLER))
    madvise = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value if sys.platform == "linux" else 0
    addresses = {"kernels": table, "worker": WORKER.address, "handler": HANDLER.address, "madvise": madvise}
    return load_ir(_TARGET.format(name=name, **addresses), name)


def script(image: Image, frame: Sequence[int]) -> NDArray[np.int64]:
    """An error message; the number of arrays and where the image starts; each array's word, place and size; the image.

    A place is an index into the call's inputs, or -1 - an index into its results. Only results have a size.
    """
    message = f"heedful: {image.kernels[0].name} could not allocate its scratch memory".encode()
    inputs = [word for name, word in image.address_words.items() if name not in image.results]
    table = [entry for place, word in enumerate(inputs) for entry in (word, place, 0)]
    for index, (name, result) in enumerate(image.results.items()):
        table += image.address_words[name], -1 - index, result.nbytes
    table += [0] * (-(MESSAGE_WORDS + 2 + len(table)) % 8)  # the image starts a cache line
    words = np.array(image.words, np.int64)
    words[image.frame_start : image.frame_start + len(frame)] = frame
    text = np.frombuffer(message.ljust(8 * MESSAGE_WORDS, b"\0"), np.int64)
    return np.concatenate([text, [len(image.address_words), MESSAGE_WORDS + 2 + len(table)], table, words])
