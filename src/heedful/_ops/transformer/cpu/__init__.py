"""From a layer's graph to a program.

`schedule.py` orders the nodes into phases, and `passes.py` turns those into the steps that a kernel takes. What lies
between the products is compiled into *routines* (`loops.py`, `routines.py`). Two kernels take the steps:

- `many.py` moves a *block* of tokens into panels, with tokens along the lanes. Weights are the broadcast operand, read
  where they lie. A token's result does not depend on how many others there are.
- `few.py` serves a decoder's step, which has too few tokens to fill a vector, with features along the lanes.

`blocks.py`, `attending.py` and `experts.py` plan the stages between those. `coding.py` packs a weight.
"""
