"""The backward pass as a function of its own, as flash-attn and xformers offer it."""

from collections.abc import Callable

import torch
from torch import Tensor


def gradients_of_part(
    attend: Callable[..., tuple[Tensor, Tensor]], qkv: tuple[Tensor, ...], out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, ...]:
    """Those of q, k and v. `out` and `lse` may be over more keys than these, as in ring attention.

    `attend(q, k, v)` gives this part's own output, (..., length, heads, dim), and its lse, (..., heads, length).
    """
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [(x.clone() if x.is_inference() else x).detach().requires_grad_() for x in qkv]
        own_out, own_lse = attend(*inputs)
    if lse.shape != own_lse.shape or not out.shape == d_out.shape == own_out.shape:
        raise ValueError(
            f"the output and its gradient must have shape {tuple(own_out.shape)}, and lse {tuple(own_lse.shape)}; "
            f"got {tuple(out.shape)}, {tuple(d_out.shape)} and {tuple(lse.shape)}"
        )
    with torch.no_grad():
        share = torch.where(own_lse.isneginf(), 0.0, (own_lse - lse).exp())  # of each row's weight
        d_lse = share * (d_out.float() * (own_out.float() - out.float())).sum(-1).mT
        d_own = (share.mT[..., None] * d_out).to(own_out.dtype)
    return torch.autograd.grad((own_out, own_lse), inputs, (d_own, d_lse))
