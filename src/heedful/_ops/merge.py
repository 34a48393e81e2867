"""Joining attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import FLOATS, LAYOUTS, check_array, check_dtype, check_layout
from heedful._frameworks import framework_of
from heedful._ops.attention.reference import softmax, widen


def _float_arrays(arrays: Arrays, name: str, parts: list[Array], first: Array) -> list[Array]:
    parts = [check_array(arrays, f"{name}[{index}]", part, first, "outputs[0]") for index, part in enumerate(parts)]
    for index, part in enumerate(parts):
        check_dtype(arrays, f"{name}[{index}]", part, FLOATS, "floating point", "pass what attention returned")
    return parts


def _check_parts(outputs: list[Array], lses: list[Array], layout: str) -> None:
    first = outputs[0]
    if first.ndim < 3:
        raise ValueError(f"outputs must be {LAYOUTS[layout]}, got {tuple(first.shape)}")
    rows = tuple((first.swapaxes(-2, -3) if layout == "blhd" else first).shape[:-1])
    for index, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        if output.dtype != first.dtype:
            raise TypeError(f"outputs must have one dtype, got {first.dtype} and {output.dtype}; cast them to one")
        if output.shape != first.shape:
            raise ValueError(f"outputs must have one shape, got {tuple(first.shape)} and {tuple(output.shape)}")
        if tuple(lse.shape) != rows:
            raise ValueError(
                f"lses[{index}] must have shape (*batch, H, Lq) = {rows}, got {tuple(lse.shape)}; "
                f"check that the outputs are {LAYOUTS[layout]}, as layout={layout!r} says"
            )


def merge_attention(outputs: Sequence[Array], lses: Sequence[Array], *, layout: str = "bhld") -> tuple[Array, Array]:
    """The (output, lse) of attention over the union of disjoint key sets, from each set's own. Differentiable.

    Give `sinks` to only one of the parts. Results of `varlen_attention` merge with `layout="blhd"`.
    """
    heads_last, outputs, lses = check_layout(layout), list(outputs), list(lses)
    if len(outputs) != len(lses) or not outputs:
        raise ValueError(f"outputs and lses must list the same parts, at least one, got {len(outputs)} and {len(lses)}")
    framework = framework_of(outputs[0], "outputs[0]")
    outputs = _float_arrays(framework, "outputs", outputs, outputs[0])
    lses = _float_arrays(framework, "lses", lses, outputs[0])
    _check_parts(outputs, lses, layout)
    xp = framework.xp
    with framework.exact_arithmetic(outputs[0]):
        logits = xp.stack([widen(framework, lse) for lse in lses], axis=-1)
        weights, lse = softmax(framework, logits)
        empty = logits == -math.inf
        if heads_last:
            weights, empty = weights.swapaxes(-2, -3), empty.swapaxes(-2, -3)
        terms = (
            weights[..., part, None] * xp.where(empty[..., part, None], 0.0, widen(framework, output))
            for part, output in enumerate(outputs)
        )
        return xp.astype(sum(terms), outputs[0].dtype, copy=False), lse[..., 0]
