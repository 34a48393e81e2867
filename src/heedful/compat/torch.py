"""PyTorch's `scaled_dot_product_attention` and FlexAttention, on heedful."""

from heedful._ops.sdpa import scaled_dot_product_attention
from heedful.compat._flex import create_block_mask, flex_attention

__all__ = ["create_block_mask", "flex_attention", "scaled_dot_product_attention"]
