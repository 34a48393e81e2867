"""Checking q, k, v and the padding against each other, and bringing them to (*batch, heads, length, dim)."""

from collections.abc import Callable
from typing import Any

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import (
    FLOATS,
    INTEGERS,
    LAYOUTS,
    broadcasts_to,
    check_array,
    check_dtype,
    common_shape,
    with_rank,
)
from heedful._core.qkv import LARGEST_HEAD, LONGEST_SEQUENCE
from heedful._core.values import checked, value_rule


def _check_dtypes(arrays: Arrays, q: Array, k: Array, v: Array) -> None:
    check_dtype(arrays, "q", q, FLOATS, "float32, bfloat16, float16 or float64", "cast it first")
    if not q.dtype == k.dtype == v.dtype:
        names = ", ".join(arrays.dtype_name(array) for array in (q, k, v))
        raise TypeError(f"q, k and v must have the same dtype, got {names}; cast them to one")


def _size_problem(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> str | None:
    if k[-2] != v[-2]:
        return f"k and v must have the same length, got {k[-2]} and {v[-2]}"
    if k[-3] != v[-3]:
        return f"k and v must have the same number of heads, got {k[-3]} and {v[-3]}"
    if q[-1] != k[-1]:
        return f"q and k must have the same head size, got {q[-1]} and {k[-1]}"
    if k[-3] == 0 or q[-3] == 0 or q[-3] % k[-3]:
        return f"the number of heads in k and v must be positive and divide that in q, got {k[-3]} and {q[-3]}"
    if not (1 <= q[-1] <= LARGEST_HEAD and 1 <= v[-1] <= LARGEST_HEAD):
        return f"head sizes must be from 1 to {LARGEST_HEAD}, got {q[-1]} in q and {v[-1]} in v"
    if q[-2] > LONGEST_SEQUENCE or k[-2] > LONGEST_SEQUENCE:
        return f"lengths must be at most {LONGEST_SEQUENCE}, got {q[-2]} in q and {k[-2]} in k"
    return None


def check_inputs(
    arrays: Arrays,
    q: Array,
    k: Array,
    v: Array,
    heads_last: bool,
    size_problem: Callable[..., str | None] = _size_problem,
) -> tuple[Array, Array, Array]:
    """Views of q, k and v with heads first and one batch shape, cast as autocast asks."""
    given = arrays.autocast(arrays.adopt("q", q), check_array(arrays, "k", k, q), check_array(arrays, "v", v, q))
    q, k, v = given
    _check_dtypes(arrays, q, k, v)

    problem = "q, k and v must each have at least three axes"
    if q.ndim >= 3 and k.ndim >= 3 and v.ndim >= 3:
        if heads_last:
            q, k, v = q.swapaxes(-2, -3), k.swapaxes(-2, -3), v.swapaxes(-2, -3)
        shapes = tuple(q.shape), tuple(k.shape), tuple(v.shape)
        problem = size_problem(*shapes) or ""
        if not problem:
            if shapes[0][:-3] == shapes[1][:-3] == shapes[2][:-3]:
                return q, k, v
            batch = common_shape([shape[:-3] for shape in shapes])
            if batch is not None:
                q, k, v = (arrays.xp.broadcast_to(array, (*batch, *array.shape[-3:])) for array in (q, k, v))
                return q, k, v
            problem = "the batch axes of q, k and v must broadcast"
    listed = ", ".join(f"{name} {tuple(array.shape)}" for name, array in zip("qkv", given, strict=True))
    raise ValueError(f"{problem}: check that {listed} are laid out as {LAYOUTS['blhd' if heads_last else 'bhld']}")


@value_rule
def zeros_and_ones(arrays: Arrays, name: str, mask: Array) -> None:
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} must hold only 0 and 1, got other integers; for token ids, pass `ids != pad_id`")


def check_key_mask(arrays: Arrays, key_mask: Any, q: Array, k: Array) -> Array:
    """The padding as bools of shape (*batch, 1, 1, Lk)."""
    key_mask = check_array(arrays, "key_mask", key_mask, q)
    cure = "for zeros and ones, pass `mask != 0`; additive values go in exact attention's bias"
    check_dtype(arrays, "key_mask", key_mask, ("bool", *INTEGERS), "bool, or integers that are 0 or 1", cure)
    shape, target = tuple(key_mask.shape), (*q.shape[:-3], k.shape[-2])
    if shape[-1:] != target[-1:] or not broadcasts_to(shape, target):
        raise ValueError(
            f"key_mask must have shape (*batch, Lk) = {target}, got {shape}; one that varies by query or head is a mask"
        )
    if arrays.dtype_name(key_mask) != "bool":
        key_mask = checked(arrays, key_mask != 0, zeros_and_ones, "key_mask", key_mask)
    return with_rank(key_mask, q.ndim - 2)[..., None, None, :]


def accumulating(arrays: Arrays, array: Array, q: Array) -> Array:
    """Cast to the dtype that sums are kept in."""
    xp = arrays.xp
    wanted = xp.float64 if arrays.dtype_name(q) == "float64" else xp.float32
    return array if array.dtype == wanted else xp.astype(array, wanted)
