"""Checking the arguments of paged attention, and turning them into a PagedCall."""

from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import FLOATS, INTEGERS, check_array, check_dtype, with_rank
from heedful._core.qkv import LARGEST_HEAD, LONGEST_SEQUENCE
from heedful._core.values import checked, value_rule
from heedful._ops.attention.options import as_indices, check_boundaries, window_sides, with_score_options
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.paged.spec import INDEX_DTYPES, SHARED_FIELDS, PagedCall


def _shape_problem(q: Array, k: Array, v: Array, is_packed: bool) -> str | None:
    if q.ndim != (3 if is_packed else 4):
        return "q must be (B, Lq, H, D), or (total, H, D) with cu_seqlens_q"
    if k.ndim != 4 or v.ndim != 4 or k.shape[:3] != v.shape[:3]:
        return "k_pages and v_pages must be (pages, page_size, Hkv, D), and differ only in D"
    if q.shape[-1] != k.shape[-1]:
        return "q and k_pages must have the same head size"
    if k.shape[2] == 0 or q.shape[-2] == 0 or q.shape[-2] % k.shape[2]:
        return "the number of heads in k_pages and v_pages must be positive and divide that in q"
    if not (1 <= q.shape[-1] <= LARGEST_HEAD and 1 <= v.shape[-1] <= LARGEST_HEAD):
        return f"head sizes must be from 1 to {LARGEST_HEAD}"
    if not 1 <= k.shape[1] <= LONGEST_SEQUENCE or q.shape[-3] > LONGEST_SEQUENCE:
        return f"the page size must be positive, and it and q's length at most {LONGEST_SEQUENCE}"
    return None


def _constant(arrays: Arrays, name: str, value: Any) -> Any:
    if not arrays.is_array(value):
        return value
    return arrays.refuse_gradient(value, f"paged_attention has no gradients, but {name} requires one; detach it")


def _check_inputs(arrays: Arrays, q: Any, k: Any, v: Any, is_packed: bool) -> tuple[Array, Array, Array]:
    q, k, v = arrays.adopt("q", q), check_array(arrays, "k_pages", k, q), check_array(arrays, "v_pages", v, q)
    check_dtype(arrays, "q", q, FLOATS, "float32, bfloat16, float16 or float64", "cast it first")
    if q.dtype != k.dtype:  # autocast may bring q to the pages' dtype. Casting those would copy the whole cache
        q = arrays.autocast(q, q, q)[0]
    if not q.dtype == k.dtype == v.dtype:
        names = ", ".join(arrays.dtype_name(array) for array in (q, k, v))
        raise TypeError(f"q, k_pages and v_pages must have the same dtype, got {names}; cast q to the cache's")
    if problem := _shape_problem(q, k, v, is_packed):
        raise ValueError(f"{problem}, got q {tuple(q.shape)}, k_pages {tuple(k.shape)} and v_pages {tuple(v.shape)}")
    return _constant(arrays, "q", q), _constant(arrays, "k_pages", k), _constant(arrays, "v_pages", v)


def _per_sample(arrays: Arrays, name: str, value: Any, q: Array, samples: int, rank: int) -> Array:
    array = check_array(arrays, name, value, q)
    check_dtype(arrays, name, array, INTEGERS, "an array of integers", "cast it first")
    if array.ndim != rank or array.shape[0] != samples:
        axes = "(B,)" if rank == 1 else "(B, most pages)"
        raise ValueError(f"{name} must have shape {axes} with B = {samples} samples, got {tuple(array.shape)}")
    return array if arrays.dtype_name(array) in INDEX_DTYPES else as_indices(arrays, array)


def check_values(table: Any, lengths: Any, pages: int, page_size: int) -> int:
    """For NumPy arrays. Gives the longest length."""
    listed, room = lengths.tolist() or [0], min(table.shape[1] * page_size, LONGEST_SEQUENCE)
    longest = max(listed)
    if min(listed) < 0 or longest > room:
        sample = next(index for index, length in enumerate(listed) if not 0 <= length <= room)
        raise ValueError(
            f"key_lengths must be from 0 to {room}, what page_table's {table.shape[1]} pages of {page_size} hold, "
            f"got {listed[sample]} for sample {sample}"
        )
    reached = table[:, : (longest + page_size - 1) // page_size]
    is_outside = (reached < 0) | (reached >= pages)
    if np.count_nonzero(is_outside):
        is_outside &= np.arange(0, longest, page_size) < lengths[:, None]  # the others are never read
        for sample, entry in zip(*np.nonzero(is_outside), strict=True):
            raise ValueError(
                f"page_table must hold indices of the cache's {pages} pages, got {table[sample, entry]} at "
                f"[{sample}, {entry}], within that sample's {listed[sample]} keys"
            )
    return longest


@value_rule
def pages_in_range(arrays: Arrays, name: str, table: Array, lengths: Array, pages: int, page_size: int) -> None:
    check_values(arrays.to_numpy(table), arrays.to_numpy(lengths), pages, page_size)


@value_rule
def from_zero_to(arrays: Arrays, demand: str, values: Array, highest: int) -> None:
    """For the stand-ins' caches. The demand names the argument, and has a place for `highest`."""
    if ((values < 0) | (values > highest)).any():
        raise ValueError(f"{demand.format(highest)}, got {values.tolist()}")


def paged_call(
    arrays: Arrays,
    q: Any,
    *,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    key_lengths: Any,
    cu_seqlens_q: Any,
    causal: Any,
    window: Any,
    scale: Any,
    softcap: Any,
    alibi: Any,
    sinks: Any,
) -> PagedCall:
    q, k_pages, v_pages = _check_inputs(arrays, q, k_pages, v_pages, is_packed=cu_seqlens_q is not None)
    bounds = None if cu_seqlens_q is None else check_boundaries(arrays, "cu_seqlens_q", cu_seqlens_q, q, q.shape[0])
    samples = q.shape[0] if bounds is None else bounds.shape[-1] - 1
    table = _per_sample(arrays, "page_table", page_table, q, samples, rank=2)
    lengths = _per_sample(arrays, "key_lengths", key_lengths, q, samples, rank=1)
    lengths = checked(arrays, lengths, pages_in_range, "page_table", table, lengths, sizes=tuple(k_pages.shape[:2]))

    left, right = window_sides(arrays, causal, window)
    call = AttentionCall(q.swapaxes(-2, -3), None, None, q_bounds=bounds, left=left, right=right, heads_last=True)
    call = with_score_options(arrays, call, scale, softcap, alibi, sinks, 0.0, None)
    call = call._replace(scales=_constant(arrays, "scale", call.scales), sinks=_constant(arrays, "sinks", call.sinks))
    shared = {name: getattr(call, name) for name in SHARED_FIELDS}
    if bounds is not None:
        shared = {name: with_rank(x, 4) if arrays.is_array(x) else x for name, x in shared.items()}
    table, lengths = table[:, None, None], with_rank(lengths, 4, trailing=3)
    return PagedCall(k_pages=k_pages, v_pages=v_pages, page_table=table, key_lengths=lengths, **shared)
