"""A linear layer and an MLP. The arguments that choose a kernel, or what it saves, have no effect."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from heedful.compat.flash_attn.ops.activations import gelu_fwd, sqrelu_fwd

__all__ = ["FusedDense", "FusedMLP", "fused_dense_func", "fused_mlp_func"]
_ACTIVATIONS = {"gelu_approx": gelu_fwd, "relu": torch.relu, "sqrelu": sqrelu_fwd}


def _check(process_group: Any, activation: str = "relu") -> None:
    if process_group is not None:
        raise ValueError("heedful's stand-in for flash-attn has no tensor parallelism; pass process_group=None")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, got {activation!r}")


def fused_dense_func(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, return_residual: bool = False, process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:  # fmt: skip
    _check(process_group)
    out = linear(x, weight, bias)
    return (out, x) if return_residual else out


def fused_mlp_func(
    x: Tensor, weight1: Tensor, weight2: Tensor, bias1: Tensor | None = None, bias2: Tensor | None = None,
    activation: str = "gelu_approx", save_pre_act: bool = True, return_residual: bool = False, checkpoint_lvl: int = 0,
    heuristic: Any = 0, process_group: Any = None, sequence_parallel: bool = True,
) -> Any:  # fmt: skip
    _check(process_group, activation)
    out = linear(_ACTIVATIONS[activation](linear(x, weight1, bias1)), weight2, bias2)
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, return_residual: bool = False, device: Any = None,
        dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


class FusedMLP(nn.Module):
    def __init__(
        self, in_features: int, hidden_features: int | None = None, out_features: int | None = None, bias1: bool = True,
        bias2: bool = True, activation: str = "gelu_approx", return_residual: bool = False, checkpoint_lvl: int = 0,
        heuristic: Any = "auto", device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        _check(None, activation)
        self.activation, self.return_residual = activation, return_residual
        self.checkpoint_lvl, self.heuristic = checkpoint_lvl, heuristic
        self.fc1 = nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        self.fc2 = nn.Linear(self.fc1.out_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        weights = self.fc1.weight, self.fc2.weight, self.fc1.bias, self.fc2.bias
        return fused_mlp_func(x, *weights, self.activation, True, self.return_residual, process_group=process_group)
