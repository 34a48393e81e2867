"""Exact attention over a paged cache."""

from heedful._ops.paged.api import paged_attention

__all__ = ["paged_attention"]
