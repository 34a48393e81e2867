"""Weights: packing them, keeping packed copies true, and the modules that multiply by them when they are not fused."""
