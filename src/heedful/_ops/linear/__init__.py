"""Linear attention."""

from heedful._ops.linear.api import FeatureMap, linear_attention, random_projection

__all__ = ["FeatureMap", "linear_attention", "random_projection"]
