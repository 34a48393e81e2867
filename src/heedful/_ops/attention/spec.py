"""The declaration of exact attention: the one form in which a call reaches a backend, and what comes back."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from heedful._core.arrays import Array
from heedful._core.functions.language import LONGEST_TABLE, parse
from heedful._core.operands import KERNEL_FLOATS, Input, Within, outside
from heedful._core.qkv import KeyMask, Keys, Lse, Out, Queries, Stats, Values, size_problems
from heedful._core.signature import Signature
from heedful._core.strides import ceil_div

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
_BLOCKS = Input(("heads", "query_blocks", "block_flags"), ("bool",), ("batch", "heads"), label="mask_mod")


def _table(axis: str, dtype: str, label: str, differentiable: bool = False) -> Input:
    return Input((1, 1, axis), (dtype,), differentiable=differentiable, needs=("indices",), label=label)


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
    # A score or mask function is a text and two tables: see `_core/functions/language.py`
    score_mod: str = ""
    score_floats: Annotated[Array, _table("score_floats", "float32", "score_mod", differentiable=True)] = None
    score_integers: Annotated[Array, _table("score_integers", "int64", "score_mod")] = None
    mask_mod: str = ""
    mask_floats: Annotated[Array, _table("mask_floats", "float32", "mask_mod")] = None
    mask_integers: Annotated[Array, _table("mask_integers", "int64", "mask_mod")] = None
    blocks: Annotated[Array, _BLOCKS] = None  # as in a BlockMask. The function decides in those that are not full
    block_shape: tuple[int, ...] = ()
    # The functions' b and h. A kernel's own are not the user's under vmap, or on a shard
    indices: Annotated[Array, Input(("heads", 1, 2), _INT64, ("batch", "heads"), label="a function")] = None

    @property
    def sequences(self) -> int:
        return 1 if self.q_bounds is None else self.q_bounds.shape[-1] - 1

    @property
    def scalar_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


FUNCTION_FIELDS = "score_mod score_floats score_integers mask_mod mask_floats mask_integers blocks block_shape indices"


class SoftmaxOutputs(NamedTuple):
    out: Out
    lse: Lse = None
    stats: Stats = None  # each row's largest score and sum of weights: beside huge scores, `lse` loses the sum


def softmax_problems(call: Any) -> Iterator[str]:
    yield from size_problems(call)
    if call.dropout and call.seeds is None:
        yield "dropout needs seeds, got None"


def _function_problems(name: str, text: str, tables: Sequence[Array], kind: str) -> Iterator[str]:
    if any((table is not None) != bool(text) for table in tables):
        yield f"{name} and its tables must be given together"
    elif text:
        nodes = parse(text)
        if nodes[-1].kind != kind or [node.kind for node in nodes if node.op == "score"] != ["float"] * (
            kind == "float"
        ):
            yield f"{name} must take {'a' if kind == 'float' else 'no'} score, and give a {kind}"
        for table in tables:
            yield from outside(f"the length of {name}'s tables", table.shape[-1], 1, LONGEST_TABLE)


def _has_block_shape(call: AttentionCall) -> bool:
    return len(call.block_shape) == 2 and all(1 <= size <= FARTHEST for size in call.block_shape)


def _implied_lengths(call: AttentionCall) -> dict[str, int]:
    lengths = {"sequences": call.sequences}
    if _has_block_shape(call):
        lengths["query_blocks"] = ceil_div(call.q.shape[-2], call.block_shape[0])
        lengths["block_flags"] = 2 * ceil_div(call.k.shape[-2], call.block_shape[1])
    return lengths


def _problems(call: AttentionCall) -> Iterator[str]:
    yield from softmax_problems(call)
    yield from _function_problems("score_mod", call.score_mod, (call.score_floats, call.score_integers), "float")
    yield from _function_problems("mask_mod", call.mask_mod, (call.mask_floats, call.mask_integers), "bool")
    if not bool(call.mask_mod) == (call.blocks is not None) == _has_block_shape(call):
        yield "mask_mod, blocks and a block_shape of two positive sizes must be given together"
    if call.mask_mod and call.mask is not None:
        yield "mask must be None with a mask_mod"
    if call.q_bounds is not None:
        yield from outside("the number of sequences", call.sequences, 0, FARTHEST)
        for name in "bias", "mask", "key_mask", "offsets", "q_offset", "indices":
            if getattr(call, name) is not None:
                yield f"{name} must be None for packed sequences"


SIGNATURE = Signature(AttentionCall, SoftmaxOutputs, _implied_lengths, _problems)
