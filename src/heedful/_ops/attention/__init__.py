"""Exact attention."""

from heedful._ops.attention.api import Window, attention, attention_weights, explain, varlen_attention

__all__ = ["Window", "attention", "attention_weights", "explain", "varlen_attention"]
