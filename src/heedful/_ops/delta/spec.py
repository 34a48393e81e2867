"""The declaration of the delta rule."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import KERNEL_FLOATS, LIKE_FIRST, Input, Output, outside
from heedful._core.qkv import LONGEST_SEQUENCE
from heedful._core.signature import Signature
from heedful._ops.attention.spec import Scale

NORM_EPSILON = 1e-6
_SHARED, _STATE = ("batch", "heads", "tokens"), ("heads", "state_rows", "value_dim")
_PER_TOKEN = Input(("heads", "tokens", 1), KERNEL_FLOATS, _SHARED, differentiable=True)


class DeltaCall(NamedTuple):
    """A checked call. The state has `dim` rows for each packed sequence."""

    q: Annotated[Array, Input(("key_heads", "tokens", "dim"), KERNEL_FLOATS, (), main=True, differentiable=True)]
    k: Annotated[Array, Input(("key_heads", "tokens", "dim"), LIKE_FIRST, (), main=True, differentiable=True)]
    v: Annotated[Array, Input(("heads", "tokens", "value_dim"), LIKE_FIRST, (), main=True, differentiable=True)]
    beta: Annotated[Array, _PER_TOKEN] = None  # None: 1
    log_decay: Annotated[Array, _PER_TOKEN] = None
    channel_log_decay: Annotated[
        Array, Input(("heads", "tokens", "dim"), KERNEL_FLOATS, _SHARED, differentiable=True)
    ] = None
    state: Annotated[Array, Input(_STATE, differentiable=True)] = None
    key_mask: Annotated[Array, Input((1, 1, "tokens"), ("bool",))] = None
    bounds: Annotated[Array, Input((1, 1, "boundaries"), ("int64",), label="cu_seqlens")] = None
    scale: Scale = None
    normalize_qk: bool = False
    erases: bool = True  # if not, a token only adds beta k v' to the state, which is gated linear attention
    with_state: bool = False
    heads_last: bool = False

    @property
    def sequences(self) -> int:
        return 1 if self.bounds is None else self.bounds.shape[-1] - 1

    @property
    def scalar_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


class DeltaOutputs(NamedTuple):
    out: Annotated[
        Array, Output(("heads", "tokens", "value_dim"), LIKE_FIRST, main=True, differentiable=True, saved=True)
    ]
    new_state: Annotated[Array, Output(_STATE, differentiable=True, exists=lambda call: call.with_state)] = None


def _problems(call: DeltaCall) -> Iterator[str]:
    (key_heads, tokens, dim), heads = call.q.shape[-3:], call.v.shape[-3]
    if heads == 0 or key_heads == 0 or heads % key_heads:
        yield f"the number of heads in q and k must be positive and divide that in v, got {key_heads} and {heads}"
    yield from outside("q's head size", dim, 1, LONGEST_SEQUENCE)
    yield from outside("v's head size", call.v.shape[-1], 1, LONGEST_SEQUENCE)  # other operations add columns
    yield from outside("the length", tokens, 0, LONGEST_SEQUENCE)
    yield from outside("the number of sequences", call.sequences, 0, LONGEST_SEQUENCE)


SIGNATURE = Signature(
    DeltaCall, DeltaOutputs, lambda call: {"state_rows": call.sequences * call.q.shape[-1]}, _problems
)
