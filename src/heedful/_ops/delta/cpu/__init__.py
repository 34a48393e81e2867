"""The delta rule on the CPU."""
