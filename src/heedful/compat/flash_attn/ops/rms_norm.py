"""Dropout, the addition of a residual, and an RMS norm."""

from typing import Any

import torch
from torch import Tensor, nn

from heedful.compat._norms import added, normalized
from heedful.compat.flash_attn.ops.layer_norm import DropoutAddNorm, dropout_add_norm, scaled

__all__ = ["DropoutAddRMSNorm", "RMSNorm", "dropout_add_rms_norm", "dropout_add_rms_norm_parallel_residual", "rms_norm"]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return normalized(added(x, None), weight, None, epsilon, is_rms=True).to(x.dtype)


def dropout_add_rms_norm(
    x0: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, dropout_p: float, epsilon: float,
    rowscale: Tensor | None = None, layerscale: Tensor | None = None, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    options = dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask
    return dropout_add_norm([scaled(x0, rowscale, layerscale)], residual, [(weight, bias)], *options, is_rms=True)


def dropout_add_rms_norm_parallel_residual(
    x0: Tensor, x1: Tensor | None, residual: Tensor | None, weight0: Tensor, bias0: Tensor | None,
    weight1: Tensor | None, bias1: Tensor | None, dropout_p: float, epsilon: float, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    options = dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask
    return dropout_add_norm([x0, x1], residual, [(weight0, bias0), (weight1, bias1)], *options, is_rms=True)


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class DropoutAddRMSNorm(DropoutAddNorm):
    IS_RMS = True
