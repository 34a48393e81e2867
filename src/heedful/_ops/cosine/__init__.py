"""Attention on the cosines between queries and keys, and the operation that normalises their rows."""

from heedful._ops.cosine.api import cosine_attention

__all__ = ["cosine_attention"]
