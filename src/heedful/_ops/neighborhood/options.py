"""Checking the options of neighborhood attention, and turning them into a NeighborhoodCall."""

import math
from typing import Any

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import FLOATS, check_array, check_dtype, check_flag, type_name, with_rank
from heedful._core.inputs import accumulating, check_inputs
from heedful._frameworks import Framework
from heedful._ops.attention.options import dense_call
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.neighborhood.spec import SHARED_FIELDS, NeighborhoodCall

_LAYOUT = "(batch, *spatial, heads, dim) with one to three spatial axes"
_PERHAPS_HEADS_FIRST = (
    ", and hide the padding with key_mask. If the tensor is heads-first, (batch, heads, *spatial, dim), move its heads "
    "to just before the last axis"
)


def _per_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(f"{name} must be one value, or one for each of the {axes} spatial axes, got {tuple(value)}")
    return tuple(value)


def check_windows(
    arrays: Arrays, axes: int, kernel_size: Any, dilation: Any, stride: Any, causal: Any
) -> tuple[tuple[int, ...], ...]:
    """The kernels, dilations, strides and causal flags, one for each axis."""
    given = {"kernel_size": kernel_size, "dilation": dilation, "stride": stride}
    found = []
    for name, value in given.items():
        for axis, size in enumerate(_per_axis(name, value, axes)):
            if not arrays.is_integer(size):
                raise TypeError(f"{name} must be an integer on spatial axis {axis}, got {type_name(size)}")
            if size < 1:
                raise ValueError(f"{name} must be at least 1 on spatial axis {axis}, got {size}")
        found.append(tuple([int(size) for size in _per_axis(name, value, axes)]))
    for axis, (kernel, step) in enumerate(zip(found[0], found[2], strict=True)):
        if step > kernel:
            raise ValueError(
                f"stride must be at most kernel_size on spatial axis {axis}, got {step} and {kernel}; "
                "a query would fall outside its own window"
            )
    flags = [
        check_flag(f"causal on spatial axis {axis}", x) for axis, x in enumerate(_per_axis("causal", causal, axes))
    ]
    return *found, tuple([int(flag) for flag in flags])


def check_fit(
    lengths: tuple[int, ...], kernels: tuple[int, ...], dilations: tuple[int, ...], hint: str = _PERHAPS_HEADS_FIRST
) -> None:
    for axis, (length, kernel, dilation) in enumerate(zip(lengths, kernels, dilations, strict=True)):
        if kernel * dilation > length:
            raise ValueError(
                f"kernel_size x dilation must fit in spatial axis {axis}, got {kernel} x {dilation} = "
                f"{kernel * dilation} on {length}; pad that axis by {kernel * dilation - length}{hint}"
            )


def check_rpb(arrays: Arrays, rpb: Any, q: Array, heads: int, kernels: tuple[int, ...]) -> Array:
    rpb, expected = check_array(arrays, "rpb", rpb, q), (heads, *[2 * kernel - 1 for kernel in kernels])
    check_dtype(arrays, "rpb", rpb, FLOATS, "floating point", "cast it first")
    if tuple(rpb.shape) != expected:
        fault = f"it needs {len(expected)} axes"
        if rpb.ndim == len(expected):
            axis = next(axis for axis, size in enumerate(expected) if rpb.shape[axis] != size)
            fault = f"it differs on spatial axis {axis - 1}" if axis else "it needs one table for each query head"
        raise ValueError(
            f"rpb must have shape (heads, 2 * kernel_size - 1, ...) = {expected}, got {tuple(rpb.shape)}: {fault}"
        )
    return rpb


