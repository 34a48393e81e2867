"""`precision="int8"`: which calls it serves. Any other runs at full precision."""

from typing import Any

from heedful._core.arrays import Arrays
from heedful._cpu.products.choice import PORTABLE, UNSIGNED, instruction_for, product_for
from heedful._cpu.runtime.plans import length_class
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu.int8.layout import ALIGNMENT
from heedful._ops.attention.cpu.int8.plan import NO_GRADIENTS
from heedful._ops.attention.spec import SIGNATURE, AttentionCall

# Measured, in the time of one pair in float32: what int8 saves for each pair, with a dot product and without; and what
# rounding costs.
_SAVED, _SAVED_OVER_BFLOAT16, _QUERY_COST, _KEY_COST = (0.6, 0.38), 0.16, 40, 75


def check_precision(name: str, precision: Any) -> bool:
    """Whether it asks for int8."""
    if not (precision is None or (isinstance(precision, str) and precision == "int8")):
        raise ValueError(f"{name} must be 'int8' or None, got {precision!r}")
    return precision is not None


def without_gradients(arrays: Arrays, call: AttentionCall) -> AttentionCall:
    names = {"scales": "scale", "score_floats": "an array that score_mod captures"}
    constants = {
        name: arrays.refuse_gradient(getattr(call, name), NO_GRADIENTS.format(names.get(name, name)))
        for name in SIGNATURE.differentiable
        if getattr(call, name) is not None
    }
    return call._replace(**constants)


def _pairs(call: AttentionCall, queries: float, keys: float) -> float:
    """About how many of one head's are multiplied."""
    overlap = min(queries, keys)
    pairs = queries * keys if call.right is None else overlap * min(keys - overlap / 2 + call.right, keys)
    return pairs if call.left is None or call.right is None else min(pairs, queries * (call.left + call.right + PANEL))


def why_no_gain(call: AttentionCall, dtype: str) -> str | None:
    """From int8, for a call on the CPU kernels; None if there is one. Packed sequences count by their mean length."""
    (heads, queries, dim), (kv_heads, keys, value_dim) = call.q.shape[-3:], call.v.shape[-3:]
    if instruction_for(UNSIGNED) == PORTABLE:
        return "this processor has no instruction that multiplies int8"
    if dim < ALIGNMENT or value_dim < ALIGNMENT:
        return f"its heads are smaller than {ALIGNMENT}, so the products are little of its time"
    queries, keys = queries / max(call.sequences, 1), length_class(keys) / max(call.sequences, 1)
    saved = (
        _SAVED[instruction_for(UNSIGNED) == "vpmaddubsw"] if product_for(dtype) == "float32" else _SAVED_OVER_BFLOAT16
    )
    saved *= heads // kv_heads * _pairs(call, queries, keys) * (1 if dim >= 2 * ALIGNMENT else 0.6)
    if saved <= _QUERY_COST * queries * (heads // kv_heads) + _KEY_COST * keys:
        return "its queries see so few keys, or are so few, that rounding would cost more than int8 saves"
    return None
