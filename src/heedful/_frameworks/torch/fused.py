"""The cheapest way into the CPU kernels that is right for what PyTorch is doing at the moment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays, memory
from heedful._frameworks.torch.derivatives import Differentiable, can_skip_dispatcher, warn_of_reference
from heedful._kernels.operations import OPERATIONS, Operation

KERNEL_BACKENDS = ("cpu",)
OPERATORS = {operation.name: Differentiable(operation) for operation in OPERATIONS}


def run_kernels(backend: str, operation: Operation, call: Any, with_lse: bool) -> Sequence[Tensor]:
    if arrays.under_forward_mode():  # the operator would silently give tangents of zero
        warn_of_reference(operation, "forward-mode derivative")
        return operation.reference(arrays, call)
    operators = OPERATORS[operation.name]
    if arrays.under_transform():
        if arrays.is_compiling():
            from heedful._frameworks.torch.traced import apply_function

            return apply_function(operation.name, *call, torch.is_grad_enabled())
        return operators.function.apply(*call, torch.is_grad_enabled())
    needs_gradient = [x.requires_grad for x in call.arrays[: operation.differentiable_inputs] if x is not None]
    with_stats = torch.is_grad_enabled() and any(needs_gradient)
    if not can_skip_dispatcher(*call.arrays):
        return operators.forward(*call, with_stats)
    if with_stats:
        return operators.eager_function.apply(*call, with_stats)
    return operation.forward(call, memory, with_lse, with_stats)
