"""NATTEN's functions and modules: those of 0.21, and the unfused functions that 0.20 removed."""

from heedful.compat.natten import functional
from heedful.compat.natten._modules import NeighborhoodAttention1D, NeighborhoodAttention2D, NeighborhoodAttention3D
from heedful.compat.natten.functional import na1d, na2d, na3d, natten1dav, natten1dqkrpb, natten2dav, natten2dqkrpb

__all__ = [
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "functional",
    "na1d",
    "na2d",
    "na3d",
    "natten1dav",
    "natten1dqkrpb",
    "natten2dav",
    "natten2dqkrpb",
]
