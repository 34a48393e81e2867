"""The declaration of exact attention: the one form in which a call reaches a backend, and what comes back."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import KERNEL_FLOATS, Input, Within, outside
from heedful._core.qkv import KeyMask, Keys, Lse, Out, Queries, Stats, Values, size_problems
from heedful._core.signature import Signature

FARTHEST = 2**60  # offsets and window sides are clamped to this, so that their sums fit in 64 bits
FARTHEST_IN_32_BITS = 2**29
SOFTCAP_RANGE = 1e-37, 1e37  # the cap and its inverse are both normal float32 numbers
_FARTHEST_OFFSET = FARTHEST + FARTHEST // 2  # a ring of ranks adds each block's position to the clamped offset
_PAIRS, _PER_SEQUENCE, _BOUNDS = ("heads", "queries", "keys"), ("heads", "sequences", 1), (1, 1, "boundaries")
_ANY_AXIS, _INT64 = ("batch", *_PAIRS), ("int64",)

PerHead = Annotated[Array, Input(("heads", 1, 1), broadcasts=("batch", "heads"), differentiable=True)]
Distance = Annotated[int | None, Within(0, FARTHEST)]
Scale = Annotated[float | None, Within(-sys.float_info.max, sys.float_info.max)]
Probability = Annotated[float, Within(0, 1)]


class AttentionCall(NamedTuple):
    """A checked call. In a framework without int64, the seeds are uint32 and the other integers int32.

    A new option goes at the end. Only the reference gets it, until a fast path adds it to what it `Takes`.
    """

    q: Queries
    k: Keys
    v: Values
    bias: Annotated[Array, Input(_PAIRS, KERNEL_FLOATS, _ANY_AXIS, differentiable=True, too_large_to_copy=True)] = None
    scales: PerHead = None  # replaces `scale`
    sinks: PerHead = None
    mask: Annotated[Array, Input(_PAIRS, ("bool",), _ANY_AXIS)] = None
    key_mask: KeyMask = None
    offsets: Annotated[Array, Input((1, 1, 1), _INT64)] = None  # replaces `q_offset`
    alibi: Annotated[Array, Input(_PER_SEQUENCE, broadcasts=("batch", "heads", "sequences"))] = None
    # 32-bit values
    seeds: Annotated[Array, Input(_PER_SEQUENCE, _INT64, ("batch", "heads", "sequences"), drawn=True, label="seed")] = (
        None
    )
    # Without them, one sequence has all the rows
    q_bounds: Annotated[Array, Input(_BOUNDS, _INT64, needs=("k_bounds",), label="packed sequences")] = None
    k_bounds: Annotated[Array, Input(_BOUNDS, _INT64, needs=("q_bounds",), label="packed sequences")] = None
    q_offset: Annotated[int | None, Within(-_FARTHEST_OFFSET, _FARTHEST_OFFSET)] = None  # None: a sequence's Lk - Lq
    left: Distance = None  # the window; causality is `right = 0`
    right: Distance = None
    scale: Scale = None  # None: D ** -0.5
    softcap: Annotated[float | None, Within(*SOFTCAP_RANGE)] = None
    dropout: Probability = 0.0
    first_query: Distance = None  # for dropout, where these queries and keys stand in a longer sequence
    first_key: Distance = None
    heads_last: bool = False  # results lie in memory as (*batch, length, heads, dim)

    @property
    def sequences(self) -> int:
        return 1 if self.q_bounds is None else self.q_bounds.shape[-1] - 1

    @property
    def scalar_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


class SoftmaxOutputs(NamedTuple):
    out: Out
    lse: Lse = None
    stats: Stats = None  # each row's largest score and sum of weights: beside huge scores, `lse` loses the sum


def softmax_problems(call: Any) -> Iterator[str]:
    yield from size_problems(call)
    if call.dropout and call.seeds is None:
        yield "dropout needs seeds, got None"


def _problems(call: AttentionCall) -> Iterator[str]:
    yield from softmax_problems(call)
    if call.q_bounds is not None:
        yield from outside("the number of sequences", call.sequences, 0, FARTHEST)
        for name in "bias", "mask", "key_mask", "offsets", "q_offset":
            if getattr(call, name) is not None:
                yield f"{name} must be None for packed sequences"


SIGNATURE = Signature(AttentionCall, SoftmaxOutputs, lambda call: {"sequences": call.sequences}, _problems)
