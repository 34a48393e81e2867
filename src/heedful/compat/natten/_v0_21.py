"""The names whose arguments depend on the release, as 0.21 has them."""

from heedful.compat.natten._fused import fused_function
from heedful.compat.natten._modules import NeighborhoodAttention

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D", "na1d", "na2d", "na3d"]

na1d, na2d, na3d = map(fused_function, (1, 2, 3))


class NeighborhoodAttention1D(NeighborhoodAttention):
    na_dim = 1


class NeighborhoodAttention2D(NeighborhoodAttention):
    na_dim = 2


class NeighborhoodAttention3D(NeighborhoodAttention):
    na_dim = 3
