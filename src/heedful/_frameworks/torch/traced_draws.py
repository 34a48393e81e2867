"""Imported only while torch.compile traces a torch.func transform, as `traced.py` is."""

import torch

from heedful._frameworks.torch.draws import draw


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def draw_in_transform(like: torch.Tensor, end: int) -> torch.Tensor:
    """An operator would hide the draw from vmap, whose `randomness` must apply to it."""
    return draw(like, end)
