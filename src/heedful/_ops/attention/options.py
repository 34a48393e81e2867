"""Checking the options of exact attention, and turning them into an AttentionCall."""

import math
from typing import Any

import numpy as np

from heedful._core import dropout as hashing
from heedful._core.arrays import Array, Arrays, index_dtype
from heedful._core.checks import (
    FLOATS,
    INTEGERS,
    Shape,
    broadcasts_to,
    check_array,
    check_dtype,
    check_flag,
    check_layout,
    check_real,
    type_name,
    with_rank,
)
from heedful._core.inputs import accumulating, check_inputs, check_key_mask
from heedful._core.values import checked, value_rule
from heedful._frameworks import Framework
from heedful._ops.attention.block_masks import is_block_mask, with_block_mask
from heedful._ops.attention.functions import with_score_mod
from heedful._ops.attention.spec import FARTHEST, FARTHEST_IN_32_BITS, SOFTCAP_RANGE, AttentionCall


def _pairwise(name: str, array: Array, q: Array, keys: int) -> Array:
    """The shape rule of `mask` and `bias`."""
    shape, target = tuple(array.shape), (*q.shape[:-1], keys)
    if q.ndim > 3 and array.ndim not in (2, q.ndim):
        raise ValueError(
            f"{name} must have two axes, (Lq, Lk), or all {q.ndim} of (*batch, H, Lq, Lk) = {target}, got {shape}; "
            f"give it an axis of length one wherever it is shared, as in {name}[:, None] for one per sample"
        )
    if not broadcasts_to(shape, target):
        raise ValueError(
            f"{name} must broadcast to (*batch, H, Lq, Lk) = {target}, got {shape}; "
            "it is heads-first whatever the layout, and padding of shape (*batch, Lk) goes in key_mask"
        )
    return with_rank(array, q.ndim)


def _mask(arrays: Arrays, mask: Any, q: Array, keys: int) -> Array:
    if callable(mask):
        raise TypeError(f"mask must be {arrays.KIND} or a block mask, got a function; give it to heedful.block_mask")
    mask = check_array(arrays, "mask", mask, q)
    cure = "pass additive values as bias, or turn zeros and ones into `mask != 0`"
    check_dtype(arrays, "mask", mask, ("bool",), "bool, with True meaning attend", cure)
    return _pairwise("mask", mask, q, keys)


def _bias(arrays: Arrays, bias: Any, q: Array, keys: int) -> Array:
    bias = check_array(arrays, "bias", bias, q)
    check_dtype(arrays, "bias", bias, FLOATS, "floating point", "pass a bool array as mask")
    return _pairwise("bias", accumulating(arrays, bias, q) if arrays.dtype_name(bias) == "float64" else bias, q, keys)


def pairwise_options(arrays: Arrays, q: Array, keys: int, mask: Any, bias: Any) -> dict[str, Array]:
    return {
        "bias": None if bias is None else _bias(arrays, bias, q, keys),
        "mask": None if mask is None else _mask(arrays, mask, q, keys),
    }


def _integers(arrays: Arrays, name: str, value: Any, q: Array, axes: str, target: Shape) -> Array:
    if not hasattr(value, "shape"):
        raise TypeError(f"{name} must be an integer or an array of integers, got {type_name(value)}")
    array = check_array(arrays, name, value, q)
    check_dtype(arrays, name, array, INTEGERS, "an integer or an array of integers", "cast it first")
    if not broadcasts_to(array.shape, target):
        raise ValueError(f"{name} must broadcast to {axes} = {target}, got {tuple(array.shape)}")
    return array


def as_indices(arrays: Arrays, array: Array) -> Array:
    """In the signed dtype of indices. An unsigned value that does not fit becomes the largest that does."""
    xp, dtype = arrays.xp, index_dtype(arrays)
    signed = xp.astype(array, dtype, copy=False)
    if arrays.dtype_name(array) == ("uint64" if arrays.has_int64() else "uint32"):
        return xp.where(signed < 0, xp.iinfo(dtype).max, signed)
    return signed


def _per_head(arrays: Arrays, name: str, value: Any, q: Array, shapes: str, batch: Shape = ()) -> Array:
    array, heads = check_array(arrays, name, value, q), q.shape[-3]
    check_dtype(arrays, name, array, FLOATS, "floating point", "cast it first")
    shape = tuple(array.shape)
    if not (broadcasts_to(shape, (*batch, heads)) and (name == "scale" or shape[-1:] == (heads,))):
        raise ValueError(f"{name} must have shape {shapes} with H = {heads} query heads, got {shape}")
    return accumulating(arrays, array, q)


