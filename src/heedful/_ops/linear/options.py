"""Checking the options of linear attention, and turning them into a LinearCall."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays, in_native_order
from heedful._core.checks import (
    FLOATS,
    Shape,
    broadcasts_to,
    check_array,
    check_dtype,
    check_flag,
    check_layout,
    type_name,
    with_rank,
)
from heedful._core.inputs import accumulating, check_inputs, check_key_mask
from heedful._core.operation import Wanted
from heedful._core.qkv import lse_if
from heedful._ops.delta.options import check_decay_values
from heedful._ops.linear.fingerprints import fingerprint_key
from heedful._ops.linear.spec import FEATURE_MAPS, LinearCall

# The call's fields, and the words for them in the keys of a state, which users have saved
_STATE_PARTS = {"values": "values", "feature_sums": "totals", "feature_max": "peaks"}


def state_keys(feature_map: Any, projection: Any) -> list[str]:
    """They tell the feature map, so that a state cannot be continued with another."""
    name = "custom" if callable(feature_map) else feature_map
    prefix = "projected_relu" if name == "relu" and projection is not None else name
    return [f"{prefix}_{part}" for part in list(_STATE_PARTS.values())[: 3 if name == "favor" else 2]]


def check_feature_map(feature_map: Any) -> None:
    if not callable(feature_map) and not (isinstance(feature_map, str) and feature_map in FEATURE_MAPS):
        error = ValueError if isinstance(feature_map, str) else TypeError
        raise error(
            f"feature_map must be one of {', '.join(map(repr, FEATURE_MAPS))} or a callable, got {feature_map!r}"
        )


def _projection(arrays: Arrays, projection: Any, feature_map: Any, q: Array) -> Array:
    dim = q.shape[-1]
    if projection is None:
        if feature_map == "favor":
            raise ValueError(f"feature_map='favor' needs a projection, got None; pass random_projection(256, {dim})")
        return None
    if feature_map not in ("favor", "relu"):
        raise ValueError(
            f"projection is for the feature maps 'favor' and 'relu', got one with {feature_map!r}; "
            "pass feature_map='favor', or leave the projection out"
        )
    if isinstance(projection, np.ndarray):
        # PyTorch's compiler cannot read a NumPy dtype, and takes only native arrays in any case.
        projection = arrays.from_numpy(projection if arrays.is_compiling() else in_native_order(projection), q)
    projection = check_array(arrays, "projection", projection, q)
    check_dtype(arrays, "projection", projection, FLOATS, "floating point", "cast it first")
    if projection.ndim != 2 or projection.shape[0] == 0 or projection.shape[1] != dim:
        raise ValueError(
            f"projection must have shape (features, {dim}), as the head size is {dim}, got {tuple(projection.shape)}; "
            f"draw it with random_projection(features, {dim})"
        )
    return with_rank(accumulating(arrays, arrays.stop_gradient(projection), q), q.ndim)


def _log_decay(arrays: Arrays, log_decay: Any, q: Array) -> Array:
    log_decay, target = check_array(arrays, "log_decay", log_decay, q), tuple(q.shape[:-1])
    check_dtype(arrays, "log_decay", log_decay, FLOATS, "floating point", "cast it first")
    if not broadcasts_to(log_decay.shape, target):
        raise ValueError(
            f"log_decay must broadcast to (*batch, H, L) = {target}, got {tuple(log_decay.shape)}; "
            "it is heads-first whatever the layout, and one value per head is (H, 1)"
        )
    return with_rank(accumulating(arrays, log_decay, q), q.ndim, trailing=1)


def check_lse(return_lse: Any, feature_map: Any) -> Wanted:
    if check_flag("return_lse", return_lse) and feature_map == "identity":
        raise ValueError("return_lse needs positive weights, got feature_map='identity'; use 'favor', 'relu' or 'elu'")
    return lse_if(return_lse)


def with_linear_state(arrays: Arrays, call: LinearCall, state: Any, keys: list[str], heads: Shape) -> LinearCall:
    """`heads` are the state's first axes: (*batch, H), or for packed sequences (sequences, H)."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that return_state=True gave, got {type_name(state)}")
    fingerprint = fingerprint_key(call.feature_map, call.projection)  # a state may lack it
    if len(state) != len(keys) + (fingerprint in state) or not all([key in state for key in keys]):  # noqa: C419
        raise ValueError(
            f"state must have the keys {keys}, got {list(state)}; continue a state with the feature map that made it"
        )
    parts = {}
    for key, part, shape in zip(keys, _STATE_PARTS, call.state_shapes, strict=False):
        name = f"state[{key!r}]"
        array = check_array(arrays, name, state[key], call.q)
        check_dtype(arrays, name, array, ("float32", "float64"), "float32 or float64", "do not cast a state")
        assert shape is not None
        expected = (*heads, *shape[-2 if part == "values" else -1 :])
        if tuple(array.shape) != expected:
            raise ValueError(
                f"{name} must have shape (*batch, H, {'Dv, ' if part == 'values' else ''}features) = {expected}, got "
                f"{tuple(array.shape)}; continue a state with the batch, heads and sizes that made it"
            )
        array = accumulating(arrays, arrays.stop_gradient(array) if part == "feature_max" else array, call.q)
        parts[part] = array if part == "values" else array[..., None, :]
    return call._replace(**parts)


