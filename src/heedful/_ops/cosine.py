"""Attention on the cosines between queries and keys."""

import math
from typing import Any

from heedful._core.arrays import Array
from heedful._core.checks import check_layout
from heedful._core.inputs import check_inputs
from heedful._frameworks import Framework, framework_of
from heedful._ops.attention import attention
from heedful._ops.attention.reference import widen


def _unit_rows(framework: Framework, rows: Array) -> Array:
    xp, x = framework.xp, widen(framework, rows)
    with framework.exact_arithmetic(rows):
        largest = xp.max(xp.abs(framework.stop_gradient(x)), axis=-1, keepdims=True)
        usable = (largest > 0) & (largest < math.inf)
        # Dividing by the largest element keeps the squares in range. The other rows are set aside, so that
        # padding that holds NaN gets a gradient of zero.
        x = xp.where(usable, x, 1.0) / xp.where(usable, largest, 1.0)
        unit = x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))
        return xp.astype(xp.where(usable, unit, largest * 0.0), rows.dtype, copy=False)


def cosine_attention(q: Array, k: Array, v: Array, *, scale: float | Array = 10.0, **attention_options: Any) -> Any:
    """`attention` with the rows of q and k normalised to unit length; a zero row stays zero.

    `scale` is the inverse temperature: a number, or a differentiable array of shape (H,).
    """
    framework = framework_of(q)
    check_inputs(framework, q, k, v, check_layout(attention_options.get("layout", "bhld")))
    return attention(_unit_rows(framework, q), _unit_rows(framework, k), v, scale=scale, **attention_options)
