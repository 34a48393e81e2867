"""Attention over the keys that each query has chosen."""

from heedful._ops.sparse.api import sparse_attention

__all__ = ["sparse_attention"]
