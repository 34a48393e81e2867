"""flash-attn's fused layers, in PyTorch's own operations."""
