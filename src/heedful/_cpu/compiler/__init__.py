"""From Python to machine code. Only this package touches Numba, and only the process that compiles loads it."""
