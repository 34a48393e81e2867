"""Linear layers and whole transformer layers, for `accelerate`. Only its models call these kernels."""
