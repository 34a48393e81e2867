"""Arithmetic on sizes and strides."""

from collections.abc import Sequence


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def dense_strides(shape: Sequence[int], heads_last: bool) -> tuple[int, ...]:
    """In elements. With `heads_last`, the heads axis of (*batch, heads, length, dim) lies inside the length axis."""
    order = list(range(len(shape)))
    if heads_last:
        order[-3], order[-2] = order[-2], order[-3]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)
