"""The delta rule."""

from heedful._ops.delta.api import delta_attention

__all__ = ["delta_attention"]
