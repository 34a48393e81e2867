"""The delta rule's backends."""

from heedful._core.arrays import Arrays
from heedful._core.operation import Native, Operation, Path
from heedful._core.signature import Takes
from heedful._ops.delta import reference
from heedful._ops.delta.cpu import plan
from heedful._ops.delta.spec import SIGNATURE

_TAKES = Takes(
    SIGNATURE, "beta log_decay channel_log_decay state key_mask bounds scale normalize_qk erases with_state heads_last"
)


def _native(arrays: Arrays) -> Native | None:
    if arrays.NAME != "torch":
        return None
    from heedful._ops.delta.native import FLA_KERNELS

    return FLA_KERNELS


DELTA = Operation(
    name="delta_attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=False,
    paths={"cpu": Path(plan.__name__, _TAKES), "xla": Path(f"{__package__}.xla", _TAKES)},
    native=_native,
)
