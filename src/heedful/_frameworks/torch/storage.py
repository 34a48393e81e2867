"""The gate before every launch. A kernel reads addresses, and not every tensor keeps its values at its address."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import private

PLAIN_TYPES = Tensor, torch.nn.Parameter


def _key_bits(*names: str) -> int:
    return functools.reduce(operator.or_, map(private.dispatch_key_bits, names))


# Any other key changes what the memory means (ZeroTensor, Negative, Sparse) or says that there is none (Meta, Python).
_CPU_KEYS = _key_bits("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
_PLAIN_KEYS = _CPU_KEYS | _key_bits("CUDA", "AutogradCUDA", "AutocastCUDA")
_STORED_KEYS = _PLAIN_KEYS | _key_bits("Negative", "Conjugate")
_ZERO_KEY = _key_bits("ZeroTensor")


def _has_only(keys: int, array: Tensor) -> bool:
    return private.dispatch_keys(array).raw_repr() | keys == keys


@functools.lru_cache(maxsize=256)
def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """In elements, from the first to just past the last."""
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def _is_allocated(array: Tensor) -> bool:
    """Its storage reaches its last element. Offloading frees a storage in place, and leaves the shape as it was."""
    size = array.nbytes
    if size == 0:
        return True
    if not array.is_contiguous():
        size = _span(array.shape, array.stride()) * array.itemsize
    if offset := array.storage_offset():
        size += int(offset) * array.itemsize
    storage = array.untyped_storage()
    return size <= storage.nbytes() and (private.is_marked(array) or storage.data_ptr() != 0)


def is_cpu_memory(array: Any) -> bool:
    """`holds_its_values`, on the CPU. Only for eager code."""
    return (
        type(array) in PLAIN_TYPES
        and private.dispatch_keys(array).raw_repr() | _CPU_KEYS == _CPU_KEYS
        and _is_allocated(array)
    )


def holds_its_values(array: Tensor) -> bool:
    """A kernel may read its memory as it is: a dense, allocated Tensor or Parameter on a CPU or GPU."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(array) in PLAIN_TYPES
        and _has_only(_PLAIN_KEYS, array)
        and _is_allocated(array)
        # The CPU kernels need no alignment, and weights that are mapped from a checkpoint may have none.
        and (array.is_cpu or array.data_ptr() % array.itemsize == 0)
    )


def is_causal_bias(value: object) -> bool:
    """What `causal_upper_left` and `causal_lower_right` return: a tensor whose memory was never written."""
    if type(value) in PLAIN_TYPES:
        return False
    module = sys.modules.get("torch.nn.attention.bias")  # importing it takes seconds
    return module is not None and isinstance(value, module.CausalBias)


def check_allocated(name: str, array: Tensor) -> None:
    """PyTorch's own operations, a cast or a copy among them, would crash on what this refuses."""
    if torch.compiler.is_dynamo_compiling() or private.is_jit_tracing():  # there, sizes are not numbers
        return
    if _has_only(_STORED_KEYS, array) and not _is_allocated(array):
        raise ValueError(
            f"{name} must have memory for its shape, {tuple(array.shape)}, but its storage was freed or shrunk, to "
            f"{array.untyped_storage().nbytes()} bytes; if it is offloaded, bring it back first"
        )


def check_has_values(name: str, array: Tensor) -> None:
    """Refuse the tensors that no conversion can make readable."""
    if array.layout is not torch.strided or array.is_nested:
        kind = "nested" if array.is_nested else "MKL-DNN" if array.is_mkldnn else "sparse"
        cure = "pack it for varlen_attention" if array.is_nested else "call to_dense() first"
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one; {cure}")
    if is_causal_bias(array):
        raise TypeError(
            f"{name} must be a dense tensor, got a CausalBias, which holds no values; in its place pass causal=True, "
            "with q_offset=0 for causal_upper_left"
        )
    check_allocated(name, array)


def readable(name: str, array: Tensor) -> Tensor:
    """Its values in memory that a kernel may read. For use below autograd, where wrappers have been taken off."""
    if holds_its_values(array):
        return array
    check_has_values(name, array)
    if private.dispatch_keys(array).raw_repr() & _ZERO_KEY:
        return torch.zeros((), dtype=array.dtype, device=array.device).expand(array.shape)
    if not _has_only(_STORED_KEYS, array):
        raise TypeError(
            f"{name} must be a dense tensor in a CPU's or GPU's memory, got a {type(array).__name__} with "
            f"{private.dispatch_keys(array)}; pass the plain tensor that it stands for"
        )
    plain = array.as_subclass(Tensor)
    return plain if holds_its_values(plain) else plain.clone()  # a negated view, or one on a GPU that is not aligned
