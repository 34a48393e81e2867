"""The cheapest way into the kernels that is right for what PyTorch is doing at the moment."""

from typing import Any

import torch

from heedful._core.fallback import CompileFailure, warn_once
from heedful._core.operation import Operation, Wanted
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.derivatives import Differentiable, can_skip_dispatcher
from heedful._frameworks.torch.formulas import warn_of_reference
from heedful._frameworks.torch.gpu import give_up
from heedful._frameworks.torch.operators import as_tuple
from heedful._frameworks.torch.registry import operators_for


def run_kernels(backend: str, operation: Operation, call: Any, wanted: Wanted) -> Any:
    if not private.HAS_DISPATCH_KEYS:
        if not arrays.is_compiling():
            warn_once("the reference", f"PyTorch {torch.__version__} lacks {', '.join(private.MISSING)}")
        return operation.reference(arrays, call)
    operators = operators_for(backend, operation)
    if arrays.under_transform() and arrays.under_functionalize_and_grad():
        warn_of_reference(operation, "derivative under functionalize")
        return operation.reference(arrays, call)
    try:
        return _run(operators, call, wanted)
    except CompileFailure as failure:
        give_up(operation, call, failure)
        raise


def _run(operators: Differentiable, call: Any, wanted: Wanted) -> Any:
    signature = operators.signature
    moves = arrays.under_forward_mode() and arrays.has_tangents(signature.arrays(call).values())
    if moves or arrays.under_transform():
        arguments = moves, *operators.forward_arguments(call, moves or torch.is_grad_enabled())
        if arrays.is_compiling():
            from heedful._frameworks.torch.traced import apply_function

            return signature.outputs_type(
                *as_tuple(apply_function(operators.backend, operators.operation.name, *arguments))
            )
        return signature.outputs_type(*as_tuple(operators.transformed(*arguments)))
    differentiable = [getattr(call, name) for name in signature.differentiable]
    needs_gradient = [x.requires_grad for x in differentiable if x is not None]
    trains = torch.is_grad_enabled() and any(needs_gradient)
    if not can_skip_dispatcher(*signature.arrays(call).values()):
        # jit.trace checks its graph against one traced without gradients. A backward pass computes what it lacks.
        return operators.by_operator(call, trains and not arrays.is_jit_tracing())
    if trains:
        return signature.outputs_type(*operators.eager_function.apply(call, wanted, *differentiable))
    return signature.outputs_type(**operators.path.forward(call, wanted))
