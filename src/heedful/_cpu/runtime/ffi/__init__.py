"""The CPU kernels as targets of XLA's foreign function interface. A call never enters Python.

`targets.py` is the host's side. `handler.py` is what XLA calls, and `abi.py` has the structures of XLA's `c_api.h`.
"""
