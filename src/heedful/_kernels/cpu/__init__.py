"""Fused CPU kernels, and the runtime that compiles, caches and launches them."""
