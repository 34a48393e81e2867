"""Paged attention as exact attention over a copy of each sample's pages."""

from heedful._core.arrays import Array, Arrays, index_dtype, indices
from heedful._core.checks import with_rank
from heedful._ops.attention import reference
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.visibility import unpack
from heedful._ops.paged.spec import PagedCall, PagedOutputs


def _pick(arrays: Arrays, array: Array, *places: Array) -> Array:
    """Index the axes from the fourth last on. Those before it come from `vmap`, and broadcast with `places`."""
    outer = [
        with_rank(indices(arrays, size, array), array.ndim - 2, trailing=array.ndim - 3 - axis)
        for axis, size in enumerate(array.shape[:-4])
    ]
    return array[(*outer, *places)]


def _rows(arrays: Arrays, call: PagedCall, sample: Array, key: Array) -> list[Array]:
    """The rows of these keys of these samples in both caches, heads first. Indices out of range are clamped."""
    xp, (pages, page_size) = arrays.xp, call.k_pages.shape[-4:-2]
    page = _pick(arrays, call.page_table, sample, sample * 0, sample * 0, key // page_size)
    page = xp.clip(xp.astype(page, index_dtype(arrays)), 0, max(pages - 1, 0))
    found = [_pick(arrays, cache, page, key % page_size).swapaxes(-2, -3) for cache in (call.k_pages, call.v_pages)]
    return [xp.broadcast_to(rows, (*call.q.shape[:-3], *rows.shape[-3:])) for rows in found]


def gathered(arrays: Arrays, call: PagedCall) -> AttentionCall:
    xp, samples, capacity = arrays.xp, call.page_table.shape[-4], call.capacity
    lengths = xp.clip(xp.astype(call.key_lengths, index_dtype(arrays)), 0, capacity)
    if call.q_bounds is None:
        sample, key = indices(arrays, samples, call.q)[:, None], indices(arrays, capacity, call.q)[None]
        k, v = _rows(arrays, call, sample, key)
        return call.as_attention(k, v, key_mask=key < lengths, offsets=lengths - call.q.shape[-2])
    k_bounds = xp.cumulative_sum(lengths, axis=-4, include_initial=True).swapaxes(-1, -4)
    sequence, key, is_inside = unpack(arrays, k_bounds, indices(arrays, samples * capacity, call.q))
    k, v = _rows(arrays, call, sequence[..., 0, 0, :], xp.where(is_inside, key, 0)[..., 0, 0, :])
    k_bounds, q_bounds = xp.broadcast_arrays(k_bounds, call.q_bounds)
    return call._replace(q_bounds=q_bounds).as_attention(k, v, k_bounds=k_bounds)


def attend(arrays: Arrays, call: PagedCall) -> PagedOutputs:
    with arrays.exact_arithmetic(call.q):
        return PagedOutputs(*reference.attend(arrays, gathered(arrays, call))[:2])
