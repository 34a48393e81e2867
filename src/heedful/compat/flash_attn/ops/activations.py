"""Activations. Every GELU here is the one through tanh."""

from torch import Tensor
from torch.nn import functional

__all__ = ["bias_gelu", "bias_gelu_impl", "fast_gelu_impl", "gelu_fwd", "sqrelu_fwd", "swiglu"]


def gelu_fwd(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(y + bias).to(y.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return x.relu().square().to(x.dtype)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return functional.silu(x) * y


bias_gelu_impl, fast_gelu_impl = bias_gelu, gelu_fwd
