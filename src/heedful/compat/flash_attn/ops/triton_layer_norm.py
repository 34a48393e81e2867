"""`ops.triton.layer_norm`: the same norms under their newer names. Releases order the last arguments differently."""

from typing import Any

import torch
from torch import Tensor, nn

from heedful.compat._norms import added, next_residual, normalized
from heedful.compat.flash_attn.ops.layer_norm import dropped_sum, scaled

__all__ = ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, x1: Tensor | None = None,
    weight1: Tensor | None = None, bias1: Tensor | None = None, eps: float = 1e-6, dropout_p: float = 0.0,
    rowscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False, *,
    zero_centered_weight: bool = False, is_rms_norm: bool = False, return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:  # fmt: skip
    total, masks = dropped_sum([scaled(x, rowscale, None), x1], residual, dropout_p)
    affines = [
        (added(w, None) + zero_centered_weight, b) for w, b in ((weight, bias), (weight1, bias1)) if w is not None
    ]
    found: list[Any] = [normalized(total, *each, eps, is_rms_norm).to(out_dtype or x.dtype) for each in affines]
    found += [next_residual(total, x, residual, residual_in_fp32)] * prenorm + masks * return_dropout_mask
    return tuple(found) if found[1:] else found[0]


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **kwargs, is_rms_norm=True)


class RMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, *, zero_centered_weight: bool = False,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, not self.zero_centered_weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        options = {
            "prenorm": prenorm,
            "residual_in_fp32": residual_in_fp32,
            "zero_centered_weight": self.zero_centered_weight,
        }
        dropout_p = self.drop.p if self.drop and self.training else 0.0
        return rms_norm_fn(x, self.weight, None, residual, eps=self.eps, dropout_p=dropout_p, **options)
