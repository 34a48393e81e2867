"""The host's side of attention: from the arrays' layouts to results, work items and jobs. Plans are memoised."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.jobs import Numbers, operands, pack
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.launch import FLOPS_PER_LAUNCH, PLANS_KEPT, Launcher, Plan, Stager, launch
from heedful._kernels.cpu.layouts import Layout, Result, ceil_div, layout_key, layouts_of, result
from heedful._kernels.cpu.target import PANEL, TARGET, padded
from heedful._spec import dropout
from heedful._spec.arrays import Array
from heedful._spec.call import ARRAYS, FARTHEST, AttentionCall

FORWARD = Kernel("heedful._kernels.cpu.attention.forward", "attention_forward")
DECODE = Kernel("heedful._kernels.cpu.attention.decode", "attention_decode")
BACKWARD = Kernel("heedful._kernels.cpu.attention.backward", "attention_backward")
SINGLE_FORWARD = Kernel("heedful._kernels.cpu.attention.single", "single_forward")
SINGLE_BACKWARD = Kernel("heedful._kernels.cpu.attention.single", "single_backward")

_DECODE_ROWS = 8  # with more, the tiled kernel's lanes are full enough to win
_LEAST_SPLIT_KEYS = 512
ITEMS_PER_THREAD = 4  # enough that the threads finish close together
_UNBOUNDED = 2 * FARTHEST


class _Packing(NamedTuple):
    """What planning needs to know about the values of `cu_seqlens`."""

    queries: int  # in the longest sequence
    keys: int
    has_gaps: bool  # some rows may belong to no sequence, so that no kernel writes their results
    is_known: bool = True  # if not, `queries` is a bound and `keys` a guess


class _Work(NamedTuple):
    problems: int
    rows: int  # of the largest problem, as are the keys
    keys: int
    row_flops: int  # for one row's two forward products
    has_gaps: bool


def _packing(call: AttentionCall, memory: Launcher) -> _Packing | None:
    if call.q_bounds is None:
        return None
    if isinstance(memory, Stager):
        return _Packing(call.q.shape[-2], ceil_div(call.k.shape[-2], max(call.sequences, 1)), True, is_known=False)
    longest, has_gaps = [], False
    for bounds, total in (call.q_bounds, call.q.shape[-2]), (call.k_bounds, call.k.shape[-2]):
        values = np.clip(np.asarray(bounds), 0, total)  # unchecked when traced; the kernel clamps them as well
        lengths = np.diff(values)
        longest.append(int(lengths.max(initial=0)))
        has_gaps |= bool(values[..., 0].any() or (lengths < 0).any() or (values[..., -1] < total).any())
    return _Packing(longest[0], longest[1], has_gaps)


def _measure(call: AttentionCall, packing: _Packing | None) -> _Work:
    *batch, heads, queries, dim = call.q.shape
    kv_heads, keys, value_dim = call.v.shape[-3:]
    queries, keys, has_gaps = packing[:3] if packing else (queries, keys, False)
    seen = keys if call.left is None or call.right is None else min(keys, call.left + call.right + PANEL)
    problems = math.prod(batch) * call.sequences * kv_heads
    return _Work(problems, queries * (heads // kv_heads), keys, 2 * (seen + 1) * (dim + value_dim), has_gaps)


def _is_single(call: AttentionCall, work: _Work) -> bool:
    others = call.scales, call.sinks, call.mask, call.alibi, call.q_bounds, call.softcap
    return work.rows == 1 and all(option is None for option in others)


def job_for(call: AttentionCall, arrays: dict[str, Layout | Result | None], **schedule: Any) -> AttentionJob:
    *batch, heads, q_length, dim = call.q.shape
    kv_heads, k_length, value_dim = call.v.shape[-3:]
    named = dict(zip(call._fields[:ARRAYS], call.arrays, strict=True)) | arrays
    return AttentionJob(
        batch_shape=Numbers(batch[::-1]),
        batch_axes=len(batch),
        sequences=call.sequences,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        q_length=q_length,
        k_length=k_length,
        dim=dim,
        value_dim=value_dim,
        align_ends=call.q_offset is None,
        q_offset=call.q_offset or 0,
        left=_UNBOUNDED if call.left is None else call.left,
        right=_UNBOUNDED if call.right is None else call.right,
        scale=call.scalar_scale,
        softcap=call.softcap or 0.0,
        drop_below=dropout.threshold(call.dropout),
        keep_scale=dropout.keep_scale(call.dropout),
        first_query=call.first_query or 0,
        first_key=call.first_key or 0,
        **operands(named),
        **schedule,
    )


def _cut_rows(rows: int, row_floats: int, row_flops: float, least_chunks: int) -> tuple[int, int]:
    """The tiles per chunk and the number of chunks: even in size, and as large as fits the cache and one launch."""
    tiles = ceil_div(rows, PANEL)
    if tiles <= 1:
        return 1, 1
    most_rows = min(TARGET.shape.cache_bytes // (4 * row_floats), int(FLOPS_PER_LAUNCH / row_flops))
    chunks = max(ceil_div(tiles, max(most_rows // PANEL, 1)), least_chunks)
    chunk_tiles = ceil_div(tiles, chunks)
    return chunk_tiles, ceil_div(tiles, chunk_tiles)


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(
    raw_layouts: tuple[Any, ...],
    scalars: tuple[Any, ...],
    packing: _Packing | None,
    threads: int,
    lse: bool,
    stats: bool,
) -> Plan:
    call = AttentionCall._make((*layouts_of(raw_layouts), *scalars))
    work, rows, value_dim = _measure(call, packing), call.q.shape[:-1], call.v.shape[-1]
    wanted_items = ITEMS_PER_THREAD * threads if threads > 1 else 1
    least_chunks = ceil_div(wanted_items, max(work.problems, 1))
    chunk_tiles, chunks = _cut_rows(work.rows, call.q.shape[-1] + value_dim, work.row_flops, least_chunks)
    items, splits = work.problems * chunks if work.rows else 0, 1
    if threads > 1 and chunk_tiles == 1 and items:
        splits = max(min(work.keys // _LEAST_SPLIT_KEYS, ceil_div(ITEMS_PER_THREAD * wanted_items, items)), 1)
    if packing and not packing.is_known and splits == 1 and items:
        # Items for the longest possible sequence would nearly all be empty. With fewer, each item repeats until
        # its sequence ends.
        chunks = min(chunks, ceil_div(wanted_items, work.problems // call.sequences))
        items = work.problems * chunks
    partial_shape = items * splits, min(work.rows, PANEL), padded(value_dim) + 2
    results = {
        "out": result((*rows, value_dim), call.q.dtype, call.heads_last, work.has_gaps),
        "stats": result((*rows, 2), "float32", zeroed=work.has_gaps) if stats else None,
        "lse": result((*rows, 1), "float32")._replace(fill=-math.inf if work.has_gaps else None) if lse else None,
        "partials": result(partial_shape, "float32") if splits > 1 else None,
        "arrivals": result((items,), "int64", zeroed=True) if splits > 1 else None,
    }
    job = job_for(call, {**results}, chunk_tiles=chunk_tiles, chunks=chunks, splits=splits)
    # The backward pass must recompute the very same scores, and the decoding kernel adds in another order.
    kernel = DECODE if work.rows <= _DECODE_ROWS and not stats else FORWARD
    kernel = SINGLE_FORWARD if _is_single(call, work) else kernel
    item_flops = padded(min(work.rows, chunk_tiles * PANEL)) * work.row_flops / splits
    return Plan(kernel, list(results.values()), [pack(job)], items * splits, item_flops, threads)


def forward(call: AttentionCall, memory: Launcher, with_lse: bool, with_stats: bool) -> tuple[Array, Array, Array]:
    """The output, `lse` of shape (*batch, H, Lq, 1), and the `stats` that `backward` needs. Unwanted ones are None."""
    inputs, packing = call.arrays, _packing(call, memory)
    plan = _plan_forward(layout_key(inputs, memory), call[ARRAYS:], packing, memory.threads(), with_lse, with_stats)
    results = launch(plan, memory, inputs)
    return results[0], results[2], results[1]


def _bias_groups(call: AttentionCall, bias_shape: Sequence[int]) -> tuple[Numbers, int]:
    """The problems, ordered so that those that add to the same bias gradient are neighbours; and how many do."""
    shape = call.k.shape[:-2]
    shared = [axis for axis, size in enumerate(shape) if bias_shape[axis] == 1 and size > 1]
    separate = [axis for axis in range(len(shape)) if axis not in shared]
    order = np.arange(math.prod(shape)).reshape(shape).transpose(separate + shared)
    return Numbers(order.ravel().tolist()), math.prod(shape[axis] for axis in shared)


def _count_parts(bias_groups: int, work: _Work, threads: int) -> int:
    """The fewest parts that keep the threads nearly as busy as any number would."""
    most = max(min(ceil_div(work.rows, PANEL), ceil_div(work.keys, BLOCK_KEYS), threads), 1)
    busy = [bias_groups * parts / ceil_div(bias_groups * parts, threads) for parts in range(1, most + 1)]
    return next(parts for parts, value in enumerate(busy, 1) if value >= 0.85 * max(busy))


def _bias_gradient(call: AttentionCall) -> Result:
    rows = call.q.shape[:-1]
    # Items that differ in their keys would meet in a bias that is constant along the keys, unless its rows differ.
    shape = (*rows, 1) if call.bias.shape[-1] == 1 else call.bias.shape
    written_once = shape == (*rows, call.k.shape[-2])
    return result(shape, call.bias.dtype if written_once else "float32", zeroed=True)


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    raw_layouts: tuple[Any, ...], scalars: tuple[Any, ...], packing: _Packing | None, threads: int, *wanted: bool
) -> Plan:
    call = AttentionCall._make((*layouts_of(raw_layouts[:ARRAYS]), *scalars))
    work, rows, dtype = _measure(call, packing), call.q.shape[:-1], call.q.dtype
    d_bias = _bias_gradient(call) if wanted[0] else None
    order, bias_group_size = _bias_groups(call, d_bias.layout.shape) if d_bias else (Numbers(), 1)
    bias_groups = work.problems // bias_group_size
    parts = _count_parts(bias_groups, work, threads) if bias_groups else 1
    row_floats = 3 * call.q.shape[-1] + 2 * call.v.shape[-1]
    row_flops = 2.5 * max(bias_group_size, 1) * work.row_flops / parts
    chunk_tiles, chunks = _cut_rows(work.rows, row_floats, row_flops, 1 if parts == 1 else ITEMS_PER_THREAD * parts)
    results = {
        "d_q": result(call.q.shape, dtype if parts == 1 else "float32", call.heads_last, work.has_gaps),
        "d_k": result(call.k.shape, dtype if chunks == 1 else "float32", call.heads_last, work.has_gaps),
        "d_v": result(call.v.shape, dtype if chunks == 1 else "float32", call.heads_last, work.has_gaps),
        "d_bias": d_bias,
        "d_scales": result((*rows, parts), "float32", zeroed=True) if wanted[1] else None,
        "d_sinks": result((*rows, 1), "float32", zeroed=True) if wanted[2] else None,
    }
    saved = dict(zip(("out", "stats", "d_out", "d_lse"), layouts_of(raw_layouts[ARRAYS:]), strict=True))
    job = job_for(call, {**saved, **results}, chunk_tiles=chunk_tiles, chunks=chunks, parts=parts)
    job = job._replace(problem_order=order, bias_group_size=bias_group_size)

    chunk_flops = padded(min(work.rows, chunk_tiles * PANEL)) * row_flops + 1
    item_chunks = min(1 + int(FLOPS_PER_LAUNCH / chunk_flops), ceil_div(chunks, parts))
    jobs = [
        pack(job._replace(rotation=rotation, first_chunk=first, end_chunk=min(first + item_chunks * parts, chunks)))
        for rotation in range(parts)
        for first in range(0, chunks, item_chunks * parts)
    ]
    kernel = SINGLE_BACKWARD if _is_single(call, work) else BACKWARD
    return Plan(kernel, list(results.values()), jobs, bias_groups * parts, item_chunks * chunk_flops, threads)


def backward(call: AttentionCall, memory: Launcher, saved: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
    """Gradients for q, k and v, then for those of bias, scales and sinks that are `wanted` (None for the others).

    `saved` is out, stats, d_out and d_lse. The caller sums each gradient to its input's shape and casts it: one that
    is added to more than once is float32.
    """
    inputs = (*call.arrays, *saved)
    plan = _plan_backward(layout_key(inputs, memory), call[ARRAYS:], _packing(call, memory), memory.threads(), *wanted)
    return launch(plan, memory, inputs)
