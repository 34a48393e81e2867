"""Rows of unit length, in any framework."""

import math

from heedful._core.arrays import Arrays
from heedful._ops.attention.reference import widen
from heedful._ops.cosine.spec import UnitRowsCall, UnitRowsOutputs


def unit_rows(arrays: Arrays, call: UnitRowsCall) -> UnitRowsOutputs:
    xp, x = arrays.xp, widen(arrays, call.rows)
    with arrays.exact_arithmetic(call.rows):
        largest = xp.max(xp.abs(arrays.stop_gradient(x)), axis=-1, keepdims=True)
        usable = (largest > 0) & (largest < math.inf)
        # Dividing by the largest element keeps the squares in range. The other rows are set aside, so that
        # padding that holds NaN gets a gradient of zero.
        x = xp.where(usable, x, 1.0) / xp.where(usable, largest, 1.0)
        unit = x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))
        return UnitRowsOutputs(xp.astype(xp.where(usable, unit, largest * 0.0), call.rows.dtype, copy=False))
