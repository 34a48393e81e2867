"""Neighborhood attention on the engine of exact attention.

Dilation splits a map into *lattices* that never meet, each with plain sliding windows. A chunk is a *box* of a
lattice's queries, long on the first axis and narrow on the others, and its keys are the box's *halo*. Both are taken
in row-major order. So a tile is a small slice of the box, the part of the halo that it can reach is one range, and
blocks, tiles, the softmax and all the products are exact attention's own. Every map has three axes here; those that
it lacks have length one.
"""
