"""The backends of attention over chosen keys."""

from heedful._core.arrays import Arrays
from heedful._core.operation import Native, Operation, Path
from heedful._core.signature import Takes
from heedful._ops.sparse import reference
from heedful._ops.sparse.cpu import plan
from heedful._ops.sparse.spec import SIGNATURE

_TAKES = Takes(SIGNATURE, "scales sinks scale softcap heads_last")


def _native(arrays: Arrays) -> Native | None:
    if arrays.NAME != "torch":
        return None
    from heedful._ops.sparse.native import IN_PIECES

    return IN_PIECES


SPARSE = Operation(
    name="sparse_attention",
    signature=SIGNATURE,
    reference=reference.attend,
    quadratic_reference=True,
    paths={"cpu": Path(plan.__name__, _TAKES), "xla": Path(f"{__package__}.xla", _TAKES)},
    native=_native,
)
