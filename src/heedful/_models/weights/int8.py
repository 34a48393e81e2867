"""int8 copies of weights, which follow the changes to their originals.

Each row is mixed by a Hadamard transform in runs of 64, and rounded with one scale. The kernels mix the activations
alike, which leaves the products as they were, and spreads an outlier so thin that nothing needs calibrating.
"""

import ctypes
import functools
import math
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from heedful._cpu.products.choice import ROTATED, int8_format, sums_pairs
from heedful._frameworks.torch import arrays, private
from heedful._models.patches import memory_of, original_class

QUANTIZES = "_heedful_quantizes"  # set on each module whose weights get copies
_UNUSED = (
    "ran in {} and not in int8, because gradients were enabled; for int8, call it under torch.no_grad() or "
    "torch.inference_mode()"
)
_ELEMENTS_AT_ONCE = 1 << 18
_WATCHED_BYTES = 64
_copies: "weakref.WeakValueDictionary[int, Int8Copy]" = weakref.WeakValueDictionary()  # by their original's id
_unsaid_of_copies = [True]  # the warning of all the models that were copied or unpickled


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""
    kind = original_class(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def _mixing() -> Tensor:
    """The inverse of the kernels' transform."""
    factors = [[[1.0, 1.0], [1.0, -1.0]]] * (ROTATED.bit_length() - 1)
    if sums_pairs():
        factors[-1] = [[1.0, 0.0], [0.0, 1.0]]
    transform = functools.reduce(torch.kron, torch.tensor(factors, dtype=torch.float32, device="cpu"))
    return transform / transform[0].sum()


def _quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    (rows, columns), (levels, offset) = weight.shape, int8_format()
    values = weight.new_empty(rows, columns + -columns % ROTATED, dtype=torch.uint8)
    scales, mixing = weight.new_empty(rows, dtype=torch.float32), _mixing()
    step = max(_ELEMENTS_AT_ONCE // columns, 1)
    for given, target, target_scales in zip(weight.split(step), values.split(step), scales.split(step), strict=True):
        padded = nn.functional.pad(given.float(), (0, -columns % ROTATED))
        mixed = (padded.reshape(-1, ROTATED) @ mixing).view(padded.shape)
        largest = mixed.abs().amax(1, keepdim=True)
        rounded = (mixed / largest * levels).round_().nan_to_num_(0.0)
        target.copy_((rounded + offset).to(torch.int16))  # a negative value wraps around to its two's complement
        target_scales.copy_(torch.where(largest.isfinite(), largest / levels, math.nan)[:, 0])
    return values, scales


def _fingerprint(weight: Tensor) -> tuple[Any, ...]:
    return id(weight), weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


class Int8Copy:
    def __init__(self, weight: Tensor, is_transposed: bool) -> None:
        # The storage itself is watched, since after two casts another may lie at the same address.
        self._storage, self._original = weakref.ref(weight.untyped_storage()), _fingerprint(weight)
        self._version = None if weight.is_inference() else private.version_of(weight)
        self.is_outdated, self.is_transposed = ctypes.c_int64(), is_transposed
        # Libraries edit whole matrices through `.data`, as peft does to merge an adapter. The first values show that.
        allocated = weight.untyped_storage().nbytes() - int(weight.storage_offset()) * weight.element_size()
        self._watched = (ctypes.c_char * min(allocated, _WATCHED_BYTES)).from_address(weight.data_ptr())
        self._first_values = self._watched.raw
        first = weight.data_ptr()
        self.witnesses = [ctypes.addressof(self.is_outdated), *range(first, first + len(self._watched) - 7, 8)]  # words
        with torch.no_grad(), arrays.exact_arithmetic(weight):
            self.values, self.scales = _quantized(weight.detach().T if is_transposed else weight.detach())

    def is_of(self, weight: Tensor) -> bool:
        is_same = self._storage() is weight.untyped_storage() and self._original == _fingerprint(weight)
        return is_same and self.has_values_of(weight)

    def has_values_of(self, weight: Tensor) -> bool:
        """Only for its original, and if that still has its layout and its address, where the watched bytes are."""
        if self.is_outdated or self._storage() is None:
            return False
        is_unedited = self._version is None or self._version == private.version_of(weight)
        return is_unedited and self._watched.raw == self._first_values


def outdate(weight: Tensor | None) -> None:
    if copy := _copies.get(id(weight)):
        copy.is_outdated.value = True


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimisers, and those that write to `.data`, leave a weight's version as it was."""
    if not arrays.is_compiling() and _copies:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                outdate(weight)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def int8_copy(owner: nn.Module, name: str) -> Int8Copy:
    """Of one of its parameters, which is plain memory on the CPU. Modules that share that share the copy."""
    weight, memory, is_transposed = getattr(owner, name), memory_of(owner), is_conv1d(owner)
    for copy in memory.get(name), _copies.get(id(weight)):
        if copy is not None and copy.is_transposed == is_transposed and copy.is_of(weight):
            break
    else:
        _watch_optimizers()
        copy = _copies[id(weight)] = Int8Copy(weight, is_transposed)
    memory[name] = copy
    return copy


def wants_int8(owner: nn.Module) -> bool:
    """For a call that needs no gradient. A reentrant checkpoint's only seems so, and must match its repeat."""
    return vars(owner).get(QUANTIZES, False) and not (owner.training and private.is_inside_function())


def expect_int8(modules: list[nn.Module]) -> None:
    """These are one model's, and share one warning."""
    unsaid = [True]
    for memory in map(memory_of, modules):
        memory["unsaid"] = unsaid
        memory.pop("unused_int8", None)


def note_gradients(owner: nn.Module, dtype: torch.dtype) -> None:
    """A call that could have used its int8 copy needs gradients."""
    memory = memory_of(owner)
    memory["unused_int8"] = _UNUSED.format(arrays.DTYPE_NAMES[dtype])
    if unsaid := memory.get("unsaid", _unsaid_of_copies):
        unsaid.clear()
        warnings.warn(f"a model that heedful has quantised {memory['unused_int8']}", stacklevel=2)


def note_on(model: nn.Module) -> str | None:
    notes = (memory_of(module).get("unused_int8") for module in model.modules() if vars(module).get(QUANTIZES))
    return next((f"a call {note}" for note in notes if note), None)
