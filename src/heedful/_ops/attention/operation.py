"""Exact attention: heedful's own paths, and each framework's kernel, which builds on those."""

import dataclasses

from heedful._core.arrays import Arrays
from heedful._core.operation import Native, Operation, Path
from heedful._ops.attention.cpu.int8 import plan as int8_plan
from heedful._ops.attention.paths import OWN_PATHS


def _native(arrays: Arrays) -> Native | None:
    """Each imports its framework."""
    if arrays.NAME == "torch":
        from heedful._ops.attention.native.preference import SDPA_KERNEL

        return SDPA_KERNEL
    if arrays.NAME == "jax":
        from heedful._ops.attention.native.in_jax import CUDNN_KERNEL

        return CUDNN_KERNEL
    return None


EXACT: Operation = dataclasses.replace(OWN_PATHS, native=_native)
# JAX learns the device only later, and on any but the CPU this then runs at full precision.
INT8: Operation = dataclasses.replace(
    OWN_PATHS,
    name="int8_attention",
    paths={"cpu": Path(int8_plan.__name__, EXACT.paths["cpu"].takes), "xla": EXACT.paths["xla"]},
    last_released_field=None,
)
