"""Derivatives of the CPU kernels.

First derivatives in reverse mode are fused. Forward mode and higher orders come from the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.operators import (
    FIELDS,
    LIBRARY,
    backward_operator,
    forward_operator,
    run_backward,
    run_forward,
)
from heedful._kernels.reference import attention as reference
from heedful._spec.call import ARRAYS, DIFFERENTIABLE, AttentionCall
from heedful._spec.fallback import warn_once


def warn_of_reference(derivative: str) -> None:
    if not arrays.is_compiling():
        warn_once("the reference", f"the fused kernels have no {derivative}")


def _reference_gradients(call: AttentionCall) -> tuple[list[int], Callable[..., tuple[Tensor, ...]]]:
    """The differentiable fields that are given, and their gradients as a function of (d_out, d_lse, *fields)."""
    given = [index for index in range(DIFFERENTIABLE) if call[index] is not None]

    def attend(*values: Any) -> tuple[Tensor, Tensor]:
        return reference.attend(
            arrays, call._replace(**{call._fields[i]: x for i, x in zip(given, values, strict=True)})
        )

    return given, lambda d_out, d_lse, *values: torch.func.vjp(attend, *values)[1]((d_out, d_lse))


def _saved_call(ctx: Any) -> tuple[AttentionCall, Sequence[Any]]:
    saved = ctx.saved_tensors
    if arrays.under_forward_mode():  # a `vjp` that has returned leaves its wrappers on them
        saved = [tensor if tensor is None else torch._C._functorch.unwrap_if_dead(tensor) for tensor in saved]
    return AttentionCall(*saved[:ARRAYS], *ctx.scalars), saved[ARRAYS:]


def _or_zeros(d_lse: Tensor | None, d_out: Tensor) -> Tensor:
    return torch.zeros_like(d_out[..., :1], dtype=torch.float32) if d_lse is None else d_lse


def can_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """With this many arguments, going through an operator costs several times what a tiny call does."""
    if not arrays.is_plain_eager():
        return False
    return all([arrays.holds_its_values(tensor) for tensor in tensors if tensor is not None])  # noqa: C419


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return backward_operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:ARRAYS], *inputs[FIELDS + 2 : FIELDS + 4])
        ctx.scalars, ctx.wanted = inputs[ARRAYS:FIELDS], (True, True, True, *inputs[-3:])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        warn_of_reference("second derivative")
        call, (d_out, d_lse) = _saved_call(ctx)
        given, gradients = _reference_gradients(call)
        _, pull_back, *_ = torch.func.vjp(gradients, d_out, _or_zeros(d_lse, d_out), *(call.arrays[i] for i in given))
        second = pull_back(tuple(incoming[i] if ctx.wanted[i] else torch.zeros_like(call.arrays[i]) for i in given))
        by_field = dict(zip(given, second[2:], strict=True))
        # `out` and `stats` get nothing: the reference has already followed the inputs through them.
        upstream = None, None, second[0], None if d_lse is None else second[1]
        return *(by_field.get(index) for index in range(FIELDS)), *upstream, None, None, None


class Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return forward_operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        out, _, stats = output
        ctx.save_for_backward(*inputs[:ARRAYS], out, stats)
        ctx.scalars = inputs[ARRAYS:FIELDS]
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        call, (out, stats) = _saved_call(ctx)
        needed = [index < len(ctx.needs_input_grad) and ctx.needs_input_grad[index] for index in range(FIELDS + 1)]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        if arrays.under_forward_mode():
            warn_of_reference("forward-mode derivative")
            given, gradients = _reference_gradients(call)
            values = gradients(d_out, _or_zeros(d_lse, d_out), *(call[i] for i in given))
            found = dict(zip(given, values, strict=True))
        else:
            run: Callable[..., Any] = _Gradients.apply if arrays.under_transform() else backward_operator
            if not torch.is_grad_enabled() and can_skip_dispatcher(*call.arrays, out, d_out, d_lse):
                run = run_backward
            found = dict(enumerate(run(*call, out.detach(), stats, d_out, d_lse, *needed[3:DIFFERENTIABLE])))
        return tuple(found[index] if wanted else None for index, wanted in enumerate(needed))


class EagerAttention(torch.autograd.Function):
    """`Attention` in the older form, which is far cheaper to apply but takes no transform."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        output = run_forward(*arguments)
        Attention.setup_context(ctx, arguments, output)
        return output

    backward = staticmethod(Attention.backward)


# An operator's own rule serves autograd and torch.compile; torch.func accepts only a Function.
for _name, _function in ("attention", Attention), ("attention_backward", _Gradients):
    torch.library.register_autograd(
        f"heedful::{_name}", _function.backward, setup_context=_function.setup_context, lib=LIBRARY
    )
