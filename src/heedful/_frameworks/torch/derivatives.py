"""Derivatives of the fused kernels.

First derivatives in reverse mode are fused. Forward mode and higher orders come from the reference.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from heedful._core.fallback import CompileFailure, warn_once
from heedful._core.operation import Operation, Wanted
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.gpu import give_up
from heedful._frameworks.torch.operators import LIBRARY, Operators, absent_output, as_tuple
from heedful._frameworks.torch.storage import check_allocated


def warn_of_reference(operation: Operation, derivative: str) -> None:
    if operation.quadratic_reference and not arrays.is_compiling():
        warn_once("the reference", f"the fused kernels have no {derivative}")


def can_skip_dispatcher(*tensors: Tensor) -> bool:
    """With this many arguments, going through an operator costs several times what a tiny call does."""
    if not arrays.is_plain_eager():
        return False
    return all([arrays.holds_its_values(tensor) for tensor in tensors])  # noqa: C419


def _function(name: str, **members: Callable[..., Any]) -> Any:
    namespace = {key: staticmethod(member) for key, member in members.items()}
    return type(name, (torch.autograd.Function,), {**namespace, "generate_vmap_rule": "setup_context" in members})


class Differentiable(Operators):
    """An operator's own rule serves autograd and torch.compile; torch.func accepts only a Function."""

    def __init__(self, operation: Operation, backend: str) -> None:
        super().__init__(operation, backend)
        title = self.name.title().replace("_", "")
        if not self.signature.differentiable:  # without a rule, autograd would take the results for constants
            refusal: dict[str, Any] = {"setup_context": lambda ctx, inputs, output: None, "backward": self._refuse}
            torch.library.register_autograd(
                self.forward, self._refuse, setup_context=refusal["setup_context"], lib=LIBRARY
            )
            self.function = _function(title, forward=lambda *arguments: self.forward(*arguments), **refusal)
            return
        first: dict[str, Any] = {"setup_context": self._save_call, "backward": self._first_gradients}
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
        self.eager_function = _function(title, forward=self._run_and_save, backward=self._first_gradients)

    def _refuse(self, ctx: Any, *incoming: Tensor) -> NoReturn:
        raise ValueError(f"{self.operation.name} has no gradients, but one was asked for; detach its inputs")

    def _run_and_save(self, ctx: Any, call: Any, wanted: Wanted, *differentiable: Any) -> tuple[Tensor, ...]:
        """Outputs that are not wanted are None."""
        outputs = self.signature.outputs_type(**self.path.forward(call, wanted + self.signature.for_backward))
        self._save_outputs(ctx, ("call", "wanted", *self.signature.differentiable), call, outputs)
        return tuple(outputs)

    def _save(self, ctx: Any, call: Any, others: Mapping[str, Any]) -> None:
        ctx.save_for_backward(*[getattr(call, name) for name in self.signature.inputs], *others.values())
        ctx.saved_names, ctx.scalars = (*self.signature.inputs, *others), self.signature.scalar_values(call)

    def _save_outputs(self, ctx: Any, argument_names: Sequence[str], call: Any, outputs: Any) -> None:
        self._save(ctx, call, {name: getattr(outputs, name) for name in self.signature.saved})
        constants = [
            x for x, output in zip(outputs, self.signature.outputs.values(), strict=True) if not output.differentiable
        ]
        ctx.mark_non_differentiable(*[x for x in constants if x is not None])
        ctx.set_materialize_grads(False)
        ctx.argument_names = argument_names

    def _save_call(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call = self.parse(self.forward_names, inputs)[0]
        self._save_outputs(ctx, self.forward_names, call, self.signature.outputs_type(*as_tuple(output)))

    def _save_gradient_call(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call, saved, ctx.wanted = self.parse_backward(inputs)
        self._save(ctx, call, {name: saved[name] for name in self.signature.upstream if name in saved})

    def _saved_call(self, ctx: Any) -> tuple[Any, dict[str, Tensor]]:
        tensors = {name: x for name, x in zip(ctx.saved_names, ctx.saved_tensors, strict=True) if x is not None}
        if arrays.under_forward_mode():  # a `vjp` that has returned leaves its wrappers on them
            tensors = {name: private.unwrap_if_dead(x) for name, x in tensors.items()}
        others = {name: x for name, x in tensors.items() if name not in self.signature.inputs}
        return self.signature.call_of(tensors, ctx.scalars), others

    def _differentiable_inputs(self, call: Any) -> dict[str, Tensor]:
        given = self.signature.arrays(call)
        for name, tensor in given.items():
            check_allocated(name, tensor)
        return {name: given[name] for name in self.signature.differentiable if name in given}

    def _reference_gradients(self, call: Any, inputs: dict[str, Tensor], upstream: dict[str, Tensor]) -> Any:
        """Those of `inputs`, which stand in for the call's own."""

        def outputs(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            found = self.operation.reference(arrays, call._replace(**inputs))
            own = {name: getattr(found, name.removeprefix("d_")) for name in upstream}
            return {name: upstream[name].detach() if x is None else x for name, x in own.items()}

        return torch.func.vjp(outputs, inputs)[1](upstream)[0]

    def fused_gradients(self, call: Any, saved: Mapping[str, Tensor], wanted: Wanted) -> dict[str, Tensor]:
        signature = self.signature
        if not torch.is_grad_enabled() and can_skip_dispatcher(*signature.arrays(call).values(), *saved.values()):
            return self.gradients_of(call, saved, wanted)
        needs_function = arrays.under_transform() and not arrays.under_functionalize()
        run = self._gradient_function.apply if needs_function else self.backward
        outputs = [saved[name].detach() if name in saved else absent_output(call[0]) for name in signature.saved]
        flags = [name in wanted for name in signature.optional_gradients]
        gradients = run(*call, *outputs, *map(saved.get, signature.upstream), *flags)
        return dict(zip(signature.differentiable, as_tuple(gradients), strict=True))

    def gradients(self, call: Any, saved: Mapping[str, Tensor], needed: Sequence[str]) -> dict[str, Tensor]:
        """By the kernels if they can, and otherwise by the reference."""
        if arrays.under_forward_mode():
            warn_of_reference(self.operation, "forward-mode derivative")
        elif arrays.under_transform() and arrays.under_functionalize_and_grad():
            warn_of_reference(self.operation, "derivative under functionalize")
        else:
            try:
                return self.fused_gradients(
                    call, saved, tuple([x for x in self.signature.optional_gradients if x in needed])
                )
            except CompileFailure as failure:
                give_up(self.operation, call, failure)
        upstream = {name: saved[name] for name in self.signature.upstream if name in saved}
        return self._reference_gradients(call, self._differentiable_inputs(call), upstream)

    def _first_gradients(self, ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, saved), signature = self._saved_call(ctx), self.signature
        for (name, output), gradient in zip(signature.outputs.items(), incoming, strict=True):
            if output.differentiable and (gradient is not None or output.main):
                saved[f"d_{name}"] = torch.zeros_like(saved[name]) if gradient is None else gradient
        asked = zip(ctx.argument_names, ctx.needs_input_grad, strict=False)  # the dispatcher drops trailing Nones
        needed = [name for name, is_needed in asked if is_needed and name in signature.differentiable]
        found = self.gradients(call, saved, needed)
        return tuple([found[name] if name in needed else None for name in ctx.argument_names])

    def _second_gradients(self, ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        warn_of_reference(self.operation, "second derivative")
        call, upstream = self._saved_call(ctx)
        inputs, formed = self._differentiable_inputs(call), (*self.signature.main, *ctx.wanted)
        arrived = dict(zip(self.signature.differentiable, incoming, strict=True))
        pull_back = torch.func.vjp(functools.partial(self._reference_gradients, call), inputs, upstream)[1]
        d_inputs, d_upstream = pull_back(
            {name: arrived[name] if name in formed else torch.zeros_like(x) for name, x in inputs.items()}
        )
        # The saved outputs get nothing: the reference has already followed the inputs through them.
        return tuple(map((d_inputs | d_upstream).get, self.backward_names))
