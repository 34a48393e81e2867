"""PyTorch's `scaled_dot_product_attention`, on heedful."""

from heedful._ops.sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
