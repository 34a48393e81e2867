"""The shared suite on the Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses
import functools
import os

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")


def through_gpu(operation):
    def call(*arguments, backend=None, **options):
        if backend not in ("triton", "native"):
            return operation(*arguments, backend=backend, **options)
        arguments, options = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), (arguments, options))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, operation(*arguments, backend=backend, **options))

    return call


@functools.cache
def prepare_interpreter():
    _order_sums()
    _hasten()


def _order_sums():
    """The kernels need a dot product to round alike anywhere in a tile. With NumPy's BLAS on AVX2, it does not."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def create_dot(a, b, sums, *precision):
        a, b = (np.ascontiguousarray(x.data, sums.data.dtype) for x in (a, b))
        return TensorHandle(np.einsum("ik,kj->ij", a, b) + sums.data, sums.dtype.scalar)

    interpreter_builder.create_dot = create_dot


def _hasten():
    """Its time goes to Python, for each operation on a tile of any size."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    from heedful._gpu.launch import Tiling
    from heedful._ops.attention.triton import tilings
    from heedful._ops.linear.triton import plan

    tilings.candidates = lambda *key: [Tiling(*[(128, 64), (64, 128), (64, 64), (16, 128)][key[-1]], 4, 1)]
    plan._tiling = lambda call, is_backward: Tiling(32, 64, 4, 1)
    # It checks each sum for overflow but reports none, and patches all of the language again for each helper.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    patching, seen = InterpretedFunction.__call__, set()

    def call(self, *arguments, **keywords):
        function = self.rewrite() if self in seen else functools.partial(patching, self)
        seen.add(self)
        return function(*arguments, **keywords)

    InterpretedFunction.__call__ = call
