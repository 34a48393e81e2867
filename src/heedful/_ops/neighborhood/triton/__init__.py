"""Neighborhood attention is the softmax engine with another walk."""
