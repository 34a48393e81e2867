"""Checking the arguments of the delta rule, and turning them into a DeltaCall."""

import math
from collections.abc import Mapping
from typing import Any

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import (
    FLOATS,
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
from heedful._core.qkv import LARGEST_HEAD, LONGEST_SEQUENCE
from heedful._core.values import checked, value_rule
from heedful._ops.attention.options import check_boundaries
from heedful._ops.delta.spec import DeltaCall

STATE_KEY = "delta_values"


def check_gate(arrays: Arrays, name: str, value: Any, call: DeltaCall, channels: Shape = ()) -> Array:
    """One value for each token and head, or for each of their channels too."""
    value, target = check_array(arrays, name, value, call.q), (*call.v.shape[:-1], *channels)
    check_dtype(arrays, name, value, FLOATS, "floating point", "cast it first")
    if not broadcasts_to(value.shape, target):
        raise ValueError(
            f"{name} must broadcast to (*batch, H, L{', D' if channels else ''}) = {target}, got {tuple(value.shape)}; "
            "it is heads-first whatever the layout"
        )
    if "float64" in (arrays.dtype_name(value), arrays.dtype_name(call.q)):
        value = accumulating(arrays, value, call.q)
    value = with_rank(value, call.q.ndim, trailing=0 if channels else 1)
    return arrays.xp.broadcast_to(value, (*value.shape[:-1], *channels)) if channels else value


@value_rule
def no_growth(arrays: Arrays, name: str, decay: Array, key_mask: Array = None) -> None:
    """Padding may hold anything."""
    if math.prod(decay.shape) and not decay.max() <= 0:
        growing = decay > 0 if key_mask is None else (decay > 0) & key_mask.mT
        if growing.any():
            raise ValueError(f"{name} must be <= 0, got a positive value; pass the logarithm of a factor in [0, 1]")


def check_decay_values(arrays: Arrays, name: str, decay: Array, key_mask: Array) -> Array:
    masks = () if key_mask is None else (key_mask,)
    return checked(arrays, decay, no_growth, name, arrays.stop_gradient(decay), *masks)


def with_decays(arrays: Arrays, call: DeltaCall, log_decay: Any, channel_log_decay: Any) -> DeltaCall:
    decays = {}
    for name, value, channels in (
        ("log_decay", log_decay, ()),
        ("channel_log_decay", channel_log_decay, call.q.shape[-1:]),
    ):
        if value is not None:
            decay = check_gate(arrays, name, value, call, tuple(channels))
            decays[name] = check_decay_values(arrays, name, decay, call.key_mask)
    return call._replace(**decays)


def with_bounds(arrays: Arrays, call: DeltaCall, cu_seqlens: Any) -> DeltaCall:
    if cu_seqlens is None:
        return call
    if math.prod(call.q.shape[:-3]) != 1:
        raise ValueError(f"with cu_seqlens, the batch must be one packed row, got {tuple(call.q.shape[:-3])}")
    bounds = check_boundaries(arrays, "cu_seqlens", cu_seqlens, call.q, call.q.shape[-2])
    return call._replace(bounds=with_rank(bounds, call.q.ndim))


def state_samples(call: DeltaCall) -> Shape:
    return tuple(call.q.shape[:-3]) if call.bounds is None else (call.sequences,)


def with_state(call: DeltaCall, state: Array) -> DeltaCall:
    """From the user's form, (*samples, H, D, Dv)."""
    if call.bounds is not None:
        state = state.swapaxes(0, 1).reshape((*call.v.shape[:-2], call.sequences * state.shape[-2], state.shape[-1]))
    return call._replace(state=state)


def users_state(call: DeltaCall, state: Array) -> Array:
    if call.bounds is None:
        return state
    return state.reshape((call.v.shape[-3], call.sequences, call.q.shape[-1], call.v.shape[-1])).swapaxes(0, 1)


def state_array(state: Any) -> Any:
    """What the user's dict holds."""
    if state is None:
        return None
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that return_state=True gave, got {type_name(state)}")
    if list(state) != [STATE_KEY]:
        raise ValueError(
            f"state must have the key {STATE_KEY!r} alone, got {list(state)}; linear attention's is another kind"
        )
    if state[STATE_KEY] is None:
        raise TypeError(f"state[{STATE_KEY!r}] must be an array, got None")
    return state[STATE_KEY]


def _state(arrays: Arrays, call: DeltaCall, state: Any) -> Array:
    name, expected = (
        f"state[{STATE_KEY!r}]",
        (*state_samples(call), call.v.shape[-3], call.q.shape[-1], call.v.shape[-1]),
    )
    array = check_array(arrays, name, state, call.q)
    check_dtype(arrays, name, array, ("float32", "float64"), "float32 or float64", "do not cast a state")
    if tuple(array.shape) != expected:
        raise ValueError(
            f"{name} must have shape ({'*batch' if call.bounds is None else 'sequences'}, H, D, Dv) = {expected}, got "
            f"{tuple(array.shape)}; continue a state with the batch, heads and sizes that made it"
        )
    return accumulating(arrays, array, call.q)


def delta_call(
    arrays: Arrays,
    q: Any,
    k: Any,
    v: Any,
    beta: Any,
    log_decay: Any = None,
    channel_log_decay: Any = None,
    scale: Any = None,
    normalize_qk: Any = False,
    key_mask: Any = None,
    cu_seqlens: Any = None,
    state: Any = None,
    return_state: Any = False,
    layout: Any = "bhld",
    erases: bool = True,
) -> DeltaCall:
    heads_last = check_layout(layout)
    q, k, v = check_inputs(arrays, q, k, v, heads_last, _size_problem)
    call = DeltaCall(
        q,
        k,
        v,
        key_mask=None if key_mask is None else check_key_mask(arrays, key_mask, q, k),
        scale=None if scale is None else check_real("scale", scale),
        normalize_qk=check_flag("normalize_qk", normalize_qk),
        erases=erases,
        with_state=check_flag("return_state", return_state),
        heads_last=heads_last,
    )
    if erases or beta is not None:
        call = call._replace(beta=check_gate(arrays, "beta", beta, call))
    call = with_bounds(arrays, with_decays(arrays, call, log_decay, channel_log_decay), cu_seqlens)
    return call if state is None else with_state(call, _state(arrays, call, state))


def _size_problem(q: Shape, k: Shape, v: Shape) -> str | None:
    if q[-3:] != k[-3:] or k[-2] != v[-2]:
        return "q and k must have the same heads, length and head size, and v that length"
    if q[-3] == 0 or v[-3] == 0 or v[-3] % q[-3]:
        return f"the number of heads in q and k must be positive and divide that in v, got {q[-3]} and {v[-3]}"
    if not (1 <= q[-1] <= LARGEST_HEAD and 1 <= v[-1] <= LARGEST_HEAD):
        return f"head sizes must be from 1 to {LARGEST_HEAD}, got {q[-1]} and {v[-1]}"
    return f"the length must be at most {LONGEST_SEQUENCE}, got {q[-2]}" if q[-2] > LONGEST_SEQUENCE else None
