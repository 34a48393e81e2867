"""A state's record of the projection that made it, which is the only one that can continue it.

A *fingerprint* has two rows: a weighted sum of each of the projection's rows, and how far rounding may have moved
that sum. So the same projection passes in any framework and dtype. A fingerprint of zeros names no projection.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import check_array, check_dtype
from heedful._core.values import checked, value_rule
from heedful._ops.linear.spec import LinearCall

_HALF_ROUNDING, _SINGLE_ROUNDING = 2.0**-8, 2.0**-20  # of the entries in bfloat16, and of a sum in float32


def fingerprint_key(feature_map: Any, projection: Any) -> str | None:
    if projection is None:
        return None
    return "favor_fingerprint" if feature_map == "favor" else "projected_relu_fingerprint"


def _column_weights(xp: Any, dim: int, **options: Any) -> Array:
    """No two are alike, so that the order of the columns counts."""
    return xp.linspace(1, 2, dim, **options)


def fingerprint_of(arrays: Arrays, projection: Array, was_half: bool) -> Array:
    """(2, features), of a projection in float32 or float64."""
    xp, rows = arrays.xp, projection.reshape(projection.shape[-2:])
    with arrays.exact_arithmetic(rows):
        terms = rows * _column_weights(xp, rows.shape[-1], dtype=rows.dtype, device=arrays.device_of(rows))
        return xp.stack([terms.sum(-1), abs(terms).sum(-1) * (_HALF_ROUNDING if was_half else _SINGLE_ROUNDING)])


@value_rule
def same_projection(arrays: Arrays, name: str, fits: Array) -> None:
    if not fits:
        raise ValueError(
            f"{name} was made with another projection; continue a state with the projection that made it, "
            "or after a redraw, compute it again from the start of the sequence"
        )


def compared(arrays: Arrays, q: Array, own: Array, key: str, state: Any) -> tuple[Array, Array | None]:
    """q, and the next state's fingerprint. Where no error can be raised, both are NaN if the state does not fit."""
    if not isinstance(state, Mapping):
        return q, own
    if key not in state:  # in a traced loop, a state must keep its keys
        return q, own if arrays.has_values(own) else None
    xp, name = arrays.xp, f"state[{key!r}]"
    given = arrays.stop_gradient(check_array(arrays, name, state[key], q))
    check_dtype(arrays, name, given, ("float32", "float64"), "float32 or float64", "do not cast a state")
    if tuple(given.shape[-2:]) != tuple(own.shape):
        raise ValueError(
            f"{name} must have shape (*batch, H, 2, {own.shape[-1]}), got {tuple(given.shape)}; "
            "continue a state with the projection that made it"
        )
    with arrays.exact_arithmetic(q):
        sums, margins = given[..., 0, :], given[..., 1, :]
        fits = ((abs(sums - own[0]) <= margins + own[1]) | (margins.sum(-1) == 0)[..., None]).all()
        fits = checked(arrays, fits, same_projection, "state", fits)
        if arrays.has_values(fits):
            return q, own
        return xp.where(fits, q, math.nan), xp.where(fits, own, math.nan)


def with_checked_projection(
    arrays: Arrays, call: LinearCall, projection: Any, state: Any
) -> tuple[LinearCall, dict[str, Array]]:
    """The call, and the entry for the state that it returns. `projection` and `state` are as the user gave them."""
    key = fingerprint_key(call.feature_map, projection)
    if key is None or (state is None and not call.with_state):
        return call, {}
    q, own = compared(arrays, call.q, fingerprint_of(arrays, call.projection, projection.itemsize == 2), key, state)
    return call._replace(q=q), {} if own is None else {key: own}


def for_each_head(arrays: Arrays, fingerprint: Array, values: Array) -> Array:
    """With the first axes of a state's `values`, so that it is indexed by beam as every other entry is."""
    with arrays.exact_arithmetic(values):
        return fingerprint + arrays.xp.zeros(
            (*values.shape[:-2], 1, 1), dtype=fingerprint.dtype, device=arrays.device_of(values)
        )


@functools.cache
def _numpy_weights(dim: int) -> Any:
    return _column_weights(np, dim, dtype=np.float32)


def certainly_fits(projection: Any, fingerprint: Any) -> bool:
    """A quick form of the comparison, for float32 NumPy arrays. It may say no to a state that fits."""
    if fingerprint.shape[-2:] != (2, len(projection)):
        return False
    sums = np.vecdot(projection, _numpy_weights(projection.shape[1]))
    return bool((abs(fingerprint[..., 0, :] - sums) <= fingerprint[..., 1, :]).all())
