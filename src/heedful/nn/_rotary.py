"""The angles of rotary positions."""

import torch
from torch import Tensor


def cos_and_sin(positions: Tensor, dim: int, base: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Of each position's dim / 2 angles, along a new last axis."""
    # In float32, an angle at position 100,000 would be off by a hundredth of a radian. Apple's GPUs have no more.
    exact = torch.float32 if like.is_mps else torch.float64
    angles = positions[..., None] * base ** -(torch.arange(0, dim, 2, dtype=exact, device=like.device) / dim)
    dtype = torch.promote_types(like.dtype, torch.float32)
    return angles.cos().to(dtype), angles.sin().to(dtype)
