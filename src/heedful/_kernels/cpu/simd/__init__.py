"""The language that CPU kernels are written in: Numba functions over explicit vectors, pointers and records.

All LLVM IR is built in this package. It imports Numba, so only the process that compiles loads it.
"""
