"""Derivatives from an operation's reference, for what the kernels lack. Tensors go by name, as the operators have them.

Only reverse mode is used, since forward mode cannot be entered twice.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._core.fallback import warn_once
from heedful._core.operation import Operation
from heedful._core.signature import own_name
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import check_allocated

Named = dict[str, Tensor]


def warn_of_reference(operation: Operation, derivative: str) -> None:
    if operation.quadratic_reference and not arrays.is_compiling():
        warn_once("the reference", f"the fused kernels have no {derivative}")


def among(names: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Named:
    return {name: tensors[name] for name in names if name in tensors}


def differentiable_inputs(operation: Operation, call: Any) -> Named:
    given = operation.signature.arrays(call)
    for name, tensor in given.items():
        check_allocated(name, tensor)
    return among(operation.signature.differentiable, given)


def gradients(operation: Operation, call: Any, inputs: Named, upstream: Named) -> Named:
    """Those of `inputs`, which stand in for the call's own."""

    def outputs(inputs: Named) -> Named:
        found = operation.reference(arrays, call._replace(**inputs))
        own = {name: getattr(found, own_name(name)) for name in upstream}
        return {name: upstream[name].detach() if x is None else x for name, x in own.items()}

    return torch.func.vjp(outputs, inputs)[1](upstream)[0]


def _or_zeros(found: Mapping[str, Tensor], inputs: Named, prefix: str) -> Named:
    return {name: found[prefix + name] if prefix + name in found else torch.zeros_like(x) for name, x in inputs.items()}


def second_gradients(operation: Operation, call: Any, inputs: Named, upstream: Named, tangents: Named) -> Named:
    """Of the inputs and of `upstream`, if the first gradients' own gradients are `tangents`."""
    pull_back = torch.func.vjp(functools.partial(gradients, operation, call), inputs, upstream)[1]
    d_inputs, d_upstream = pull_back(_or_zeros(tangents, inputs, "t_"))
    return d_inputs | d_upstream


def third_gradients(operation: Operation, call: Any, known: Named, incoming: Named) -> Named:
    """Of all that the Hessian's product depends on, if its results' gradients are `incoming`."""
    inputs, signature = differentiable_inputs(operation, call), operation.signature
    upstream, tangents = among(signature.upstream, known), among(signature.input_tangents, known)

    def product(*groups: Named) -> Named:
        return among(tuple(inputs), second_gradients(operation, call, *groups))

    groups = torch.func.vjp(product, inputs, upstream, tangents)[1](_or_zeros(incoming, inputs, ""))
    return {name: x for group in groups for name, x in group.items()}
