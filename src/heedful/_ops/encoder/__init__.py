"""Linear layers and whole encoder layers, for `accelerate`. Only its models call these kernels."""
