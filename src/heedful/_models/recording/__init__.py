"""Learning what a module computes, by running its own code once on tensors that have no values.

The result is a graph for the kernels, and a guard over all that the code read. Code that mixes tokens in any way but
a known block, branches on a value or has a side effect raises `Unrecordable`, before it has changed anything.
"""
