"""What the softmax kernels are told, and the records that they pass around."""

from typing import Any, NamedTuple

import triton.language as tl

from heedful._gpu.operands import Columns, Lanes

WHOLE, EDGE, EXTRA = map(tl.constexpr, range(3))  # blocks that need no hiding, those that do, and the extra keys


class AttentionJob(NamedTuple):
    q: Any  # Operands, or None
    k: Any
    v: Any

    kv_heads: int
    q_length: int
    k_length: int
    sequences: int
    q_offset: int | None
    left: int | None
    right: int | None
    scale: float
    softcap: float | None
    score_unit: float  # what a score must still be multiplied by: the scale, while it can wait, or else one
    drop_below: int | None  # the hash's threshold, less 2**31
    keep_scale: float
    first_query: int | None
    first_key: int | None
    group: tl.constexpr  # query heads for each key head
    dim: Columns
    value_dim: Columns
    parts: tl.constexpr  # programs that share a tile, each with one part of its columns
    scales_late: tl.constexpr
    precision: tl.constexpr

    bias: Any = None
    scales: Any = None
    sinks: Any = None
    mask: Any = None
    key_mask: Any = None
    offsets: Any = None
    alibi: Any = None
    seeds: Any = None
    q_bounds: Any = None
    k_bounds: Any = None

    own: tl.constexpr = None  # the Tiling's
    other: tl.constexpr = None
    tiles: int = 0  # for each sample and key head
    splits: int | None = None  # of the keys
    first_phase: tl.constexpr = WHOLE
    last_phase: tl.constexpr = EDGE

    axes: Any = None  # of a neighborhood, the last first
    rpb: Any = None
    extra_keys: Any = None
    extra_values: Any = None
    extra_count: int | None = None

    pages: Any = None  # then k and v are the first page, and `k_length` is the most that a sample can have

    out: Any = None
    lse: Any = None
    stats: Any = None  # each query's largest score and the inverse of its sum of weights, which is 0 if it saw no key
    partial_sums: Any = None  # for each head and split
    partial_stats: Any = None
    d_out: Any = None
    d_lse: Any = None
    deltas: Any = None
    d_q: Any = None
    d_k: Any = None
    d_v: Any = None
    d_bias: Any = None
    d_rpb: Any = None
    d_scales: Any = None
    d_sinks: Any = None
    shares_bias: tl.constexpr = None  # several weights add to one element of `d_bias`


class Pages(NamedTuple):
    """A paged cache."""

    table: Any  # Operands, with a row for each sequence
    lengths: Any
    size: tl.constexpr
    total: int
    k_stride: int  # from page to page
    v_stride: int


class Problem(NamedTuple):
    """One key head of one sequence, and this program's share of it."""

    sample: tl.tensor
    head: tl.tensor
    sequence: tl.tensor
    tile: tl.tensor
    split: tl.tensor
    part: tl.tensor
    q_start: tl.tensor
    q_length: tl.tensor
    k_start: tl.tensor
    k_length: tl.tensor
    offset: tl.tensor  # of the first query among the keys
    lowest: tl.tensor  # query i sees the keys from i + lowest to i + highest
    highest: tl.tensor


class Walk(NamedTuple):
    first: tl.tensor  # the range of the other side that the tile can reach
    end: tl.tensor
    first_whole: tl.tensor  # the first block in which nothing is hidden
    whole_steps: tl.tensor
    edge_steps: tl.tensor


class Block(NamedTuple):
    """What a tile meets in one step."""

    lanes: Lanes
    visible: tl.tensor
    entries: tl.tensor  # of each pair in `rpb`


class Softmax(NamedTuple):
    row_max: tl.tensor
    row_sum: tl.tensor
    sums: tl.tensor
