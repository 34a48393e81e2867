"""Dropout, the addition of a residual, and a layer norm."""

from typing import Any

import torch
from torch import Tensor, nn

from heedful.compat._norms import added, next_residual, normalized

__all__ = [
    "DropoutAddLayerNorm",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "layer_norm",
]


def dropped_sum(branches: list[Any], residual: Any, dropout_p: float) -> tuple[Tensor, list[Tensor | None]]:
    """Of the residual and the branches after dropout; and what each branch has kept."""
    total, masks = residual, list[Tensor | None]()
    for x in branches:
        is_dropped = x is not None and dropout_p > 0
        masks.append(torch.rand_like(x, dtype=torch.float32) >= dropout_p if is_dropped else None)
        if x is not None:
            total = added(x if masks[-1] is None else added(x, None) * masks[-1] / (1 - dropout_p), total)
    return total, masks


def dropout_add_norm(
    branches: list[Tensor | None], residual: Tensor | None, affines: list[tuple[Any, Any]], dropout_p: float,
    epsilon: float, prenorm: bool, residual_in_fp32: bool, return_dropout_mask: bool, is_rms: bool,
) -> Any:  # fmt: skip
    """A norm of their sum for each (weight, bias); then if wanted the sum, and each branch's mask."""
    first, (total, masks) = branches[0], dropped_sum(branches, residual, dropout_p)
    assert first is not None
    found = [None if each[0] is None else normalized(total, *each, epsilon, is_rms).to(first.dtype) for each in affines]
    found += [next_residual(total, first, residual, residual_in_fp32)] * prenorm
    if return_dropout_mask:
        found += [torch.ones_like(first, dtype=torch.uint8) if mask is None else mask.byte() for mask in masks]
    return tuple(found) if found[1:] else found[0]


def scaled(x0: Tensor, rowscale: Tensor | None, layerscale: Tensor | None) -> Tensor:
    wide = x0 if rowscale is None else added(x0, None) * rowscale.reshape(*x0.shape[:-1], 1)
    return (wide if layerscale is None else wide * layerscale).to(x0.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return normalized(added(x, None), weight, bias, epsilon, is_rms=False).to(x.dtype)


def dropout_add_layer_norm(
    x0: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, dropout_p: float, epsilon: float,
    rowscale: Tensor | None = None, layerscale: Tensor | None = None, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    options = dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask
    return dropout_add_norm([scaled(x0, rowscale, layerscale)], residual, [(weight, bias)], *options, is_rms=False)


def dropout_add_layer_norm_parallel_residual(
    x0: Tensor, x1: Tensor | None, residual: Tensor | None, weight0: Tensor, bias0: Tensor | None,
    weight1: Tensor | None, bias1: Tensor | None, dropout_p: float, epsilon: float, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    options = dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask
    return dropout_add_norm([x0, x1], residual, [(weight0, bias0), (weight1, bias1)], *options, is_rms=False)


class DropoutAddNorm(nn.Module):
    IS_RMS = False

    def __init__(
        self, hidden_size: int, prenorm: bool = False, p: float = 0.0, eps: float = 1e-5,
        residual_in_fp32: bool = False, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None if self.IS_RMS else nn.Parameter(torch.zeros_like(self.weight)))

    def reset_parameters(self) -> None:
        for name, x in self.named_parameters():
            nn.init.constant_(x, name == "weight")

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        options = self.p * self.training, self.eps, self.prenorm, self.residual_in_fp32, False, self.IS_RMS
        return dropout_add_norm([x0], residual, [(self.weight, self.bias)], *options)


class DropoutAddLayerNorm(DropoutAddNorm):
    pass
