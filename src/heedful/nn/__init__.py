"""PyTorch layers."""

from heedful.nn._attention import Attention, CosineAttention
from heedful.nn._delta import DeltaAttention
from heedful.nn._neighborhood import NeighborhoodAttention
from heedful.nn._performer import PerformerAttention

__all__ = ["Attention", "CosineAttention", "DeltaAttention", "NeighborhoodAttention", "PerformerAttention"]
