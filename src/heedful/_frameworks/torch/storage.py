"""The gate before every launch. A kernel reads addresses, and not every tensor keeps its values at its address."""

import functools
import operator
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

PLAIN_TYPES = Tensor, torch.nn.Parameter
# Any other key changes what the memory means (ZeroTensor, Negative, Sparse) or says that there is none (Meta, Python).
_PLAIN_KEY_NAMES = "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
_OTHER_KEYS = ~functools.reduce(
    operator.or_,
    [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr() for name in _PLAIN_KEY_NAMES],
)
_dispatch_keys = torch._C._dispatch_keys


def is_causal_bias(value: object) -> bool:
    """What `causal_upper_left` and `causal_lower_right` return: a tensor whose memory was never written."""
    module = sys.modules.get("torch.nn.attention.bias")  # importing it takes seconds
    return module is not None and isinstance(value, module.CausalBias)


@functools.lru_cache(maxsize=256)
def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """In elements, from the first to just past the last."""
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def _is_allocated(array: Tensor) -> bool:
    """Its storage reaches its last element. Offloading frees a storage in place, and leaves the shape as it was."""
    count = array.numel()
    if count == 0:
        return True
    end = array.storage_offset() + (count if array.is_contiguous() else _span(array.shape, array.stride()))
    storage = array.untyped_storage()
    return end * array.itemsize <= storage.nbytes() and storage.data_ptr() != 0


def holds_its_values(array: Tensor) -> bool:
    """A kernel may read its memory as it is: a dense, aligned, allocated Tensor or Parameter on a CPU or GPU."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(array) in PLAIN_TYPES
        and not _dispatch_keys(array).raw_repr() & _OTHER_KEYS
        and _is_allocated(array)
        and array.data_ptr() % array.itemsize == 0
    )
