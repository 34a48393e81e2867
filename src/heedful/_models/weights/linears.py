"""Linear layers on heedful's products, wherever in a model they are."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._cpu.products.choice import product_for
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES, is_cpu_memory
from heedful._models.recording.lengths import is_recording
from heedful._models.recording.watch import followed
from heedful._models.weights import products
from heedful._models.weights.int8 import int8_copy, is_conv1d, note_gradients, outdate, wants_int8
from heedful._ops import stand_in

_PYTORCHS_FORWARD = nn.Linear.forward if nn.Linear.forward.__globals__["__name__"] == nn.Linear.__module__ else None
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_LEAST_MULTIPLICATIONS = 1 << 23  # with fewer, the checks and the launch cost more than faster products save
_LEAST_STREAMED = 1 << 18  # weights, for a few tokens: then memory sets the time
_LEAST_WIDTH = 128  # and moving the tokens into panels does, for a layer that is narrower on either side


def is_plain_matrix(weight: Any) -> bool:
    return is_cpu_memory(weight) and weight.ndim == 2 and weight.dtype in _DTYPES and weight.numel() > 0


def _computing_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """None unless the kernels take these as PyTorch would."""
    if not (is_cpu_memory(x) and is_plain_matrix(weight) and x.dtype in _DTYPES and x.shape[-1:] == weight.shape[1:]):
        return None
    if bias is not None and not (is_cpu_memory(bias) and bias.shape == weight.shape[:1] and bias.dtype == weight.dtype):
        return None
    if x.numel() == 0 or functional.linear is not private.LINEAR or stand_in.observer_refusal():
        return None
    if arrays.is_autocasting(x):
        return torch.get_autocast_dtype("cpu")
    return x.dtype if x.dtype == weight.dtype else None


def on_our_products(owner: nn.Module, name: str, x: Any, bias: Tensor | None) -> Tensor | None:
    """`linear(x, owner.<name>, bias)`, or None if PyTorch should compute it."""
    if torch.compiler.is_dynamo_compiling() or type(x) is not Tensor or private.is_jit_tracing():
        return None
    weight: Tensor | None = private.own_parameters(owner).get(name)
    may_be_int8 = wants_int8(owner)
    if weight is None or type(weight) not in PLAIN_TYPES or weight.ndim != 2 or x.is_nested:
        return None
    weight = weight.T if is_conv1d(owner) else weight
    is_large = x.numel() * weight.shape[0] >= _LEAST_MULTIPLICATIONS or weight.numel() >= _LEAST_STREAMED
    is_large &= min(weight.shape) >= _LEAST_WIDTH
    if not (is_large or may_be_int8) or (dtype := _computing_dtype(x, weight, bias)) is None:
        return None
    trains = any(arrays.requires_gradient(each) for each in (x, weight, bias) if each is not None)
    if may_be_int8 and not trains:
        return products.multiply("int8", x, int8_copy(owner, name), bias, dtype)
    if may_be_int8:
        note_gradients(owner, dtype)
    if not (is_large and products.products_are_faster(dtype, x.numel() // x.shape[-1], weight, trains)):
        return None
    if trains:
        return products.Linear.apply(x, weight, bias, dtype)
    return products.multiply(product_for(arrays.DTYPE_NAMES[dtype]), x, weight, bias, dtype)


def project(owner: nn.Module, name: str, x: Tensor, bias: Tensor | None = None) -> Tensor:
    out = on_our_products(owner, name, x, bias)
    return functional.linear(x, getattr(owner, name), bias) if out is None else out


def outdating_on_load(base: Any) -> dict[str, Any]:
    """Loading into weights that were made under `inference_mode` leaves no trace in their versions."""

    def load(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        getattr(base, private.LOAD_OWN_STATE)(module, *args, **kwargs)
        for weight in module.parameters():
            outdate(weight)

    return {private.LOAD_OWN_STATE: load}


def fast_linear(base: Any) -> dict[str, Any]:
    def forward(module: Any, input: Tensor) -> Tensor:
        if is_recording():
            return followed(base.forward, module, input)
        out = on_our_products(module, "weight", input, module.bias) if base.forward is _PYTORCHS_FORWARD else None
        return base.forward(module, input) if out is None else out

    return {"forward": forward, **outdating_on_load(base)}


def fast_conv1d(base: Any) -> dict[str, Any]:
    def forward(module: Any, x: Tensor) -> Tensor:
        if is_recording():
            return followed(base.forward, module, x)
        is_stock = base.forward.__globals__["__name__"] == base.__module__
        out = on_our_products(module, "weight", x, module.bias) if is_stock else None
        return base.forward(module, x) if out is None else out

    return {"forward": forward, **outdating_on_load(base)}
