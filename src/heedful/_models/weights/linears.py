"""Linear layers on heedful's products, wherever in a model they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._cpu.products.choice import product_for
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._models.patches import memory_of
from heedful._models.recording.lengths import is_recording
from heedful._models.recording.watch import followed
from heedful._models.weights import products
from heedful._models.weights.copies import QUANTIZES, packed_for
from heedful._models.weights.kinds import is_conv1d, is_packable
from heedful._models.weights.tensors import PackedWeight

_PYTORCHS_FORWARD = nn.Linear.forward if nn.Linear.forward.__globals__["__name__"] == nn.Linear.__module__ else None
_WEIGHTS = *PLAIN_TYPES, PackedWeight
_LEAST_MULTIPLICATIONS = 1 << 23  # with fewer, the checks and the launch cost more than faster products save
_LEAST_STREAMED = 1 << 18  # weights, for a few tokens: then memory sets the time
_LEAST_WIDTH = 128  # and moving the tokens into panels does, for a layer that is narrower on either side


def _is_large(shape: Sequence[int], tokens: int) -> bool:
    size = shape[0] * shape[1]
    return (size >= _LEAST_STREAMED or tokens * size >= _LEAST_MULTIPLICATIONS) and min(shape) >= _LEAST_WIDTH


def on_our_products(owner: nn.Module, name: str, x: Any, bias: Tensor | None) -> Tensor | None:
    """`linear(x, owner.<name>, bias)`, or None if PyTorch should compute it. That is mostly so, and must be quick."""
    if torch.compiler.is_dynamo_compiling() or type(x) is not Tensor or private.is_jit_tracing():
        return None
    weight: Any = private.own_parameters(owner).get(name)
    may_be_packed = type(weight) is PackedWeight or QUANTIZES in vars(owner)
    if type(weight) not in _WEIGHTS or len(shape := weight.shape) != 2 or x.is_nested or not (size := x.numel()):
        return None
    if not (may_be_packed or _is_large(shape, size // max(min(shape), 1))):
        return None
    shape = shape[::-1] if is_conv1d(owner) else shape
    trains = torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", False)
    )
    question = shape, size, x.dtype, trains, private.is_any_autocast_enabled(), torch.get_num_threads()
    if not may_be_packed and memory_of(owner).get("left to PyTorch") == question:
        return None
    if (dtype := products.computing_dtype(x, weight.dtype, shape, bias)) is None:
        return None
    if may_be_packed and (packed := packed_for(owner, name, x, bias)):
        return products.by_packed(x, packed, bias, dtype)
    if not is_packable(weight):
        return None
    weight, tokens = weight.T if is_conv1d(owner) else weight, size // shape[1]
    if not (_is_large(shape, tokens) and products.products_are_faster(dtype, tokens, weight, trains)):
        memory_of(owner)["left to PyTorch"] = question
        return None
    if trains:
        return products.Linear.apply(x, weight, bias, dtype)
    return products.multiply(product_for(arrays.DTYPE_NAMES[dtype]), x, weight, bias, dtype)


def project(owner: nn.Module, name: str, x: Tensor, bias: Tensor | None = None) -> Tensor:
    out = on_our_products(owner, name, x, bias)
    return functional.linear(x, getattr(owner, name), bias) if out is None else out


def fast_linear(base: Any) -> dict[str, Any]:
    def forward(module: Any, input: Tensor) -> Tensor:
        if is_recording():
            return followed(base.forward, module, input)
        out = on_our_products(module, "weight", input, module.bias) if base.forward is _PYTORCHS_FORWARD else None
        return base.forward(module, input) if out is None else out

    return {"forward": forward}


def fast_conv1d(base: Any) -> dict[str, Any]:
    def forward(module: Any, x: Tensor) -> Tensor:
        if is_recording():
            return followed(base.forward, module, x)
        is_stock = base.forward.__globals__["__name__"] == base.__module__
        out = on_our_products(module, "weight", x, module.bias) if is_stock else None
        return base.forward(module, x) if out is None else out

    return {"forward": forward}
