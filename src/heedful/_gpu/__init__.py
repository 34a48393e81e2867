"""The GPU kernels, for PyTorch tensors. Triton is imported when the first of them runs.

A kernel takes one record, its *job*. A field that is None or a `tl.constexpr` is compiled in, so an option that a call
does not use costs it nothing. Triton 3.6 forgets what is compiled into any nested record after a record's last such
field, so a job ends with one.
"""
