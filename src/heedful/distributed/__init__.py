"""Attention over a sequence of which each rank of a `torch.distributed` group holds a slice.

Every rank makes the same call, and runs its backward pass. The gradients are those of the sum of the ranks' losses; a
tensor that all ranks hold, such as `rpb`, gets this rank's share, as any weight does.
"""

from heedful.distributed._delta import delta_attention
from heedful.distributed._linear import linear_attention
from heedful.distributed._neighborhood import neighborhood_attention
from heedful.distributed._ring import ring_attention
from heedful.distributed._sequence import gather_sequence, split_sequence
from heedful.distributed._ulysses import ulysses_attention

__all__ = [
    "delta_attention",
    "gather_sequence",
    "linear_attention",
    "neighborhood_attention",
    "ring_attention",
    "split_sequence",
    "ulysses_attention",
]
