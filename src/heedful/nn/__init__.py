"""PyTorch layers."""

from heedful.nn._attention import Attention, CosineAttention

__all__ = ["Attention", "CosineAttention"]
