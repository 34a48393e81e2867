"""heedful in Flax: an `attention_fn` for its own layers, and NNX layers."""

from heedful.flax._attention_fn import attention_fn
from heedful.flax._delta import DeltaAttention
from heedful.flax._layers import Attention, CosineAttention, NeighborhoodAttention
from heedful.flax._performer import PerformerAttention

__all__ = [
    "Attention",
    "CosineAttention",
    "DeltaAttention",
    "NeighborhoodAttention",
    "PerformerAttention",
    "attention_fn",
]
