"""The cheapest way into the kernels that is right for what PyTorch is doing at the moment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays, memory
from heedful._frameworks.torch.derivatives import Differentiable, can_skip_dispatcher, warn_of_reference
from heedful._frameworks.torch.gpu import give_up
from heedful._frameworks.torch.registry import operators_for
from heedful._kernels.operations import Operation
from heedful._spec.fallback import CompileFailure


def run_kernels(backend: str, operation: Operation, call: Any, with_lse: bool) -> Sequence[Tensor]:
    if arrays.under_forward_mode():  # the operator would silently give tangents of zero
        warn_of_reference(operation, "forward-mode derivative")
        return operation.reference(arrays, call)
    if arrays.under_transform() and arrays.under_functionalize_and_grad():
        warn_of_reference(operation, "derivative under functionalize")
        return operation.reference(arrays, call)
    try:
        return _run(operators_for(backend, operation), call, with_lse)
    except CompileFailure as failure:
        give_up(call, failure)
        raise


def _run(operators: Differentiable, call: Any, with_lse: bool) -> Sequence[Tensor]:
    operation = operators.operation
    if arrays.under_transform():
        if arrays.is_compiling():
            from heedful._frameworks.torch.traced import apply_function

            return apply_function(operation.name, *call, torch.is_grad_enabled())
        run = operators.forward if arrays.under_functionalize() else operators.function.apply
        return run(*call, torch.is_grad_enabled())
    needs_gradient = [x.requires_grad for x in call.arrays[: operation.differentiable_inputs] if x is not None]
    with_stats = torch.is_grad_enabled() and any(needs_gradient)
    if not can_skip_dispatcher(*call.arrays):
        return operators.forward(*call, with_stats)
    if with_stats:
        return operators.eager_function.apply(*call[: operation.differentiable_inputs], call, with_lse)
    return operation.forward(call, memory.PAST_THE_GATE, with_lse, with_stats)
