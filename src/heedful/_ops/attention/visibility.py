"""Which keys each query may see, as dense arrays. The fused kernels walk the same rule as ranges."""

from typing import NamedTuple

from heedful._core.arrays import Array, Arrays, index_dtype, indices
from heedful._ops.attention.spec import FARTHEST, AttentionCall


class Places(NamedTuple):
    """Where queries (down the rows) and keys (along the columns) stand in their sequences."""

    query: Array
    key: Array
    offset: Array  # added to `query`, it gives the query's position among the keys
    sequence: Array  # each query's, or None if nothing is packed
    key_sequence: Array  # -1 outside every sequence
    is_packed_row: Array


def unpack(arrays: Arrays, bounds: Array, rows: Array) -> tuple[Array, Array, Array]:
    """For each row: its sequence, its index within it, and whether it is in one at all."""
    xp = arrays.xp
    started = xp.sum(xp.astype(bounds <= rows[:, None], index_dtype(arrays)), axis=-1)[..., None, :]
    inside = (started > 0) & (started < bounds.shape[-1])
    sequence = xp.where(inside, started - 1, xp.zeros_like(started))
    return sequence, rows - xp.take_along_axis(bounds, sequence, axis=-1), inside


def places(arrays: Arrays, call: AttentionCall) -> Places:
    xp, queries, keys = arrays.xp, call.q.shape[-2], call.k.shape[-2]
    query, key = indices(arrays, queries, call.q), indices(arrays, keys, call.q)
    if call.q_bounds is None:
        offset = keys - queries if call.q_offset is None else call.q_offset
        if call.offsets is not None:
            offset = xp.clip(call.offsets, -FARTHEST, FARTHEST) if arrays.has_int64() else call.offsets
        return Places(query[:, None], key[None, :], offset, None, None, None)

    q_sequence, query, q_inside = unpack(arrays, call.q_bounds, query)
    k_sequence, key, k_inside = unpack(arrays, call.k_bounds, key)
    surplus = xp.clip(call.k_bounds, 0, keys) - xp.clip(call.q_bounds, 0, queries)
    offset = xp.take_along_axis(xp.roll(surplus, -1, axis=-1) - surplus, q_sequence, axis=-1)
    return Places(query.mT, key, offset.mT, q_sequence.mT, xp.where(k_inside, k_sequence, -1), q_inside.mT)


def intersect(*conditions: Array) -> Array:
    """The logical and of those that are not None; None if all are."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result


def in_reach(call: AttentionCall, at: Places) -> Array:
    """What padding, packing, causality and the window allow, or None for everything."""
    return intersect(
        call.key_mask,
        None if at.sequence is None else (at.sequence == at.key_sequence) & at.is_packed_row,
        None if call.left is None else at.key >= at.query + at.offset - call.left,
        None if call.right is None else at.key <= at.query + at.offset + call.right,
    )


def without_unreachable(arrays: Arrays, reach: Array, rows: Array) -> Array:
    """Keys or values with zeros in the rows that no query can reach, which may hold NaN."""
    if reach is None:
        return rows
    return arrays.xp.where(arrays.xp.any(reach, axis=-2)[..., None], rows, arrays.xp.zeros_like(rows[..., :1, :1]))
