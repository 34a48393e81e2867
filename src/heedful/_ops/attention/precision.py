"""`precision="int8"`: checking it."""

from typing import Any

from heedful._core.arrays import Arrays
from heedful._ops.attention.cpu.int8.plan import NO_GRADIENTS
from heedful._ops.attention.spec import SIGNATURE, AttentionCall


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
