"""All of a layer but its attention. `project` and `few` also serve a linear layer on its own.

A *block* of tokens is moved into panels, with tokens along the lanes, and stays so through every product, activation
and norm. Weights are the broadcast operand, read where they lie. With many tokens, an item is a block, and `finish`
does all that follows the attention. With few, an item is some of a product's rows, and each product is a stage. Both
ways add in the same order, so a token's result does not depend on how many others there are.

A decoder's step has too few tokens to fill a vector. `few` serves those, with features along the lanes.
"""
