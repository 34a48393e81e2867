"""The backends that scale rows to unit length."""

from heedful._core.operation import Operation, Path
from heedful._core.signature import Takes
from heedful._ops.cosine import reference
from heedful._ops.cosine.cpu import plan
from heedful._ops.cosine.spec import SIGNATURE

_TAKES = Takes(SIGNATURE, "heads_last")
UNIT_ROWS = Operation(
    name="unit_rows",
    signature=SIGNATURE,
    reference=reference.unit_rows,
    quadratic_reference=False,
    paths={"cpu": Path(plan.__name__, _TAKES), "xla": Path(f"{__package__}.xla", _TAKES)},
)
