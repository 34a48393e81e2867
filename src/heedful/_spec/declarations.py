"""What each operation's kernels may be given: the axes and dtypes of its arrays, and the ranges of its scalars."""

import math
import sys
from collections.abc import Iterator

from heedful._spec.call import FARTHEST, LARGEST_HEAD, LONGEST_SEQUENCE, SOFTCAP_RANGE, AttentionCall
from heedful._spec.linear import FEATURE_MAPS, LinearCall
from heedful._spec.neighborhood import NeighborhoodCall
from heedful._spec.signature import KERNEL_FLOATS, LIKE_Q, Operand, Signature, outside

_FARTHEST_OFFSET = FARTHEST + FARTHEST // 2  # a ring of ranks adds each block's position to the clamped offset
_FLOAT32, _INT64, _BOOL = ("float32",), ("int64",), ("bool",)
_PER_HEAD = Operand(("heads", 1, 1), _FLOAT32, ("batch", "heads"))
_KEY_MASK = Operand((1, 1, "keys"), _BOOL)
_QKV = {
    "q": Operand(("heads", "queries", "dim"), KERNEL_FLOATS, broadcasts=()),
    "k": Operand(("kv_heads", "keys", "dim"), LIKE_Q, broadcasts=()),
    "v": Operand(("kv_heads", "keys", "value_dim"), LIKE_Q, broadcasts=()),
}
_ROW_OUTPUTS = {
    "out": Operand(("heads", "queries", "value_dim"), LIKE_Q),
    "lse": Operand(("heads", "queries", 1), _FLOAT32),
    "stats": Operand(("heads", "queries", 2), _FLOAT32),
}


def _size_problems(call: AttentionCall | LinearCall | NeighborhoodCall, largest_dim: int) -> Iterator[str]:
    (heads, queries, dim), (kv_heads, keys, value_dim) = call.q.shape[-3:], call.v.shape[-3:]
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        yield f"the number of heads in k and v must be positive and divide that in q, got {kv_heads} and {heads}"
    yield from outside("q's head size", dim, 1, largest_dim)
    yield from outside("v's head size", value_dim, 1, LARGEST_HEAD)
    yield from outside("q's length", queries, 0, LONGEST_SEQUENCE)
    yield from outside("k's length", keys, 0, LONGEST_SEQUENCE)


def _softmax_problems(call: AttentionCall | NeighborhoodCall) -> Iterator[str]:
    yield from _size_problems(call, LARGEST_HEAD)
    yield from outside("scale", call.scale, -sys.float_info.max, sys.float_info.max)
    yield from outside("dropout", call.dropout, 0, 1)
    if call.dropout and call.seeds is None:
        yield "dropout needs seeds, got None"
    yield from outside("first_query", call.first_query, 0, FARTHEST)
    yield from outside("first_key", call.first_key, 0, FARTHEST)


def _exact_problems(call: AttentionCall) -> Iterator[str]:
    yield from _softmax_problems(call)
    yield from outside("q_offset", call.q_offset, -_FARTHEST_OFFSET, _FARTHEST_OFFSET)
    yield from outside("left", call.left, 0, FARTHEST)
    yield from outside("right", call.right, 0, FARTHEST)
    yield from outside("softcap", call.softcap, *SOFTCAP_RANGE)
    if call.q_bounds is not None:
        yield from outside("the number of sequences", call.sequences, 0, FARTHEST)
        for name in "bias", "mask", "key_mask", "offsets", "q_offset":
            if getattr(call, name) is not None:
                yield f"{name} must be None for packed sequences"


EXACT_SIGNATURE = Signature(
    inputs={
        **_QKV,
        "bias": Operand(("heads", "queries", "keys"), KERNEL_FLOATS, ("batch", "heads", "queries", "keys")),
        "scales": _PER_HEAD,
        "sinks": _PER_HEAD,
        "mask": Operand(("heads", "queries", "keys"), _BOOL, ("batch", "heads", "queries", "keys")),
        "key_mask": _KEY_MASK,
        "offsets": Operand((1, 1, 1), _INT64),
        "alibi": Operand(("heads", "sequences", 1), _FLOAT32, ("batch", "heads", "sequences")),
        "seeds": Operand(("heads", "sequences", 1), _INT64, ("batch", "heads", "sequences")),
        "q_bounds": Operand((1, 1, "boundaries"), _INT64, needs=("k_bounds",)),
        "k_bounds": Operand((1, 1, "boundaries"), _INT64, needs=("q_bounds",)),
    },
    outputs=_ROW_OUTPUTS,
    implied_lengths=lambda call: {"sequences": call.sequences},
    problems=_exact_problems,
)