def _with_own_features(arrays: Arrays, call: LinearCall, feature_map: Any) -> LinearCall:
    """Apply a callable to q and k, in the caller's layout."""
    xp = arrays.xp
    # Padding may hold NaN, which would reach the gradients of the callable's own parameters.
    k = call.k if call.key_mask is None else xp.where(call.key_mask.mT, call.k, xp.zeros_like(call.k[..., :1, :1]))
    mapped = []
    for rows in call.q, k:
        given = rows.swapaxes(-2, -3) if call.heads_last else rows
        found = check_array(arrays, "feature_map's result", feature_map(given), call.q)
        check_dtype(arrays, "feature_map's result", found, FLOATS, "floating point", "cast it first")
        if found.ndim != given.ndim or found.shape[:-1] != given.shape[:-1] or found.shape[-1] == 0:
            raise ValueError(
                f"feature_map may change only the last axis, but turned {tuple(given.shape)} into {tuple(found.shape)}"
            )
        mapped.append(found.swapaxes(-2, -3) if call.heads_last else found)
    q, k = mapped
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"feature_map must give q and k as many features, got {q.shape[-1]} and {k.shape[-1]}")
    with arrays.exact_arithmetic(q):
        dtype = xp.result_type(q.dtype, k.dtype, call.v.dtype)
    q, k, v = (xp.astype(rows, dtype, copy=False) for rows in (q, k, call.v))
    log_decay = None if call.log_decay is None else accumulating(arrays, call.log_decay, q)
    return call._replace(q=q, k=k, v=v, log_decay=log_decay)


def linear_call(
    arrays: Arrays,
    q: Any,
    k: Any,
    v: Any,
    feature_map: Any = "elu",
    projection: Any = None,
    causal: Any = False,
    key_mask: Any = None,
    log_decay: Any = None,
    normalize: Any = True,
    state: Any = None,
    return_state: Any = False,
    layout: Any = "bhld",
) -> LinearCall:
    heads_last, causal = check_layout(layout), check_flag("causal", causal)
    with_state = check_flag("return_state", return_state)
    q, k, v = check_inputs(arrays, q, k, v, heads_last)
    check_feature_map(feature_map)
    if causal and q.shape[-2] != k.shape[-2]:
        raise ValueError(
            f"causal=True needs q and k of one length, got {q.shape[-2]} and {k.shape[-2]}; "
            "pass only the new tokens, with the earlier ones in `state`"
        )
    if not causal and (log_decay is not None or state is not None or with_state):
        name = "log_decay" if log_decay is not None else "state" if state is not None else "return_state"
        raise ValueError(f"{name} needs causal=True, got causal=False; without an order there is no past")
    call = LinearCall(
        q,
        k,
        v,
        log_decay=None if log_decay is None else _log_decay(arrays, log_decay, q),
        key_mask=None if key_mask is None else check_key_mask(arrays, key_mask, q, k),
        projection=_projection(arrays, projection, feature_map, q),
        feature_map="identity" if callable(feature_map) else feature_map,
        causal=causal,
        normalize=check_flag("normalize", normalize),
        with_state=with_state,
        heads_last=heads_last,
    )
    if log_decay is not None:
        call = call._replace(log_decay=check_decay_values(arrays, "log_decay", call.log_decay, call.key_mask))
    if callable(feature_map):
        call = _with_own_features(arrays, call, feature_map)
    if state is None:
        return call
    return with_linear_state(arrays, call, state, state_keys(feature_map, projection), tuple(q.shape[:-2]))
