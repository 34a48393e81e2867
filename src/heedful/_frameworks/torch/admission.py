"""What an operator does before it launches: it makes its tensors readable, and holds them to its signature."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from heedful._core.operands import ArrayType
from heedful._core.operation import Operation
from heedful._core.signature import Signature
from heedful._frameworks.torch.arrays import DTYPE_NAMES
from heedful._frameworks.torch.gpu import triton_refusal
from heedful._frameworks.torch.storage import readable


@functools.lru_cache(maxsize=128)
def _check_types(operator: str, signature: Signature, types: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
    """`types` are (name, dtype, shape). Only calls that pass are remembered."""
    given = {name: ArrayType(DTYPE_NAMES[dtype], tuple(shape)) for name, dtype, shape in types}
    results = {name: array for name, array in given.items() if name not in signature.inputs}
    signature.check(operator, signature.call_of(given, scalars), results)


def admit(
    operator: str, operation: Operation, backend: str, call: Any, saved: Mapping[str, Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    """The call, and what a backward pass has `saved`, as the kernels may be given them."""
    signature = operation.signature
    tensors = {name: readable(name, tensor) for name, tensor in (*signature.arrays(call).items(), *saved.items())}
    if missing := [name for name in signature.main if name not in tensors]:
        raise TypeError(f"{operator} needs {' and '.join(missing)}, got None")
    scalars = signature.scalar_values(call)
    _check_types(operator, signature, tuple([(name, x.dtype, x.shape) for name, x in tensors.items()]), scalars)

    device, first = call[0].device, signature.main[0]
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{operator}: {name} must be on {first}'s device, {device}, got {tensor.device}")
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"{operator} runs on the CPU, got inputs on {device}; trace or export on the device of use")
    if untaken := operation.paths[backend].takes.untaken(call):
        raise ValueError(f"{operator} does not take {' or '.join(untaken)}")
    if backend == "triton" and (reason := triton_refusal(operation, call)):
        raise ValueError(f"{operator} cannot serve this call: {reason}")
    return signature.call_of(tensors, scalars), {name: tensors[name] for name in saved}
