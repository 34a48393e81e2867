"""Exact attention's backends, and the options that each takes."""

from typing import Any

from heedful._core.arrays import Arrays
from heedful._core.operation import Native, Operation, Path
from heedful._core.qkv import triton_size_refusal
from heedful._core.signature import Takes
from heedful._ops.attention import reference
from heedful._ops.attention.cpu import plan
from heedful._ops.attention.cpu.int8 import plan as int8_plan
from heedful._ops.attention.options import seeds_for
from heedful._ops.attention.spec import FUNCTION_FIELDS, SIGNATURE, AttentionCall

_TILED_OPTIONS = (
    "bias scales sinks mask key_mask offsets alibi seeds q_bounds k_bounds "
    "q_offset left right scale softcap dropout first_query first_key heads_last"
)
_WITH_FUNCTIONS = Takes(SIGNATURE, f"{_TILED_OPTIONS} {FUNCTION_FIELDS}")


def _native(arrays: Arrays) -> Native | None:
    if arrays.NAME == "torch":
        from heedful._ops.attention.native.preference import SDPA_KERNEL

        return SDPA_KERNEL
    if arrays.NAME == "jax":
        from heedful._ops.attention.native.in_jax import CUDNN_KERNEL

        return CUDNN_KERNEL
    return None


def with_seeds(framework: Any, call: AttentionCall) -> AttentionCall:
    """Draw a seed if dropout needs one and the caller gave none."""
    if call.dropout and call.seeds is None:
        return call._replace(seeds=seeds_for(framework, framework.random_seed(call.q), call))
    return call


EXACT = Operation(
    name="attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=True,
    paths={
        "cpu": Path(plan.__name__, _WITH_FUNCTIONS, has_tangents=True, has_hessian=True),
        "triton": Path(f"{__package__}.triton.plan", Takes(SIGNATURE, _TILED_OPTIONS), triton_size_refusal),
        "xla": Path(f"{__package__}.xla.passes", _WITH_FUNCTIONS),
    },
    native=_native,
    with_draws=with_seeds,
    last_released_field="heads_last",
)
# JAX learns the device only later, and on any but the CPU this then runs at full precision.
INT8 = Operation(
    name="int8_attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=True,
    paths={"cpu": Path(int8_plan.__name__, _WITH_FUNCTIONS), "xla": EXACT.paths["xla"]},
    with_draws=with_seeds,
)
