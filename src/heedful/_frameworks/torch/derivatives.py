"""Derivatives of the fused kernels.

First derivatives in reverse mode are fused. Forward mode and higher orders come from the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays, memory
from heedful._frameworks.torch.gpu import give_up
from heedful._frameworks.torch.operators import LIBRARY, Operators, float_output, hashable
from heedful._frameworks.torch.storage import check_allocated
from heedful._kernels.operations import Operation
from heedful._spec.fallback import CompileFailure, warn_once


def warn_of_reference(operation: Operation, derivative: str) -> None:
    if operation.quadratic_reference and not arrays.is_compiling():
        warn_once("the reference", f"the fused kernels have no {derivative}")


def can_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """With this many arguments, going through an operator costs several times what a tiny call does."""
    if not arrays.is_plain_eager():
        return False
    return all([arrays.holds_its_values(tensor) for tensor in tensors if tensor is not None])  # noqa: C419


def _function(name: str, **members: Callable[..., Any]) -> Any:
    namespace = {key: staticmethod(member) for key, member in members.items()}
    return type(name, (torch.autograd.Function,), {**namespace, "generate_vmap_rule": "setup_context" in members})


class Differentiable(Operators):
    """An operator's own rule serves autograd and torch.compile; torch.func accepts only a Function."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        title = operation.name.title().replace("_", "")
        first: dict[str, Any] = {"setup_context": self._save_call, "backward": self._gradients}
        second: dict[str, Any] = {"setup_context": self._save_gradient_call, "backward": self._second_gradients}
        for operator, rule in (self.forward, first), (self.backward, second):
            torch.library.register_autograd(
                operator, rule["backward"], setup_context=rule["setup_context"], lib=LIBRARY
            )
        self.function = _function(title, forward=lambda *arguments: self.forward(*arguments), **first)
        self._gradient_function = _function(
            f"{title}Gradients", forward=lambda *arguments: self.backward(*arguments), **second
        )
        # The older form is far cheaper to apply, but takes no transform.
        self.eager_function = _function(title, forward=self._run_and_save, backward=self._gradients)

    def _run_and_save(self, ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """Its arguments are the differentiable fields, the whole call and `with_lse`. Unwanted outputs are None."""
        *_, call, with_lse = arguments
        output = tuple(self.operation.forward(call, memory.PAST_THE_GATE, with_lse, True))
        self._save_call(ctx, call, output)
        return output

    def _save(self, ctx: Any, inputs: Sequence[Any], others: Sequence[Any]) -> None:
        ctx.save_for_backward(*inputs[: self.operation.array_inputs], *others)
        ctx.scalars = hashable(inputs[self.operation.array_inputs : self.fields])

    def _save_call(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self._save(ctx, inputs, [output[index] for index in self.operation.saved_outputs])
        ctx.mark_non_differentiable(*[x for x in output[self.operation.differentiable_outputs :] if x is not None])
        ctx.set_materialize_grads(False)

    def _save_gradient_call(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self._save(ctx, inputs, inputs[self.first_upstream : self.first_flag])
        ctx.wanted = (True, True, True, *inputs[self.first_flag :])

    def _saved_call(self, ctx: Any) -> tuple[Any, Sequence[Any]]:
        saved, count = ctx.saved_tensors, self.operation.array_inputs
        if arrays.under_forward_mode():  # a `vjp` that has returned leaves its wrappers on them
            saved = [tensor if tensor is None else torch._C._functorch.unwrap_if_dead(tensor) for tensor in saved]
        return self.operation.call_type._make((*saved[:count], *ctx.scalars)), saved[count:]

    def _reference_gradients(self, call: Any, upstream: Sequence[Any]) -> tuple[list[int], list[int], Any]:
        """Which differentiable fields are given, which outputs have gradients, and the fields' gradients as a function
        of (the fields, those gradients)."""
        for name, tensor in zip(call._fields, call.arrays, strict=False):
            if tensor is not None:
                check_allocated(name, tensor)
        given = [index for index in range(self.operation.differentiable_inputs) if call[index] is not None]
        used = [index for index, gradient in enumerate(upstream) if gradient is not None]

        def outputs(*values: Tensor) -> list[Tensor]:
            changed = call._replace(**{call._fields[i]: x for i, x in zip(given, values, strict=True)})
            found = self.operation.reference(arrays, changed)
            return [upstream[index].detach() if found[index] is None else found[index] for index in used]

        return given, used, lambda values, gradients: torch.func.vjp(outputs, *values)[1](gradients)

    def fused_gradients(self, call: Any, saved: list[Any], upstream: Sequence[Any], wanted: Sequence[bool]) -> Any:
        """Those that are not wanted are None or empty."""
        if not torch.is_grad_enabled() and can_skip_dispatcher(*call.arrays, *saved, *upstream):
            return self.gradients_of(call, [*saved, *upstream], wanted)
        needs_function = arrays.under_transform() and not arrays.under_functionalize()
        run = self._gradient_function.apply if needs_function else self.backward
        saved = [float_output(call.q, None) if x is None else x.detach() for x in saved]
        return run(*call, *saved, *upstream, *wanted)

    def _gradients(self, ctx: Any, d_out: Tensor | None, *later: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (out, *saved) = self._saved_call(ctx)
        needed = ctx.needs_input_grad[: self.operation.differentiable_inputs]
        needed += (False,) * (self.operation.differentiable_inputs - len(needed))  # the dispatcher drops trailing Nones
        upstream = (
            torch.zeros_like(out) if d_out is None else d_out,
            *later[: self.operation.differentiable_outputs - 1],
        )
        found = None
        if arrays.under_forward_mode():
            warn_of_reference(self.operation, "forward-mode derivative")
        elif arrays.under_transform() and arrays.under_functionalize_and_grad():
            warn_of_reference(self.operation, "derivative under functionalize")
        else:
            try:
                found = dict(enumerate(self.fused_gradients(call, [out, *saved], upstream, needed[3:])))
            except CompileFailure as failure:
                give_up(call, failure)
        if found is None:
            given, used, pull_back = self._reference_gradients(call, upstream)
            found = dict(zip(given, pull_back([call[i] for i in given], [upstream[i] for i in used]), strict=True))
        gradients = [found.get(index) if is_needed else None for index, is_needed in enumerate(needed)]
        return *gradients, *[None] * (self.fields + 1 - len(gradients))

    def _second_gradients(self, ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        warn_of_reference(self.operation, "second derivative")
        call, upstream = self._saved_call(ctx)
        given, used, gradients = self._reference_gradients(call, upstream)
        pull_back = torch.func.vjp(gradients, [call[i] for i in given], [upstream[i] for i in used])[1]
        d_fields, d_upstream = pull_back(
            tuple(incoming[i] if ctx.wanted[i] else torch.zeros_like(call[i]) for i in given)
        )
        # The saved outputs get nothing: the reference has already followed the inputs through them.
        found = dict(zip([*given, *(self.first_upstream + i for i in used)], [*d_fields, *d_upstream], strict=True))
        return tuple(found.get(index) for index in range(self.first_flag + len(ctx.wanted) - 3))
