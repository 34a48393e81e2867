"""The host's side of attention: allocate the results, cut the work into items, and launch the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob, padded
from heedful._kernels.cpu.jobs import ABSENT, Memory, Numbers
from heedful._kernels.cpu.kernel import FLOPS_PER_LAUNCH, Kernel
from heedful._kernels.cpu.target import PANEL
from heedful._spec import dropout
from heedful._spec.arrays import Array
from heedful._spec.call import ARRAYS, FARTHEST, AttentionCall

FORWARD = Kernel("heedful._kernels.cpu.attention.forward", "attention_forward")
DECODE = Kernel("heedful._kernels.cpu.attention.decode", "attention_decode")
BACKWARD = Kernel("heedful._kernels.cpu.attention.backward", "attention_backward")

_DECODE_ROWS = 8  # with more, the tiled kernel's lanes are full enough to win
_SPLIT_KEYS = 12 * BLOCK_KEYS
_CHUNK_BYTES = 512 * 1024  # a chunk's tiles stay in the second-level cache
_ITEMS_PER_THREAD = 4  # enough that the threads finish close together
_UNBOUNDED = 2 * FARTHEST


class _Work(NamedTuple):
    """The size of a call. With packed sequences, `rows` and `keys` are those of the longest."""

    problems: int
    rows: int
    keys: int
    row_flops: int  # for one row's two forward products
    has_gaps: bool  # some rows may belong to no sequence, so no kernel writes their results


def _longest(bounds: Array, total: int) -> tuple[int, bool]:
    """The longest packed sequence, and whether the sequences fail to cover the rows exactly once."""
    values = np.clip(np.asarray(bounds), 0, total)
    lengths = np.diff(values)
    return int(lengths.max(initial=0)), bool(
        values[..., 0].any() or (lengths < 0).any() or (values[..., -1] < total).any()
    )


def _measure(call: AttentionCall) -> _Work:
    *batch, heads, queries, dim = call.q.shape
    kv_heads, keys, value_dim = call.v.shape[-3:]
    problems, has_gaps = math.prod(batch) * kv_heads, False
    if call.q_bounds is not None:
        (queries, q_gaps), (keys, k_gaps) = _longest(call.q_bounds, queries), _longest(call.k_bounds, keys)
        problems, has_gaps = problems * call.sequences, q_gaps or k_gaps
    seen = keys if call.left is None or call.right is None else min(keys, call.left + call.right + PANEL)
    return _Work(problems, queries * (heads // kv_heads), keys, 2 * (seen + 1) * (dim + value_dim), has_gaps)


def _job(call: AttentionCall, memory: Memory, out: Array, stats: Array, *schedule: Any, **more: Any) -> AttentionJob:
    *batch, heads, q_length, dim = call.q.shape
    kv_heads, k_length, value_dim = call.v.shape[-3:]
    describe = memory.describe
    fields = [ABSENT if array is None else describe(array) for array in call[:ARRAYS]]
    return AttentionJob(
        *fields,
        Numbers(batch[::-1]),
        len(batch),
        call.sequences,
        kv_heads,
        heads // kv_heads,
        q_length,
        k_length,
        dim,
        value_dim,
        call.q_offset is None,
        call.q_offset or 0,
        _UNBOUNDED if call.left is None else call.left,
        _UNBOUNDED if call.right is None else call.right,
        call.scalar_scale,
        call.softcap or 0.0,
        dropout.threshold(call.dropout),
        dropout.keep_scale(call.dropout),
        describe(out),
        describe(stats),
        *schedule,
        **more,
    )


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _cut_rows(rows: int, row_floats: int, least_chunks: int) -> tuple[int, int]:
    """The tiles per chunk and the number of chunks: even in size, and as large as fits the cache."""
    tiles = _ceil_div(rows, PANEL)
    if tiles <= 1:
        return 1, 1
    chunks = max(_ceil_div(tiles, max(_CHUNK_BYTES // (4 * PANEL * row_floats), 1)), least_chunks)
    chunk_tiles = _ceil_div(tiles, chunks)
    return chunk_tiles, _ceil_div(tiles, chunk_tiles)


def forward(call: AttentionCall, memory: Memory, with_lse: bool, with_stats: bool) -> tuple[Array, Array, Array]:
    """The output, `lse` of shape (*batch, H, Lq, 1), and the `stats` that `backward` needs. Unwanted ones are None."""
    work, row_shape, value_dim = _measure(call), call.q.shape[:-1], call.v.shape[-1]
    allocate = memory.zeros if work.has_gaps else memory.empty
    out = allocate((*row_shape, value_dim), memory.dtype_name(call.q), call.heads_last)
    lse = memory.empty((*row_shape, 1), "float32") if with_lse else None
    stats = allocate((*row_shape, 2), "float32") if with_stats else None
    if work.has_gaps and lse is not None:
        lse[...] = -math.inf
    if work.problems == 0 or work.rows == 0:
        return out, lse, stats

    # The backward pass must recompute the very same scores, and the decoding kernel adds in another order.
    kernel = DECODE if work.rows <= _DECODE_ROWS and not with_stats else FORWARD
    threads = memory.threads()
    wanted_items = _ITEMS_PER_THREAD * threads if threads > 1 else 1
    chunk_tiles, chunks = _cut_rows(work.rows, call.q.shape[-1] + value_dim, _ceil_div(wanted_items, work.problems))
    items, splits, partials, arrivals = work.problems * chunks, 1, None, None
    if work.keys > _SPLIT_KEYS and chunk_tiles == 1 and items < _ITEMS_PER_THREAD * wanted_items:
        splits = min(_ceil_div(work.keys, _SPLIT_KEYS), _ceil_div(_ITEMS_PER_THREAD * wanted_items, items))
        partials = memory.empty((items * splits, min(work.rows, PANEL), padded(value_dim) + 2), "float32")
        arrivals = memory.zeros((items,), "int64")
    job = _job(
        call,
        memory,
        out,
        stats,
        chunk_tiles,
        chunks,
        memory.describe(lse),
        splits,
        _ceil_div(work.keys, splits),
        memory.describe(partials),
        memory.describe(arrivals),
    )
    item_flops = padded(min(work.rows, chunk_tiles * PANEL)) * work.row_flops / splits
    kernel.launch(job, items * splits, item_flops, threads, memory)
    return out, lse, stats


def _teams(call: AttentionCall, bias_shape: Sequence[int]) -> tuple[Numbers, int]:
    """The problems, ordered so that those that add to the same bias gradient are neighbours; and how many do."""
    shape = call.k.shape[:-2]
    shared = [axis for axis, size in enumerate(shape) if bias_shape[axis] == 1 and size > 1]
    separate = [axis for axis in range(len(shape)) if axis not in shared]
    order = np.arange(math.prod(shape)).reshape(shape).transpose(separate + shared)
    return Numbers(order.ravel().tolist()), math.prod(shape[axis] for axis in shared)


def _count_parts(teams: int, work: _Work, threads: int) -> int:
    """The fewest parts that keep the threads nearly as busy as any number would."""
    most = max(min(_ceil_div(work.rows, PANEL), _ceil_div(work.keys, BLOCK_KEYS), threads), 1)
    busy = [teams * parts / _ceil_div(teams * parts, threads) for parts in range(1, most + 1)]
    return next(parts for parts, value in enumerate(busy, 1) if value >= 0.85 * max(busy))


def backward(
    call: AttentionCall,
    memory: Memory,
    out: Array,
    stats: Array,
    d_out: Array,
    d_lse: Array,
    wanted: Sequence[bool],
) -> list[Array]:
    """Gradients for q, k and v, then for those of bias, scales and sinks that are `wanted` (None for the others).

    The caller sums each to its input's shape and casts it: one that is added to more than once is float32.
    """
    work, row_shape, dtype = _measure(call), tuple(call.q.shape[:-1]), memory.dtype_name(call.q)
    d_bias, order, team_size = None, Numbers(), 1
    if wanted[0]:
        # Items that differ in their keys would meet in a bias that is constant along the keys, unless its rows differ.
        bias_shape = (*row_shape, 1) if call.bias.shape[-1] == 1 else tuple(call.bias.shape)
        written_once = bias_shape == (*row_shape, call.k.shape[-2])
        d_bias = memory.zeros(bias_shape, memory.dtype_name(call.bias) if written_once else "float32")
        order, team_size = _teams(call, bias_shape)
    teams, threads = work.problems // team_size, memory.threads()
    parts = _count_parts(teams, work, threads) if teams else 1
    row_floats = 3 * call.q.shape[-1] + 2 * call.v.shape[-1]
    chunk_tiles, chunks = _cut_rows(work.rows, row_floats, 1 if parts == 1 else _ITEMS_PER_THREAD * parts)

    allocate = memory.zeros if work.has_gaps else memory.empty
    d_q = allocate(call.q.shape, dtype if parts == 1 else "float32", call.heads_last)
    d_k = allocate(call.k.shape, dtype if chunks == 1 else "float32", call.heads_last)
    d_v = allocate(call.v.shape, dtype if chunks == 1 else "float32", call.heads_last)
    d_scales = memory.zeros((*row_shape, parts), "float32") if wanted[1] else None
    d_sinks = memory.zeros((*row_shape, 1), "float32") if wanted[2] else None
    gradients = [d_q, d_k, d_v, d_bias, d_scales, d_sinks]
    if teams == 0:
        return gradients

    arrays = zip(
        ("d_out", "d_lse", "d_q", "d_k", "d_v", "d_bias", "d_scales", "d_sinks"),
        (d_out, d_lse, *gradients),
        strict=True,
    )
    operands = {name: memory.describe(array) for name, array in arrays}
    job = _job(
        call, memory, out, stats, chunk_tiles, chunks, problem_order=order, team_size=team_size, parts=parts, **operands
    )
    chunk_flops = 2.5 * team_size * padded(min(work.rows, chunk_tiles * PANEL)) * work.row_flops / parts + 1
    chunks_per_item = min(1 + int(FLOPS_PER_LAUNCH / chunk_flops), _ceil_div(chunks, parts))
    for wave in range(parts):
        for first in range(0, chunks, chunks_per_item * parts):
            step = job._replace(wave=wave, first_chunk=first, end_chunk=min(first + chunks_per_item * parts, chunks))
            BACKWARD.launch(step, teams * parts, chunks_per_item * chunk_flops, threads, memory)
    return gradients
