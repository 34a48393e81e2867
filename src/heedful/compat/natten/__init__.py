"""NATTEN's functions and modules: those of 0.21, and those that it has removed."""

from heedful.compat.natten import context, functional
from heedful.compat.natten._modules import NeighborhoodAttention1D, NeighborhoodAttention2D, NeighborhoodAttention3D
from heedful.compat.natten.context import *  # noqa: F403
from heedful.compat.natten.functional import *  # noqa: F403

__all__ = [
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "functional",
    *context.__all__,
    *functional.__all__,
]
