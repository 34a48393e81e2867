"""The declaration of neighborhood attention, and its rule of who sees whom."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import LIKE_FIRST, Input, outside
from heedful._core.qkv import LONGEST_SEQUENCE, KeyMask, Keys, Queries, Values
from heedful._core.signature import Signature
from heedful._ops.attention.spec import (
    AttentionCall,
    Distance,
    PerHead,
    Probability,
    Scale,
    SoftmaxOutputs,
    softmax_problems,
)


class Window(NamedTuple):
    """What a query sees along one axis."""

    length: int
    kernel: int
    dilation: int
    stride: int
    causal: int


def key_range(xp: Any, window: Window, query: Array) -> tuple[Array, Array]:
    """Each query's first and last key along the axis. It sees every `dilation`-th key between them."""
    length, kernel, dilation, stride, causal = window
    group, place = query % dilation, query // dilation
    last_place, block = (length - 1 - group) // dilation, place // stride * stride
    if causal:
        first, last = xp.clip(xp.minimum(block + stride - 1, last_place) - kernel + 1, min=0), place
    else:
        first = xp.minimum(xp.clip(block + stride // 2 - kernel // 2, min=0), last_place + 1 - kernel)
        last = first + kernel - 1
    return group + dilation * first, group + dilation * last


_EXTRA_KEYS = Input(("kv_heads", "extras", "dim"), LIKE_FIRST, differentiable=True, needs=("extra_values",))
_EXTRA_VALUES = Input(("kv_heads", "extras", "value_dim"), LIKE_FIRST, differentiable=True, needs=("extra_keys",))


class NeighborhoodCall(NamedTuple):
    """A checked call. Arrays are as in an AttentionCall, with the spatial axes flattened into N tokens."""

    q: Queries
    k: Keys
    v: Values
    rpb: Annotated[Array, Input(("heads", 1, "entries"), differentiable=True)] = None
    scales: PerHead = None
    extra_keys: Annotated[Array, _EXTRA_KEYS] = None  # for dropout, they are the keys from N on
    extra_values: Annotated[Array, _EXTRA_VALUES] = None
    key_mask: KeyMask = None
    seeds: Annotated[Array, Input(("heads", 1, 1), ("int64",), ("batch", "heads"), drawn=True, label="seed")] = None
    lengths: tuple[int, ...] = ()
    kernels: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    causal: tuple[int, ...] = ()
    scale: Scale = None
    dropout: Probability = 0.0
    first_query: Distance = None
    first_key: Distance = None
    heads_last: bool = True

    @property
    def windows(self) -> list[Window]:
        axes = zip(self.lengths, self.kernels, self.dilations, self.strides, self.causal, strict=True)
        return [Window(*axis) for axis in axes]

    @property
    def dense(self) -> AttentionCall:
        """The same call with every token seeing every other, and no extra keys."""
        return AttentionCall(**{name: getattr(self, name) for name in SHARED_FIELDS})


SHARED_FIELDS = tuple(name for name in NeighborhoodCall._fields if name in AttentionCall._fields)


def _implied_lengths(call: NeighborhoodCall) -> dict[str, int]:
    tokens, entries = math.prod(call.lengths), math.prod(2 * kernel - 1 for kernel in call.kernels)
    return {"queries": tokens, "keys": tokens, "entries": entries}


def _problems(call: NeighborhoodCall) -> Iterator[str]:
    yield from softmax_problems(call)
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


SIGNATURE = Signature(NeighborhoodCall, SoftmaxOutputs, _implied_lengths, _problems)
