"""The language that CPU kernels are written in: Numba functions over explicit vectors, pointers and records.

All LLVM IR is built in this package. It imports Numba, so it is loaded only when a kernel has to be compiled.
"""