def _per_sequence(array: Array, call: AttentionCall) -> Array:
    """From (*batch, H), or (sequences, H) if they are packed, to (*batch, H, sequences, 1)."""
    if call.q_bounds is None:
        return with_rank(array, call.q.ndim, trailing=2)
    return with_rank(array, 2).swapaxes(0, 1)[..., None]


def _samples(call: AttentionCall) -> Shape:
    return tuple(call.q.shape[:-3]) if call.q_bounds is None else (call.sequences,)


def _alibi(arrays: Arrays, alibi: Any, call: AttentionCall) -> Array:
    batch = _samples(call)
    alibi = _per_head(arrays, "alibi", alibi, call.q, f"(H,) or {(*batch, 'H')}", batch)
    message = "alibi gets no gradient, but this one requires it; detach it, or learn the slopes in a bias"
    return _per_sequence(arrays.refuse_gradient(alibi, message), call)


def fresh_seeds(arrays: Framework, shape: Shape, seed: int | None) -> Array:
    """The values of `seeds_for`, much sooner, for an eager call on tensors on the CPU."""
    like = arrays.xp.empty(0, device="cpu")
    seed = arrays.random_seed(like).item() if seed is None else seed
    return arrays.from_numpy(hashing.spread(hashing.fold(seed), np.arange(math.prod(shape)), int).reshape(shape), like)


def seeds_for(arrays: Arrays, seed: Any, call: AttentionCall) -> Array:
    """One 32-bit value for each sample and head."""
    xp, q, (dtype, word) = arrays.xp, call.q, hashing.words_of(arrays)
    target, device = (*_samples(call), q.shape[-3]), arrays.device_of(q)
    if arrays.is_integer(seed):
        seed = int(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seed must fit in 64 bits, got {seed}")
        seed = seed - 2**64 if seed >= 2**63 else seed
        seed = xp.full((), seed if arrays.has_int64() else word(hashing.fold(seed)), dtype=dtype, device=device)
    seed = _integers(arrays, "seed", seed, q, "(*batch, H)", target)
    if seed.ndim:
        return _per_sequence(hashing.fold_array(arrays, seed), call)
    index = xp.arange(math.prod(target), dtype=dtype, device=device)
    if arrays.has_int64() and arrays.has_values(seed):  # as a Python integer, it saves twenty operations on arrays
        return _per_sequence(hashing.spread(hashing.fold(seed.item()), index, word).reshape(target), call)
    return _per_sequence(hashing.spread(hashing.fold_array(arrays, seed[None]), index, word).reshape(target), call)


def _clamped(arrays: Arrays, value: Any) -> int:
    farthest = FARTHEST if arrays.has_int64() else FARTHEST_IN_32_BITS
    return farthest if value > farthest else -farthest if value < -farthest else value


def check_window(arrays: Arrays, window: Any) -> tuple[int | None, int | None]:
    expected = "window must be a pair (left, right) of integers >= 0, with None for no bound"
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"{expected}, got {window!r}; the last n keys, the query's own included, are (n - 1, 0)")
    for side in window:
        if side is not None and not arrays.is_integer(side):
            raise TypeError(f"{expected}, got {window!r}")
        if side is not None and side < 0:
            raise ValueError(f"{expected}, got {window!r}; write None, not -1, for an open side")
    left, right = (None if side is None else _clamped(arrays, int(side)) for side in window)
    return left, right


def with_score_options(
    arrays: Arrays, call: AttentionCall, scale: Any, softcap: Any, alibi: Any, sinks: Any, dropout: Any, seed: Any
) -> AttentionCall:
    """Add the options that dense and packed calls share. A seed of None stays None: the backend draws one."""
    q, changes = call.q, {}
    if arrays.is_array(scale):
        changes["scales"] = with_rank(_per_head(arrays, "scale", scale, q, "() or (H,)"), q.ndim, trailing=2)
    elif scale is not None:
        changes["scale"] = check_real("scale", scale, f"a number or {arrays.KIND}")
    if softcap is not None:
        changes["softcap"] = check_real("softcap", softcap)
        if not SOFTCAP_RANGE[0] < changes["softcap"] < SOFTCAP_RANGE[1]:
            raise ValueError(f"softcap must be a positive float32, got {softcap}; pass None for no cap")
    if alibi is not None:
        changes["alibi"] = _alibi(arrays, alibi, call)
    if sinks is not None:
        changes["sinks"] = with_rank(_per_head(arrays, "sinks", sinks, q, "(H,)"), q.ndim, trailing=2)
    if check_real("dropout", dropout) != 0:
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability in [0, 1], got {dropout}")
        changes["dropout"] = float(dropout)
    if seed is not None:
        changes["seeds"] = seeds_for(arrays, seed, call)
        if dropout == 0:
            del changes["seeds"]
    return call._replace(**changes) if changes else call


