"""The softmax engine. A program *owns* one tile, of queries or of keys, and *meets* a block of the other in each step.

What it owns lies down the rows of every matrix, so the keys' gradients need no transposed weights. `walk.py` says which
blocks it meets: by `ranges.py` for exact attention, or by `neighborhood/triton/boxes.py`.
"""
