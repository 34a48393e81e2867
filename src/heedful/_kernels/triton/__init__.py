"""The GPU kernels, for PyTorch tensors. Triton is imported when the first of them runs.

A kernel takes one record, its *job*. A field that is None or a `tl.constexpr` is compiled in, so an option that a call
does not use costs it nothing.
"""
