"""The one form in which exact attention reaches a backend."""

from typing import NamedTuple

from heedful._spec.arrays import Array

LARGEST_HEAD = 1024
LONGEST_SEQUENCE = 2**30 - 1
FARTHEST = 2**60  # offsets and window sides are clamped to this, so that their sums fit in 64 bits
FARTHEST_IN_32_BITS = 2**29
SOFTCAP_RANGE = 1e-37, 1e37  # the cap and its inverse are both normal float32 numbers


class AttentionCall(NamedTuple):
    """A checked call. Every array has the axes (*batch, heads, rows, columns), of length one where it broadcasts.

    Only `q`, `k` and `v` always have the whole batch shape. One more batch axis is thus all that `vmap` needs.
    In a framework without int64, the seeds are uint32 and the other integers int32.
    """

    q: Array  # (*batch, H, Lq, D)
    k: Array  # (*batch, Hkv, Lk, D)
    v: Array  # (*batch, Hkv, Lk, Dv)
    bias: Array = None  # (*batch, H, Lq, Lk)
    scales: Array = None  # (*batch, H, 1, 1); replaces `scale`
    sinks: Array = None  # (*batch, H, 1, 1)
    mask: Array = None  # (*batch, H, Lq, Lk), bool
    key_mask: Array = None  # (*batch, 1, 1, Lk), bool
    offsets: Array = None  # (*batch, 1, 1, 1), int64; replaces `q_offset`
    alibi: Array = None  # (*batch, H, sequences, 1)
    seeds: Array = None  # (*batch, H, sequences, 1), 32-bit values in int64
    q_bounds: Array = None  # (*batch, 1, 1, sequences + 1), int64; without it, one sequence has all the rows
    k_bounds: Array = None
    q_offset: int | None = None  # None: each sequence's Lk - Lq
    left: int | None = None  # the window; causality is `right = 0`
    right: int | None = None
    scale: float | None = None  # None: D ** -0.5
    softcap: float | None = None
    dropout: float = 0.0
    first_query: int | None = None  # for dropout, where these queries and keys stand in a longer sequence
    first_key: int | None = None
    heads_last: bool = False  # results lie in memory as (*batch, length, heads, dim)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self[:ARRAYS]

    @property
    def sequences(self) -> int:
        return 1 if self.q_bounds is None else self.q_bounds.shape[-1] - 1

    @property
    def scalar_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale


DIFFERENTIABLE = AttentionCall._fields.index("mask")  # the fields before this one take gradients
ARRAYS = AttentionCall._fields.index("q_offset")
