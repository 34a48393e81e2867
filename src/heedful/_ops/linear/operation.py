"""Linear attention's backends, and the options that each takes."""

from heedful._core.operation import Operation, Path
from heedful._core.qkv import triton_size_refusal
from heedful._core.signature import Takes
from heedful._ops.linear import reference
from heedful._ops.linear.cpu import plan
from heedful._ops.linear.spec import SIGNATURE

_TAKES = Takes(
    SIGNATURE,
    "log_decay values feature_sums feature_max key_mask projection feature_map causal normalize with_state heads_last",
)
LINEAR = Operation(
    name="linear_attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=False,
    paths={
        "cpu": Path(plan.__name__, _TAKES, has_tangents=True),
        "triton": Path(f"{__package__}.triton.plan", _TAKES, triton_size_refusal),
        "xla": Path(f"{__package__}.xla", _TAKES),
    },
    last_released_field="heads_last",
)
