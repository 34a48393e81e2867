"""Checks that every operation shares. A message names the argument, what was expected, what came, and a cure."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays

Shape = tuple[int, ...]
FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
LAYOUTS = {"bhld": "(*batch, heads, length, dim)", "blhd": "(*batch, length, heads, dim)"}


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def check_array(arrays: Arrays, name: str, value: Any, like: Array, like_name: str = "q") -> Array:
    """An array of the same framework and device as `like`."""
    if not arrays.is_array(value):
        if not isinstance(value, np.number | np.bool_):  # which NumPy gives in place of an array with no axes
            raise TypeError(
                f"{name} must be {arrays.KIND}, as {like_name} is, got {type_name(value)}; convert it first"
            )
        value = arrays.from_numpy(np.asarray(value), like)
    if arrays.device_of(value) != arrays.device_of(like):
        raise ValueError(
            f"{name} must be on {like_name}'s device, {like.device}, got {value.device}; move it there first"
        )
    return arrays.adopt(name, value)


def check_dtype(arrays: Arrays, name: str, array: Array, allowed: Sequence[str], wanted: str, cure: str) -> None:
    if arrays.dtype_name(array) not in allowed:
        raise TypeError(f"{name} must be {wanted}, got {arrays.dtype_name(array)}; {cure}")


def check_flag(name: str, value: Any) -> bool:
    if value is True or value is False or isinstance(value, bool | np.bool_):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {type_name(value)}")


def check_real(name: str, value: Any, wanted: str = "a number") -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be {wanted}, got {type_name(value)}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def check_sizes(**sizes: Any) -> None:
    """Each is a positive integer, or None."""
    for name, size in sizes.items():
        if size is not None and (isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_layout(layout: Any) -> bool:
    """Whether heads come after the length."""
    if not isinstance(layout, str) or layout not in LAYOUTS:
        choices = " or ".join(f"{name!r} for {axes}" for name, axes in LAYOUTS.items())
        raise ValueError(f"layout must be {choices}, got {layout!r}")
    return layout == "blhd"


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    missing = len(target) - len(shape)
    return missing >= 0 and all(size == 1 or size == target[missing + axis] for axis, size in enumerate(shape))


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    """What the shapes broadcast to, or None if they do not."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[axis] = size
    return tuple(result) if all(broadcasts_to(shape, result) for shape in shapes) else None


def with_rank(array: Array, rank: int, trailing: int = 0) -> Array:
    """A view with `trailing` new axes at the end, and as many in front as bring it to `rank`."""
    missing = rank - trailing - array.ndim
    return array.reshape((1,) * missing + tuple(array.shape) + (1,) * trailing) if missing or trailing else array
