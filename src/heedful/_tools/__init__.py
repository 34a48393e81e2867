"""The commands, the benchmark, the profiler and the self-check."""
