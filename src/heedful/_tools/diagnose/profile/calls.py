"""Sorting a run's operators into attention, products, copies and the rest, and describing each attention call."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from heedful._ops.attention.spec import AttentionCall
from heedful._tools.diagnose.profile.measurements import FALLBACK, FUSED, LINEAR, WRITTEN_OUT
from heedful._tools.diagnose.profile.operators import Operator, TensorFacts


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_BATCHED_PRODUCTS = _aten("bmm baddbmm")
_PRODUCTS = _BATCHED_PRODUCTS | _aten("mm addmm _addmm_activation mv addmv convolution convolution_backward _int_mm")
_PRODUCTS |= {"heedful::linear"}
_COPIES = _aten(
    "clone contiguous copy_ _to_copy to type_as reshape flatten cat concat stack repeat repeat_interleave tile index "
    "index_select index_copy_ gather take_along_dim im2col roll flip pad constant_pad_nd to_padded_tensor "
    "_nested_from_padded _nested_tensor_from_mask _transform_bias_rescale_qkv"
)
_SDPA_KERNELS = "aten::_scaled_dot_product_"
_EXACT_KERNELS = "heedful::attention", "heedful::triton_attention"
_MOST_STEPS = 40  # operators between a softmax and one of its products, views included
_BOUNDS = AttentionCall._fields.index("q_bounds")


class Call(NamedTuple):
    first: int  # its operators, as indices into the run's
    end: int
    kernel: str
    path: str
    q: TensorFacts
    keys: int
    cause: str | None = None


def _is_product(operator: Operator) -> bool:
    return not _PRODUCTS.isdisjoint(operator.inner)


def _fallback_cause(operator: Operator, trains: bool) -> str:
    q, k, v, mask, dropout = operator.inputs[:5]
    causes = {
        f"dropout is {dropout}": dropout,
        f"q has {len(q.shape)} axes, not 4": len(q.shape) != 4,
        f"v's head size is {v.shape[-1]}, and q's {q.shape[-1]}": v.shape[-1] != q.shape[-1],
        "a last axis is not contiguous": any(x.strides[-1] != 1 for x in (q, k, v)),
        "q and k differ in their batch": q.shape[:-3] != k.shape[:-3],
        f"its mask has {mask and len(mask.shape)} axes": mask and len(mask.shape) not in (2, 4),
    }
    found = [cause for cause, holds in causes.items() if holds]
    if not found and trains and mask and mask.dtype != torch.bool:
        return "its bias takes a gradient"
    return " and ".join(found) or "no fused kernel takes these arguments, or they are turned off"


def _fused_call(index: int, operator: Operator, trains: bool) -> Call | None:
    name, kernels = operator.name, sorted(name for name in operator.inner if name.startswith(_SDPA_KERNELS))
    if name.startswith("heedful::") and " " in name:  # a label, which carries the shapes itself
        kernel, facts = name.split(" ", 1)
        shape, keys, dtype, cause = json.loads(facts)
        q = TensorFacts(tuple(shape), (), getattr(torch, dtype))
        path = LINEAR if "linear" in kernel else FALLBACK if kernel.endswith("_reference") else FUSED
        return Call(index, index + 1, kernel, path, q, keys, cause if path == FALLBACK else None)
    if not (kernels or (name.startswith("heedful::") and name.endswith("attention"))):
        return None
    if len(operator.tensors) < 3:  # nested tensors have no shape
        return Call(index, index + 1, (kernels or [name])[0], FUSED, TensorFacts((0, 0), (), torch.float32), 0)
    q, k = operator.tensors[:2]
    if name.endswith("paged_attention"):  # its keys are as many as the table has room for
        return Call(index, index + 1, name, FUSED, q, operator.tensors[3].shape[-1] * k.shape[-3])
    if not kernels:
        name += " (packed)" if name in _EXACT_KERNELS and operator.inputs[_BOUNDS] else ""
        return Call(index, index + 1, name, LINEAR if "linear" in name else FUSED, q, k.shape[-2])
    if kernels[0].endswith("_math"):
        return Call(index, index + 1, kernels[0], FALLBACK, q, k.shape[-2], _fallback_cause(operator, trains))
    return Call(index, index + 1, kernels[0], FUSED, q, k.shape[-2])


def _nearest_product(operators: Sequence[Operator], index: int, step: int) -> int | None:
    for other in range(index + step, index + step * _MOST_STEPS, step):
        if not 0 <= other < len(operators):
            break
        if _is_product(operators[other]):
            return other
    return None


def _written_out_call(operators: Sequence[Operator], index: int) -> Call | None:
    """A softmax between two batched products. Without those, one over four or more axes and a sum of products."""
    softmax = operators[index]
    if "softmax" not in softmax.name or "log" in softmax.name or not softmax.tensors:
        return None
    scores, (before, after) = softmax.tensors[0], (_nearest_product(operators, index, step) for step in (-1, 1))
    if (
        before is None
        or after is None
        or any(_BATCHED_PRODUCTS.isdisjoint(operators[i].inner) for i in (before, after))
    ):
        sums = [i for i in range(index + 1, min(index + 8, len(operators))) if operators[i].name == "aten::sum"]
        if len(scores.shape) < 4 or not sums:
            return None
        before, after = index, sums[0]
    if len(scores.shape) < 2:
        return None
    factors = operators[before].tensors if before < index else []
    dim = factors[-2].shape[-1] if len(factors) >= 2 else 0  # an einsum's operands are not recorded
    kernel = (
        "aten::_native_multi_head_attention" if "_native_multi_head" in softmax.context else "matmul, softmax, matmul"
    )
    return Call(
        before, after + 1, kernel, WRITTEN_OUT, scores._replace(shape=(*scores.shape[:-1], dim)), scores.shape[-1]
    )


def _calls(operators: Sequence[Operator], trains: bool) -> Iterator[Call]:
    for index, operator in enumerate(operators):
        if not operator.is_backward and (
            call := _fused_call(index, operator, trains) or _written_out_call(operators, index)
        ):
            yield call


def classify(operators: Sequence[Operator], trains: bool) -> list[Call]:
    """Set each operator's `part`, and return the attention calls."""
    calls = list(_calls(operators, trains))
    for operator in operators:
        operator.part = "matrix_products" if _is_product(operator) else "copies" if operator.name in _COPIES else "rest"
    for call in calls:
        for operator in operators[call.first : call.end]:
            is_layout = operator.part == "copies" and operator.name not in ("aten::to", "aten::type_as")
            operator.part = "copies" if is_layout else "attention"
    for operator in operators:
        if operator.forward is not None and operator.forward.part in ("attention", "copies"):
            operator.part = "copies" if operator.part == "copies" else operator.forward.part
    return calls


def around(operators: Sequence[Operator], call: Call) -> Sequence[Operator]:
    """All from the projection before a call to the one after it."""

    def edge(index: int, step: int) -> int:
        for _ in range(2 * _MOST_STEPS):
            if not 0 <= index + step < len(operators):
                break
            other = operators[index + step]
            if other.part in ("matrix_products", "attention") or other.is_backward:
                break
            index += step
        return index

    return operators[edge(call.first, -1) : edge(call.end - 1, 1) + 1]


def score_bytes(call: Call) -> int:
    if call.path not in (FALLBACK, WRITTEN_OUT):
        return 0
    width = call.q.dtype.itemsize if call.path == WRITTEN_OUT else max(call.q.dtype.itemsize, 4)
    return math.prod(call.q.shape[:-1]) * call.keys * width
