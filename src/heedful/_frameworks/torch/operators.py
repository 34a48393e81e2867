"""The CPU kernels as the operators `heedful::attention` and `heedful::attention_backward`, with their shape and
vmap rules. Both take the fields of an AttentionCall first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import memory
from heedful._kernels.cpu.attention import plan
from heedful._kernels.cpu.layouts import dense_strides
from heedful._spec.call import ARRAYS, DIFFERENTIABLE, AttentionCall

FIELDS = len(AttentionCall._fields)
_CALL_SCHEMA = ", ".join(
    [f"Tensor{'?' if index >= 3 else ''} {name}" for index, name in enumerate(AttentionCall._fields[:ARRAYS])]
    + ["SymInt? q_offset, SymInt? left, SymInt? right, float? scale, float? softcap, float dropout, bool heads_last"]
)

LIBRARY = torch.library.Library("heedful", "DEF")
LIBRARY.define(
    f"attention({_CALL_SCHEMA}, bool with_stats) -> (Tensor out, Tensor lse, Tensor stats)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.define(
    f"attention_backward({_CALL_SCHEMA}, Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, "
    "bool for_bias, bool for_scales, bool for_sinks) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
forward_operator = torch.ops.heedful.attention.default
backward_operator = torch.ops.heedful.attention_backward.default


def run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, stats = plan.forward(AttentionCall(*arguments[:FIELDS]), memory, True, arguments[FIELDS])
    return out, lse, lse.new_empty((*lse.shape[:-1], 0)) if stats is None else stats


def run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (out, stats, d_out, d_lse, *wanted) = AttentionCall(*arguments[:FIELDS]), arguments[FIELDS:]
    if stats.shape[-1] == 0:  # the forward pass was traced without gradients
        stats = plan.forward(call, memory, with_lse=False, with_stats=True)[2]
    gradients = plan.backward(call, memory, (out, stats, d_out, d_lse), wanted)
    for index, source in enumerate(call.arrays[:DIFFERENTIABLE]):  # in place, to free each float32 copy at once
        if gradients[index] is None:
            gradients[index] = out.new_empty(0)
        elif gradients[index].shape != source.shape or gradients[index].dtype != source.dtype:
            gradients[index] = gradients[index].sum_to_size(source.shape).to(source.dtype)
    return tuple(gradients)


def _laid_out(like: Tensor, shape: Sequence[int], heads_last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, heads_last))


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionCall(*arguments[:FIELDS])
    rows = call.q.shape[:-1]
    lse, stats = (call.q.new_empty((*rows, size), dtype=torch.float32) for size in (1, 2 if arguments[FIELDS] else 0))
    return _laid_out(call.q, (*rows, call.v.shape[-1]), call.heads_last), lse, stats


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call, wanted = AttentionCall(*arguments[:FIELDS]), arguments[-3:]
    options = zip(call.arrays[3:DIFFERENTIABLE], wanted, strict=True)
    return (
        *(_laid_out(source, source.shape, call.heads_last) for source in call[:3]),
        *(source.new_empty(source.shape) if needed else call.q.new_empty(0) for source, needed in options),
    )


def _batch_first(size: int, axes: Sequence[int | None], arguments: Sequence[Any], expanded: int) -> list[Any]:
    """Make the mapped axis the first batch axis. The first `expanded` arguments get its whole length."""
    result = []
    for index, (value, axis) in enumerate(zip(arguments, axes, strict=True)):
        if isinstance(value, Tensor):
            value = value.unsqueeze(0) if axis is None else value.movedim(axis, 0)
            if index < expanded:
                value = value.expand(size, *value.shape[1:])
        result.append(value)
    return result


def _forward_vmap(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
    return forward_operator(*_batch_first(info.batch_size, axes, arguments, expanded=3)), (0, 0, 0)


def _backward_vmap(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
    # Each mapped sample needs its own gradient, even for an input that all of them share.
    wanted = (True, True, True, *arguments[-3:])
    gradients = backward_operator(*_batch_first(info.batch_size, axes, arguments, expanded=DIFFERENTIABLE))
    return gradients, tuple(0 if needed else None for needed in wanted)


for _name, _run, _shapes, _vmap in (
    ("attention", run_forward, _forward_shapes, _forward_vmap),
    ("attention_backward", run_backward, _backward_shapes, _backward_vmap),
):
    LIBRARY.impl(_name, _run, "CPU")
    torch.library.register_fake(f"heedful::{_name}", _shapes, lib=LIBRARY)
    torch.library.register_vmap(f"heedful::{_name}", _vmap, lib=LIBRARY)
