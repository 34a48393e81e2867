"""The language that CPU kernels are written in: Numba functions over explicit vectors, pointers and records.

It imports Numba, so only the process that compiles loads it.
"""

from heedful._cpu.simd import records as records  # it defines operands and queues, which all the others use
