"""Whole Transformer layers, for `accelerate`."""
