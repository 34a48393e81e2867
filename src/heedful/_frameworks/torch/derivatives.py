"""Derivatives of the fused kernels.

With J the Jacobian and H the Hessian of `d_out . out`, the operators give `J' d_out` (backward), `J t` (tangents) and
`H t` (hessian). H is symmetric, so the derivatives of the first two are again among these three. The saved outputs get
no gradient and their tangents are ignored, since those rules already follow the inputs through them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from heedful._core.fallback import CompileFailure
from heedful._core.operation import Operation, Wanted
from heedful._core.signature import own_name
from heedful._frameworks.torch import arrays, formulas, private
from heedful._frameworks.torch.formulas import Named, among, differentiable_inputs, warn_of_reference
from heedful._frameworks.torch.gpu import give_up
from heedful._frameworks.torch.operators import LIBRARY, Operators, absent_output, as_tuple

Results = tuple[Tensor | None, ...]


def can_skip_dispatcher(*tensors: Tensor) -> bool:
    """With this many arguments, going through an operator costs several times what a tiny call does."""
    if not arrays.is_plain_eager():
        return False
    return all([arrays.holds_its_values(tensor) for tensor in tensors])  # noqa: C419


def _function(name: str, **members: Callable[..., Any]) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(member) for key, member in members.items()})


def _given(names: Sequence[str], values: Sequence[Any]) -> Named:
    return {name: x for name, x in zip(names, values, strict=False) if x is not None}


class Differentiable(Operators):
    """An operator's own rule serves autograd and torch.compile; torch.func and forward mode accept only a Function."""

    def __init__(self, operation: Operation, backend: str) -> None:
        super().__init__(operation, backend)
        self._functions: dict[Any, Any] = {}
        if not self.signature.differentiable:  # without a rule, autograd would take the results for constants
            self._add_rules(
                self.forward, self.forward_names, self._refuse, self._refuse, lambda ctx, inputs, output: None
            )
            return
        self._add_rules(self.forward, self.forward_names, self._first_gradients, self._first_tangents, self._save_call)
        self._add_rules(self.backward, self.backward_names, self._second_gradients, self._tangents_of_gradients)
        if self.extended_backward:
            self._add_rules(
                self.extended_backward, self.extended_names, self._second_gradients, self._tangents_of_gradients
            )
        if self.has_tangents:
            self._add_rules(self.tangents, self.tangent_names, self._gradients_of_tangents)
        if self.has_hessian:
            self._add_rules(self.hessian, self.hessian_names, self._third_gradients)
        # The older form is far cheaper to apply, but takes no transform.
        title = self.name.title().replace("_", "")
        self.eager_function = _function(title, forward=self._run_and_save, backward=self._first_gradients)

    def _add_rules(self, operator: Any, names: Sequence[str], backward: Any, jvp: Any = None, save: Any = None) -> None:
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            (save or functools.partial(self._save_derivative_call, names))(ctx, inputs, output)

        def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
            return self.mapped(self._functions[operator].apply, names, info, axes, *arguments)

        torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=LIBRARY)
        rules = {"setup_context": setup_context, "backward": backward, "vmap": vmap} | ({"jvp": jvp} if jvp else {})
        title = operator.name().partition("::")[2].title().replace("_", "")
        self._functions[operator] = _function(title, forward=lambda *arguments: operator(*arguments), **rules)

    def _refuse(self, ctx: Any, *incoming: Tensor) -> NoReturn:
        raise ValueError(f"{self.operation.name} has no gradients, but one was asked for; detach its inputs")

    def _run_and_save(self, ctx: Any, call: Any, wanted: Wanted, *differentiable: Any) -> tuple[Tensor, ...]:
        """Outputs that are not wanted are None."""
        outputs = self.signature.outputs_type(**self.path.forward(call, wanted + self.signature.for_backward))
        self._save_outputs(ctx, ("call", "wanted", *self.signature.differentiable), call, outputs)
        return tuple(outputs)

    def _save(self, ctx: Any, argument_names: Sequence[str], call: Any, others: Mapping[str, Any]) -> None:
        tensors = *[getattr(call, name) for name in self.signature.inputs], *others.values()
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.saved_names, ctx.scalars = (*self.signature.inputs, *others), self.signature.scalar_values(call)
        ctx.set_materialize_grads(False)
        ctx.argument_names = argument_names

    def _save_outputs(self, ctx: Any, argument_names: Sequence[str], call: Any, outputs: Any) -> None:
        self._save(ctx, argument_names, call, {name: getattr(outputs, name) for name in self.signature.saved})
        constants = [
            x for x, output in zip(outputs, self.signature.outputs.values(), strict=True) if not output.differentiable
        ]
        ctx.mark_non_differentiable(*[x for x in constants if x is not None])

    def _save_call(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call = self.parse(self.forward_names, inputs)[0]
        self._save_outputs(ctx, self.forward_names, call, self.signature.outputs_type(*as_tuple(output)))

    def _save_derivative_call(self, names: Sequence[str], ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call, known, ctx.wanted = self.parse_derivative(names, inputs)
        self._save(ctx, names, call, known)

    def _saved_call(self, ctx: Any) -> tuple[Any, Named]:
        tensors = _given(ctx.saved_names, ctx.saved_tensors)
        if arrays.under_forward_mode():  # a `vjp` that has returned leaves its wrappers on them
            tensors = {name: private.unwrap_if_dead(x) for name, x in tensors.items()}
        others = {name: x for name, x in tensors.items() if name not in self.signature.inputs}
        return self.signature.call_of(tensors, ctx.scalars), others

    def _moves(self, call: Any, known: Mapping[str, Tensor]) -> bool:
        return arrays.under_forward_mode() and arrays.has_tangents(
            [*self.signature.arrays(call).values(), *known.values()]
        )

    def _lacks_forward_mode(self, has_kernel: bool) -> bool:
        """A Function's `jvp` is not itself differentiated forward: at a second level, its tangents would be zero."""
        if has_kernel and private.count_jvp_levels() < 2 and not arrays.under_functionalize():
            return False
        warn_of_reference(self.operation, "nested forward mode" if has_kernel else "forward-mode derivative here")
        return True

    def transformed(self, has_tangents: bool, *arguments: Any) -> Any:
        """The forward operator, under torch.func or with tangents."""
        if has_tangents and self._lacks_forward_mode(self.has_tangents):
            call = self.parse(self.forward_names, arguments)[0]
            return tuple([absent_output(call[0]) if x is None else x for x in self.operation.reference(arrays, call)])
        return (self.forward if arrays.under_functionalize() else self._functions[self.forward].apply)(*arguments)

    def _apply(
        self, operator: Any, names: Sequence[str], call: Any, known: Mapping[str, Tensor], wanted: Wanted
    ) -> Any:
        """One of the other operators."""
        signature = self.signature
        constants = {x: known[x].detach() if x in known else absent_output(call[0]) for x in signature.saved}
        moved = among(signature.output_tangents, known)
        constants |= {name: x if private.is_batched_gradient(x) else x.detach() for name, x in moved.items()}
        named = {**known, **constants, **{f"for_{name}": name in wanted for name in signature.optional_gradients}}
        needs_function = (arrays.under_transform() or self._moves(call, known)) and not arrays.under_functionalize()
        run = self._functions[operator].apply if needs_function else operator
        return as_tuple(run(*map((call._asdict() | named).get, names)))

    def fused_gradients(self, call: Any, saved: Mapping[str, Tensor], wanted: Wanted) -> Named:
        tensors = *self.signature.arrays(call).values(), *saved.values()
        if not torch.is_grad_enabled() and can_skip_dispatcher(*tensors) and not arrays.has_tangents(tensors):
            return self.gradients_of(call, saved, wanted)
        operator, names = self.backward_for(call)
        return _given(self.differentiated(names), self._apply(operator, names, call, saved, wanted))

    def _fused_tangents(self, call: Any, known: Named) -> Named:
        return _given(self.signature.output_tangents, self._apply(self.tangents, self.tangent_names, call, known, ()))

    def _fused_hessian(self, call: Any, known: Named, wanted: Wanted) -> Named:
        return _given(self.signature.differentiable, self._apply(self.hessian, self.hessian_names, call, known, wanted))

    def _optional(self, needed: Sequence[str]) -> Wanted:
        return tuple([name for name in self.signature.optional_gradients if name in needed])

    def gradients(self, call: Any, saved: Mapping[str, Tensor], needed: Sequence[str]) -> Named:
        """By the kernels if they can, and otherwise by the reference."""
        if arrays.under_transform() and arrays.under_functionalize_and_grad():
            warn_of_reference(self.operation, "derivative under functionalize")
        elif not (self._moves(call, saved) and self._lacks_forward_mode(self.has_hessian)):
            try:
                return self.fused_gradients(call, saved, self._optional(needed))
            except CompileFailure as failure:
                give_up(self.operation, call, failure)
        inputs = differentiable_inputs(self.operation, call)
        return formulas.gradients(self.operation, call, inputs, among(self.signature.upstream, saved))

    def _upstream(self, saved: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> Named:
        """From the outputs' gradients by the outputs' own names. The first output must have one."""
        first = own_name(self.signature.upstream[0])
        upstream = {name: gradients[own_name(name)] for name in self.signature.upstream if own_name(name) in gradients}
        return upstream if first in gradients else {f"d_{first}": torch.zeros_like(saved[first]), **upstream}

    @staticmethod
    def _needed(ctx: Any) -> list[str]:
        asked = zip(ctx.argument_names, ctx.needs_input_grad, strict=False)  # the dispatcher drops trailing Nones
        return [name for name, is_needed in asked if is_needed]

    def _answer(self, ctx: Any, found: Mapping[str, Tensor]) -> Results:
        needed = self._needed(ctx)
        return tuple([found.get(name) if name in needed else None for name in ctx.argument_names])

    def _input_tangents(self, tensors: Mapping[str, Tensor], names: Sequence[str]) -> Named:
        return {f"t_{name}": tensors[name] for name in names if name in tensors}

    def _first_gradients(self, ctx: Any, *incoming: Tensor | None) -> Results:
        call, saved = self._saved_call(ctx)
        upstream = self._upstream(saved, _given(tuple(self.signature.outputs), incoming))
        return self._answer(ctx, self.gradients(call, saved | upstream, self._needed(ctx)))

    def _first_tangents(self, ctx: Any, *incoming: Tensor | None) -> Results:
        call, saved = self._saved_call(ctx)
        tangents = self._input_tangents(_given(self.forward_names, incoming), self.signature.differentiable)
        found = self._fused_tangents(call, saved | tangents)
        return tuple([found.get(f"t_{name}") for name in self.signature.outputs])

    def _hessian_product(self, call: Any, known: Named, needed: Sequence[str]) -> Named:
        """The gradients of `d_out . J t`: for the inputs `H t`, and for `d_out` itself `J t`."""
        signature = self.signature
        if not self.has_hessian or self._moves(call, known) or arrays.under_functionalize():
            warn_of_reference(self.operation, "third derivative" if self.has_hessian else "second derivative here")
            upstream, tangents = among(signature.upstream, known), among(signature.input_tangents, known)
            inputs = differentiable_inputs(self.operation, call)
            return formulas.second_gradients(self.operation, call, inputs, upstream, tangents)
        moved = self._fused_tangents(call, known)
        found = {f"d_{own_name(name)}": x for name, x in moved.items()}
        if any(name in needed for name in signature.differentiable):
            found |= self._fused_hessian(call, known | moved, self._optional(needed))
        return found

    def _second_gradients(self, ctx: Any, *incoming: Tensor | None) -> Results:
        (call, known), signature = self._saved_call(ctx), self.signature
        arrived = _given(self.differentiated(ctx.argument_names), incoming)
        tangents = self._input_tangents(arrived, (*signature.main, *ctx.wanted))
        return self._answer(ctx, self._hessian_product(call, known | tangents, self._needed(ctx)))

    def _tangents_of_gradients(self, ctx: Any, *incoming: Tensor | None) -> Results:
        (call, known), signature, given = self._saved_call(ctx), self.signature, _given(ctx.argument_names, incoming)
        parts, saved = [], among(signature.saved, known)
        if tangents := self._input_tangents(given, signature.differentiable):
            moved = self._fused_tangents(call, known | tangents)
            parts.append(self._fused_hessian(call, known | tangents | moved, ctx.wanted))
        upstream = {own_name(name): x for name, x in among(signature.upstream, given).items()}
        if upstream or not parts:
            parts.append(self.fused_gradients(call, saved | self._upstream(saved, upstream), ctx.wanted))
        sums = {x: functools.reduce(torch.add, [part[x] for part in parts]) for x in (*signature.main, *ctx.wanted)}
        return self._in_order(ctx.argument_names, sums, call[0])

    def _gradients_of_tangents(self, ctx: Any, *incoming: Tensor | None) -> Results:
        (call, known), signature, needed = self._saved_call(ctx), self.signature, self._needed(ctx)
        saved, found = among(signature.saved, known), {}
        upstream = self._upstream(saved, _given([own_name(name) for name in signature.output_tangents], incoming))
        if moved := [own_name(name) for name in needed if name in signature.input_tangents]:
            found = self._input_tangents(self.gradients(call, saved | upstream, moved), moved)
        if any(name in needed for name in signature.differentiable):
            found |= self._hessian_product(call, known | upstream, needed)
        return self._answer(ctx, found)

    def _third_gradients(self, ctx: Any, *incoming: Tensor | None) -> Results:
        warn_of_reference(self.operation, "third derivative")
        (call, known), signature = self._saved_call(ctx), self.signature
        arrived = among((*signature.main, *ctx.wanted), _given(signature.differentiable, incoming))
        return self._answer(ctx, formulas.third_gradients(self.operation, call, known, arrived))
