"""The softmax engine in JAX's own operations and loops, for any device, in memory linear in the length."""
