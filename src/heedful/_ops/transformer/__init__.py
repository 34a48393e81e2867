"""Whole layers of a model, given as graphs."""
