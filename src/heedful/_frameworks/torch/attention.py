"""The cheapest way into the CPU kernels that is right for what PyTorch is doing at the moment."""

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays, memory
from heedful._frameworks.torch.derivatives import Attention, EagerAttention, can_skip_dispatcher, warn_of_reference
from heedful._frameworks.torch.operators import forward_operator
from heedful._kernels.cpu.attention import plan
from heedful._kernels.reference import attention as reference
from heedful._spec.call import DIFFERENTIABLE, AttentionCall


def attend_on_cpu(call: AttentionCall, with_lse: bool) -> tuple[Tensor, Tensor]:
    if arrays.under_forward_mode():  # the operator would silently give tangents of zero
        warn_of_reference("forward-mode derivative")
        return reference.attend(arrays, call)
    if arrays.under_transform():
        if arrays.is_compiling():
            from heedful._frameworks.torch.traced import apply_attention

            return apply_attention(*call, torch.is_grad_enabled())[:2]
        return Attention.apply(*call, torch.is_grad_enabled())[:2]
    needs_gradient = [tensor.requires_grad for tensor in call.arrays[:DIFFERENTIABLE] if tensor is not None]
    with_stats = torch.is_grad_enabled() and any(needs_gradient)
    if not can_skip_dispatcher(*call.arrays):
        return forward_operator(*call, with_stats)[:2]
    if with_stats:
        return EagerAttention.apply(*call, with_stats)[:2]
    return plan.forward(call, memory, with_lse, with_stats)[:2]