def _flattened(arrays: Arrays, name: str, value: Any, q: Array, trailing: int) -> Array:
    """With its spatial axes, which must be q's, as one."""
    array, lengths = check_array(arrays, name, value, q), tuple(q.shape[1:-2])
    shape = tuple(array.shape)
    found = shape[1 : len(shape) - trailing]
    if found != lengths:
        pairs = enumerate(zip(found, lengths, strict=False))
        axis = next((axis for axis, (one, other) in pairs if one != other), min(len(found), len(lengths)))
        raise ValueError(
            f"{name} must be (batch, *spatial{', heads, dim' if trailing else ''}) with q's spatial axes {lengths}, "
            f"got {shape}, which differs on spatial axis {axis}"
        )
    if not trailing and q.shape[0] != 1 and shape[0] not in (1, q.shape[0]):
        raise ValueError(f"{name} must be (batch, *spatial) = {(q.shape[0], *lengths)}, got {shape}")
    array = arrays.with_fixed_lengths(array, range(1, 1 + len(lengths)))[0]
    return array.reshape((shape[0], math.prod(lengths), *shape[len(shape) - trailing :]))


def _extras(arrays: Arrays, keys: Any, values: Any, call: AttentionCall) -> tuple[Array, Array]:
    if keys is None and values is None:
        return None, None
    if keys is None or values is None:
        raise ValueError(
            f"extra_keys and extra_values go together, got no extra_{'keys' if keys is None else 'values'}"
        )
    keys, values = check_array(arrays, "extra_keys", keys, call.q), check_array(arrays, "extra_values", values, call.q)
    for name, extra, like in ("extra_keys", keys, call.k), ("extra_values", values, call.v):
        shape, (batch, heads, _, dim) = tuple(extra.shape), like.shape
        if len(shape) != 4 or shape[0] not in (1, batch) or shape[1:] != (keys.shape[1], heads, dim):
            raise ValueError(
                f"{name} must have shape (batch, n, key heads, dim) = ({batch}, n, {heads}, {dim}), with one n for "
                f"keys and values, got {shape}"
            )
        if arrays.autocast(extra, extra, extra)[0].dtype != like.dtype:
            raise TypeError(f"{name} must have q's dtype, {like.dtype}, got {extra.dtype}; cast it first")
    return check_inputs(arrays, call.q.swapaxes(-2, -3), keys, values, heads_last=True)[1:]


def neighborhood_call(
    arrays: Framework, q: Any, k: Any, v: Any, windows: tuple[Any, ...], rpb: Any, key_mask: Any, *others: Any
) -> NeighborhoodCall:
    """`windows` are kernel_size, dilation, stride and causal; `others` are the extras, scale, dropout and seed.

    The caller runs `check_fit`, since this map may be a slice of the whole.
    """
    extra_keys, extra_values, scale, dropout, seed = others
    if not 4 <= q.ndim <= 6:
        raise ValueError(f"q must be {_LAYOUT}, got {tuple(q.shape)}")
    lengths = arrays.with_fixed_lengths(q, range(1, q.ndim - 2))[1]
    kernels, dilations, strides, causal = check_windows(arrays, len(lengths), *windows)
    rows = [_flattened(arrays, name, array, q, 2) for name, array in (("q", q), ("k", k), ("v", v))]
    key_mask = None if key_mask is None else _flattened(arrays, "key_mask", key_mask, q, 0)
    options = {"key_mask": key_mask, "scale": scale, "dropout": dropout, "seed": seed, "layout": "blhd"}
    dense = dense_call(arrays, *rows, **options)
    if rpb is not None:
        heads = dense.q.shape[-3]
        rpb = with_rank(accumulating(arrays, check_rpb(arrays, rpb, q, heads, kernels), q).reshape((heads, 1, -1)), 4)
    extra_keys, extra_values = _extras(arrays, extra_keys, extra_values, dense)
    return NeighborhoodCall(
        **{name: getattr(dense, name) for name in SHARED_FIELDS},
        rpb=rpb,
        extra_keys=extra_keys,
        extra_values=extra_values,
        lengths=lengths,
        kernels=kernels,
        dilations=dilations,
        strides=strides,
        causal=causal,
    )