def _linear_problems(call: LinearCall) -> Iterator[str]:
    yield from _size_problems(call, LONGEST_SEQUENCE)  # a callable feature map may widen q and k
    yield from outside("the number of features", call.features, 1, LONGEST_SEQUENCE)
    if call.feature_map not in FEATURE_MAPS:
        yield f"feature_map must be one of {', '.join(map(repr, FEATURE_MAPS))}, got {call.feature_map!r}"
    if call.projection is None and call.feature_map == "favor":
        yield "feature_map='favor' needs a projection, got None"
    if call.projection is not None and call.feature_map not in ("favor", "relu"):
        yield f"projection must be None with feature_map={call.feature_map!r}"
    if (call.peaks is not None) != (call.values is not None and call.feature_map == "favor"):
        yield "peaks must be given with a state of feature_map='favor', and only then"
    if call.causal and call.q.shape[-2] != call.k.shape[-2]:
        yield f"causal=True needs q and k of one length, got {call.q.shape[-2]} and {call.k.shape[-2]}"
    if call.log_decay is not None and not call.causal:
        yield "log_decay needs causal=True"


_STATE_VALUES = Operand(("heads", "value_dim", "features"), _FLOAT32)
_STATE_ROW = Operand(("heads", 1, "features"), _FLOAT32)
LINEAR_SIGNATURE = Signature(
    inputs={
        **_QKV,
        "log_decay": Operand(("heads", "queries", 1), _FLOAT32, ("batch", "heads", "queries")),
        "values": _STATE_VALUES._replace(needs=("totals",)),
        "totals": _STATE_ROW._replace(needs=("values",)),
        "peaks": _STATE_ROW,
        "key_mask": _KEY_MASK,
        "projection": Operand((1, "features", "dim"), _FLOAT32),
    },
    outputs={**_ROW_OUTPUTS, "new_values": _STATE_VALUES, "new_totals": _STATE_ROW, "new_peaks": _STATE_ROW},
    implied_lengths=lambda call: {"features": call.features},
    problems=_linear_problems,
)


def _neighborhood_problems(call: NeighborhoodCall) -> Iterator[str]:
    yield from _softmax_problems(call)
    counts = {len(values) for values in (call.lengths, call.kernels, call.dilations, call.strides, call.causal)}
    if counts not in ({1}, {2}, {3}):
        yield "lengths, kernels, dilations, strides and causal must each have a value for each of one to three axes"
        return
    for axis, window in enumerate(call.windows):
        yield from outside(f"lengths[{axis}]", window.length, 1, LONGEST_SEQUENCE)
        yield from outside(f"kernels[{axis}]", window.kernel, 1, window.length)
        yield from outside(f"dilations[{axis}]", window.dilation, 1, window.length // max(window.kernel, 1))
        yield from outside(f"strides[{axis}]", window.stride, 1, window.kernel)
        yield from outside(f"causal[{axis}]", window.causal, 0, 1)


def _neighborhood_lengths(call: NeighborhoodCall) -> dict[str, int]:
    tokens, entries = math.prod(call.lengths), math.prod(2 * kernel - 1 for kernel in call.kernels)
    return {"queries": tokens, "keys": tokens, "entries": entries}


NEIGHBORHOOD_SIGNATURE = Signature(
    inputs={
        **_QKV,
        "rpb": Operand(("heads", 1, "entries"), _FLOAT32),
        "scales": _PER_HEAD,
        "extra_keys": Operand(("kv_heads", "extras", "dim"), LIKE_Q, needs=("extra_values",)),
        "extra_values": Operand(("kv_heads", "extras", "value_dim"), LIKE_Q, needs=("extra_keys",)),
        "key_mask": _KEY_MASK,
        "seeds": Operand(("heads", 1, 1), _INT64, ("batch", "heads")),
    },
    outputs=_ROW_OUTPUTS,
    implied_lengths=_neighborhood_lengths,
    problems=_neighborhood_problems,
)
