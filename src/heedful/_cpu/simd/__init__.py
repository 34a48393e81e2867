"""The language that CPU kernels are written in: Python functions over explicit vectors, pointers and records.

It is loaded only when a kernel is compiled.
"""

from heedful._cpu.simd import records as records  # it defines operands and queues, which all the others use
