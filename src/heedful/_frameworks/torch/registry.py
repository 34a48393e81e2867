"""Importing this defines the operators of every operation, on each backend."""

from heedful._core.operation import OPERATIONS, Operation
from heedful._frameworks.torch.derivatives import Differentiable

OPERATORS = {
    backend: {name: Differentiable(each, backend) for name, each in OPERATIONS.items() if backend in each.paths}
    for backend in ("cpu", "triton")
}


def operators_for(backend: str, operation: Operation) -> Differentiable:
    return OPERATORS[backend][operation.name]
