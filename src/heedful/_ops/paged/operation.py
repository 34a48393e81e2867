"""Paged attention's backends, and the options that each takes."""

from heedful._core.operation import Operation, Path
from heedful._core.qkv import triton_size_refusal
from heedful._core.signature import Takes
from heedful._ops.paged import reference
from heedful._ops.paged.cpu import plan
from heedful._ops.paged.spec import SIGNATURE, PagedCall

_TAKES = Takes(SIGNATURE, "q_bounds scales sinks alibi left right scale softcap heads_last")


def _triton_size_refusal(call: PagedCall) -> str | None:
    return triton_size_refusal(call.with_contiguous_types())


PAGED = Operation(
    name="paged_attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=True,
    paths={
        "cpu": Path(plan.__name__, _TAKES),
        "triton": Path(f"{__package__}.triton.plan", _TAKES, _triton_size_refusal),
        "xla": Path(f"{__package__}.xla", _TAKES),
    },
)
