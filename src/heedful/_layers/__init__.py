"""What the layers compute, in any framework. `heedful.nn` and `heedful.flax` add parameters, modes and randomness."""
