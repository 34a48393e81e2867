"""The declaration of the operation that scales each row to unit length."""

from typing import Annotated, NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import KERNEL_FLOATS, LIKE_FIRST, Input, Output
from heedful._core.signature import Signature

_AXES = "heads", "tokens", "dim"


class UnitRowsCall(NamedTuple):
    rows: Annotated[Array, Input(_AXES, KERNEL_FLOATS, (), main=True, differentiable=True)]
    heads_last: bool = False


class UnitRowsOutputs(NamedTuple):
    """A zero row stays zero, and one that is not finite becomes NaN. Both get a gradient of zero."""

    out: Annotated[Array, Output(_AXES, LIKE_FIRST, main=True, differentiable=True)]


SIGNATURE = Signature(UnitRowsCall, UnitRowsOutputs)
