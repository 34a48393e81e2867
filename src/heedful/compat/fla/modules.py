"""fla's norms and its short convolution, in PyTorch's own operations."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from heedful.compat._norms import added, next_residual, normalized
from heedful.compat.causal_conv1d import convolved

__all__ = ["FusedRMSNormGated", "FusedRMSNormSwishGate", "RMSNorm", "ShortConvolution"]
_GATES = {"swish": silu, "silu": silu, "sigmoid": torch.sigmoid}


class _Norm(nn.Module):
    weight: Any
    bias: Any
    zero_centered_weight = False

    def __init__(self, hidden_size: int, has_weight: bool, has_bias: bool, eps: float, **placing: Any) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, has_weight, eps
        for name, is_there in ("weight", has_weight), ("bias", has_weight and has_bias):
            self.register_parameter(name, nn.Parameter(torch.empty(hidden_size, **placing)) if is_there else None)

    def reset_parameters(self) -> None:
        for name, x in self.named_parameters():
            nn.init.constant_(x, name == "weight" and not self.zero_centered_weight)

    def _results(self, x: Tensor, gate: Any, residual: Tensor | None, prenorm: bool, residual_in_fp32: bool) -> Any:
        weight = self.weight.float() + 1 if self.zero_centered_weight and self.weight is not None else self.weight
        total = added(x, residual)
        out = (normalized(total, weight, self.bias, self.eps, is_rms=True) * gate).to(x.dtype)
        return (out, next_residual(total, x, residual, residual_in_fp32)) if prenorm else out


class RMSNorm(_Norm):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Any = None, dtype: Any = None, *, zero_centered_weight: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, bias, eps, device=device, dtype=dtype)
        self.zero_centered_weight = zero_centered_weight
        self.reset_parameters()

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return self._results(x, 1, residual, prenorm, residual_in_fp32)


class FusedRMSNormGated(_Norm):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, eps: float = 1e-5, activation: str = "swish",
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        if activation not in _GATES:
            raise ValueError(f"activation must be one of {list(_GATES)}, got {activation!r}")
        super().__init__(hidden_size, elementwise_affine, False, eps, device=device, dtype=dtype)
        self.activation = activation
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        gate = _GATES[self.activation](added(g, None).reshape(x.shape))  # type: ignore[operator]
        return self._results(x, gate, residual, prenorm, residual_in_fp32)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)


class ShortConvolution(nn.Conv1d):
    """Of (batch, length, features). A cache is (sequences, features, kernel_size): each one's last inputs."""

    def __init__(
        self, hidden_size: int, kernel_size: int, bias: bool = False, activation: str | None = "silu",
        backend: str | None = "triton", device: Any = None, dtype: Any = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        options = {"padding": kernel_size - 1, "groups": hidden_size, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(hidden_size, hidden_size, kernel_size, **options)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def _continued(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([cache.to(x.dtype), x.mT], -1)
        return convolved(inputs[..., 1:], self.weight[:, 0], self.bias, self.activation).mT, inputs[..., x.shape[1] :]

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None, mask: Tensor | None = None, cache: Tensor | None = None,
        output_final_state: bool = False, cu_seqlens: Tensor | None = None, chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """As in fla, a step of one token without gradients updates the cache in place."""
        if mask is not None and cu_seqlens is not None:
            raise ValueError("mask and cu_seqlens exclude each other")
        x, count = (
            x if mask is None else x * mask[..., None].to(x.dtype),
            len(x) if cu_seqlens is None else len(cu_seqlens) - 1,
        )
        past = x.new_zeros(count, self.hidden_size, self.kernel_size[0]) if cache is None else cache
        if cu_seqlens is None:
            out, last = self._continued(x, past)
        else:
            spans = enumerate(itertools.pairwise(cu_seqlens.tolist()))
            outs, lasts = zip(*(self._continued(x[:, a:b], past[i : i + 1]) for i, (a, b) in spans), strict=True)
            out, last = torch.cat(outs, 1), torch.cat(lasts)
        is_step = cache is not None and x.shape[0] * x.shape[1] == count and not torch.is_grad_enabled()
        last = past.copy_(last) if is_step else last.contiguous()
        return out if residual is None else out + residual, last if output_final_state else None

    def step(
        self, x: Tensor, residual: Tensor | None, cache: Tensor | None, output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        with torch.no_grad():
            return self.forward(x, residual, None, cache, output_final_state, cu_seqlens)
