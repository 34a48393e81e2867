"""Importing this defines the operators of every operation, on each backend."""

from heedful._frameworks.torch.derivatives import Differentiable
from heedful._kernels.operations import OPERATIONS, Operation
from heedful._kernels.triton import operations as on_gpu

OPERATORS = {operation.name: Differentiable(operation) for operation in (*OPERATIONS, *on_gpu.OPERATIONS)}


def operators_for(backend: str, operation: Operation) -> Differentiable:
    return OPERATORS[operation.name if backend == "cpu" else on_gpu.PREFIX + operation.name]
