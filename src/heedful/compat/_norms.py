"""The norm that flash-attn and fla fuse with the addition of a residual."""

import torch
from torch import Tensor
from torch.nn import functional


def added(x: Tensor, residual: Tensor | None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide if residual is None else wide + residual


def normalized(total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool) -> Tensor:
    out = (functional.rms_norm if is_rms else functional.layer_norm)(total, total.shape[-1:], eps=eps)
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def next_residual(total: Tensor, x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> Tensor:
    return total.to(residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype)
