"""What the attention kernels are told.

A *problem* is one sequence's key/value head with all the query heads that use it. Its *rows* are the
(query, head) pairs, query first, so grouped heads share every read of the keys. PANEL rows make a *tile*,
and `chunk_tiles` tiles make a *chunk*, which shares one pass over the keys, a *block* at a time.
"""

from typing import NamedTuple

from heedful._kernels.cpu.jobs import ABSENT, Numbers, Operand

BLOCK_KEYS = 96  # a multiple of every LANES; its scores and a tile's queries fit in the first-level cache


class AttentionJob(NamedTuple):
    # The arrays of an AttentionCall, in its order
    q: Operand
    k: Operand
    v: Operand
    bias: Operand
    scales: Operand
    sinks: Operand
    mask: Operand
    key_mask: Operand
    offsets: Operand
    alibi: Operand
    seeds: Operand
    q_bounds: Operand
    k_bounds: Operand

    batch_shape: Numbers  # innermost first
    batch_axes: int
    sequences: int
    kv_heads: int
    group: int  # query heads for each key/value head
    q_length: int
    k_length: int
    dim: int
    value_dim: int
    align_ends: bool  # the offset is Lk - Lq, not `q_offset`
    q_offset: int
    left: int
    right: int
    scale: float
    softcap: float  # 0: none
    drop_below: int
    keep_scale: float
    first_query: int
    first_key: int

    out: Operand
    stats: Operand  # each row's largest score and sum of weights; their `lse` alone loses the sum beside huge scores
    chunk_tiles: int
    chunks: int

    # Forward and decoding. With splits > 1, items share out a chunk's keys and leave partial results.
    lse: Operand = ABSENT
    splits: int = 1
    partials: Operand = ABSENT  # (items, rows of a tile, padded value_dim + 2)
    arrivals: Operand = ABSENT  # per tile, how many of its splits have finished

    # Backward; `backward.py` explains the schedule
    d_out: Operand = ABSENT
    d_lse: Operand = ABSENT
    d_q: Operand = ABSENT
    d_k: Operand = ABSENT
    d_v: Operand = ABSENT
    d_bias: Operand = ABSENT
    d_scales: Operand = ABSENT  # one term per row, as is d_sinks
    d_sinks: Operand = ABSENT
    problem_order: Numbers = Numbers()
    bias_group_size: int = 1
    parts: int = 1
    rotation: int = 0
    first_chunk: int = 0
    end_chunk: int = 0

    # Neighborhoods; `neighborhood/plan.py` explains the schedule. The first three have rows for each part
    d_rpb: Operand = ABSENT
    d_extra_k: Operand = ABSENT
    d_extra_v: Operand = ABSENT
    rpb: Operand = ABSENT
    extra_k: Operand = ABSENT
    extra_v: Operand = ABSENT
    entries: int = 0  # in one head's rpb
    extra_count: int = 0
    axes: Numbers = Numbers()  # three Axis records
    axis_count: int = 0
    tile_rows: int = 0
    band: int = 0
    phases: int = 1
    phase: int = 0
