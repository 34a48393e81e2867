"""What an operator does before it launches: it makes its tensors readable, and holds them to its signature."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from heedful._frameworks.torch.arrays import DTYPE_NAMES
from heedful._frameworks.torch.gpu import triton_refusal
from heedful._frameworks.torch.storage import readable
from heedful._kernels.operations import Operation
from heedful._spec.signature import ArrayType, Signature, check_call


@functools.lru_cache(maxsize=128)
def _check_types(
    operator: str, signature: Signature, call_type: Any, types: tuple[Any, ...], scalars: tuple[Any, ...]
) -> None:
    """`types` are (name, dtype, shape). Only calls that pass are remembered."""
    given = {name: ArrayType(DTYPE_NAMES[dtype], tuple(shape)) for name, dtype, shape in types}
    call = call_type(*[given.pop(name, None) for name in signature.inputs], *scalars)
    check_call(operator, signature, call, given)


def admit(operation: Operation, call: Any, results: Mapping[str, Tensor | None]) -> tuple[Any, dict[str, Tensor]]:
    """The call, and those of a backward pass's `results` that are not None, as the kernels may be given them."""
    operator, signature = f"heedful::{operation.name}", operation.signature
    named = *zip(signature.inputs, call, strict=False), *results.items()
    tensors = {name: readable(name, tensor) for name, tensor in named if tensor is not None}
    if not ("q" in tensors and "k" in tensors and "v" in tensors):
        raise TypeError(f"{operator}: q, k and v must be tensors, got None")
    types = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()])
    scalars = call[operation.array_inputs :]
    _check_types(operator, signature, operation.call_type, types, scalars)

    device = call.q.device
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{operator}: {name} must be on q's device, {device}, got {tensor.device}")
    if operation.backend == "cpu" and device.type != "cpu":
        raise ValueError(f"{operator} runs on the CPU, got inputs on {device}; trace or export on the device of use")
    if operation.backend == "triton" and (reason := triton_refusal(call)):
        raise ValueError(f"{operator} cannot serve this call: {reason}")
    return operation.call_type(*[tensors.pop(name, None) for name in signature.inputs], *scalars), tensors
