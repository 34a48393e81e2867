"""The operations in JAX's own operations and loops, for any device, in memory that is linear in the length.

Each module has `forward` and `backward`, which take and give what the CPU kernels do.
"""