def window_sides(arrays: Arrays, causal: Any, window: Any) -> tuple[int | None, int | None]:
    left, right = (None, None) if window is None else check_window(arrays, window)
    return left, 0 if check_flag("causal", causal) else right


def dense_call(
    arrays: Framework,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    key_mask: Any = None,
    bias: Any = None,
    causal: Any = False,
    window: Any = None,
    q_offset: Any = None,
    scale: Any = None,
    softcap: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    layout: Any = "bhld",
    score_mod: Any = None,
) -> AttentionCall:
    heads_last = check_layout(layout)
    q, k, v = check_inputs(arrays, q, k, v, heads_last)
    left, right = window_sides(arrays, causal, window)
    offsets, in_blocks = None, mask is not None and is_block_mask(mask)
    if q_offset is not None and arrays.is_integer(q_offset):
        q_offset = _clamped(arrays, int(q_offset))
    elif q_offset is not None:
        offsets = as_indices(arrays, _integers(arrays, "q_offset", q_offset, q, "(*batch,)", tuple(q.shape[:-3])))
        if not arrays.has_int64():
            offsets = arrays.xp.clip(offsets, -FARTHEST_IN_32_BITS, FARTHEST_IN_32_BITS)
        offsets, q_offset = with_rank(offsets, q.ndim, trailing=3), None
    call = AttentionCall(
        q,
        k,
        v,
        **pairwise_options(arrays, q, k.shape[-2], None if in_blocks else mask, bias),
        key_mask=None if key_mask is None else check_key_mask(arrays, key_mask, q, k),
        offsets=offsets,
        q_offset=q_offset,
        left=left,
        right=right,
        heads_last=heads_last,
    )
    if in_blocks:
        call = with_block_mask(arrays, call, mask)
    if score_mod is not None:
        call = with_score_mod(arrays, call, score_mod)
    return with_score_options(arrays, call, scale, softcap, alibi, sinks, dropout, seed)


@value_rule
def rising_boundaries(arrays: Arrays, name: str, bounds: Array, total: int) -> None:
    values, cure = bounds.tolist(), "pass 0 followed by the running sum of the lengths"
    if values[0] != 0:
        raise ValueError(f"{name} must start at 0, got {values[0]}; {cure}")
    if values != sorted(values):
        at = next(index for index in range(1, len(values)) if values[index] < values[index - 1])
        raise ValueError(f"{name} must never fall, got {values[at]} after {values[at - 1]} at index {at}; {cure}")
    if values[-1] > total:
        raise ValueError(f"{name} must end within the {total} packed rows, got {values[-1]}; {cure}")


def check_boundaries(arrays: Arrays, name: str, value: Any, q: Array, total: int) -> Array:
    bounds = check_array(arrays, name, value, q)
    check_dtype(arrays, name, bounds, INTEGERS, "an array of integers", "cast it first")
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {tuple(bounds.shape)}")
    indices = as_indices(arrays, bounds)
    return with_rank(checked(arrays, indices, rising_boundaries, name, bounds, sizes=(total,)), 3)


def packed_call(
    arrays: Arrays, q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, causal: Any, window: Any, *scores: Any
) -> AttentionCall:
    """`scores` are scale, softcap, alibi, sinks, dropout and seed."""
    for name, array in ("q", q), ("k", k), ("v", v):
        if arrays.is_array(array) and array.ndim != 3:
            raise ValueError(
                f"{name} must be packed as (total, heads, dim), got {tuple(array.shape)}; "
                "for a padded batch, call attention with a key_mask"
            )
    q, k, v = check_inputs(arrays, q, k, v, heads_last=True)
    q_bounds = check_boundaries(arrays, "cu_seqlens_q", cu_seqlens_q, q, q.shape[-2])
    if cu_seqlens_k is None and k.shape[-2] != q.shape[-2]:
        raise ValueError(f"cu_seqlens_k is needed when q and k differ in rows, got {q.shape[-2]} and {k.shape[-2]}")
    k_bounds = (
        q_bounds if cu_seqlens_k is None else check_boundaries(arrays, "cu_seqlens_k", cu_seqlens_k, q, k.shape[-2])
    )
    if k_bounds.shape != q_bounds.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must describe the same number of sequences, "
            f"got {q_bounds.shape[-1] - 1} and {k_bounds.shape[-1] - 1}"
        )
    left, right = window_sides(arrays, causal, window)
    call = AttentionCall(q, k, v, q_bounds=q_bounds, k_bounds=k_bounds, left=left, right=right, heads_last=True)
    return with_score_options(arrays, call, *scores)
