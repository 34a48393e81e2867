"""heedful's own backends for exact attention, and the options that each takes."""

from typing import Any

from heedful._core.operation import Operation, Path
from heedful._core.qkv import triton_size_refusal
from heedful._core.signature import Takes
from heedful._ops.attention import reference
from heedful._ops.attention.cpu import plan
from heedful._ops.attention.options import seeds_for
from heedful._ops.attention.spec import FUNCTION_FIELDS, SIGNATURE, AttentionCall

_TILED_OPTIONS = (
    "bias scales sinks mask key_mask offsets alibi seeds q_bounds k_bounds "
    "q_offset left right scale softcap dropout first_query first_key heads_last"
)
_WITH_FUNCTIONS = Takes(SIGNATURE, f"{_TILED_OPTIONS} {FUNCTION_FIELDS}")


def with_seeds(framework: Any, call: AttentionCall) -> AttentionCall:
    """Draw a seed if dropout needs one and the caller gave none."""
    if call.dropout and call.seeds is None:
        return call._replace(seeds=seeds_for(framework, framework.random_seed(call.q), call))
    return call


OWN_PATHS = Operation(
    name="attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=True,
    paths={
        "cpu": Path(plan.__name__, _WITH_FUNCTIONS, has_tangents=True, has_hessian=True),
        "triton": Path(f"{__package__}.triton.plan", Takes(SIGNATURE, _TILED_OPTIONS), triton_size_refusal),
        "xla": Path(f"{__package__}.xla.passes", _WITH_FUNCTIONS),
    },
    with_draws=with_seeds,
    last_released_field="heads_last",
)
