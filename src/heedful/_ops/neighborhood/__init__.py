"""Neighborhood attention."""

from heedful._ops.neighborhood.api import PerAxis, neighborhood_attention

__all__ = ["PerAxis", "neighborhood_attention"]
