"""The declaration of attention over chosen keys."""

from typing import Annotated, NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import KERNEL_FLOATS, Input, Within
from heedful._core.qkv import Keys, Values, size_problems
from heedful._core.signature import Signature
from heedful._ops.attention.spec import SOFTCAP_RANGE, PerHead, Scale, SoftmaxOutputs

INDEX_DTYPES = "int32", "int64"


class SparseCall(NamedTuple):
    """Every backend takes an index that is out of range for an unused place, since a traced call may be unchecked."""

    q: Annotated[Array, Input(("heads", "queries", "dim"), KERNEL_FLOATS, (), True, True, needs=("indices",))]
    k: Keys
    v: Values
    indices: Annotated[Array, Input(("kv_heads", "queries", "chosen"), INDEX_DTYPES, ("batch", "kv_heads"))]
    scales: PerHead = None  # replaces `scale`
    sinks: PerHead = None
    scale: Scale = None
    softcap: Annotated[float | None, Within(*SOFTCAP_RANGE)] = None
    heads_last: bool = False

    @property
    def scalar_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


SIGNATURE = Signature(SparseCall, SoftmaxOutputs, problems=size_problems)
