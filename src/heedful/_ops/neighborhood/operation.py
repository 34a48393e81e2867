"""Neighborhood attention's backends, and the options that each takes."""

from typing import Any

from heedful._core.operation import Operation, Path
from heedful._core.qkv import triton_size_refusal
from heedful._core.signature import Takes
from heedful._ops.attention.paths import with_seeds
from heedful._ops.neighborhood import reference
from heedful._ops.neighborhood.cpu import plan
from heedful._ops.neighborhood.spec import SIGNATURE, NeighborhoodCall

_TAKES = Takes(
    SIGNATURE,
    "rpb scales extra_keys extra_values key_mask seeds "
    "lengths kernels dilations strides causal scale dropout first_query first_key heads_last",
)


def _with_seeds(framework: Any, call: NeighborhoodCall) -> NeighborhoodCall:
    return call._replace(seeds=with_seeds(framework, call.dense).seeds) if call.dropout else call


NEIGHBORHOOD = Operation(
    name="neighborhood_attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=True,
    paths={
        "cpu": Path(plan.__name__, _TAKES, has_tangents=True, has_hessian=True),
        "triton": Path(f"{__package__}.triton.plan", _TAKES, triton_size_refusal),
        "xla": Path(f"{__package__}.xla", _TAKES),
    },
    with_draws=_with_seeds,
    last_released_field="heads_last",
)
