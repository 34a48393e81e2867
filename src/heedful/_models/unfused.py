"""A described layer on packed tokens, in PyTorch's operations: for training, and for all that the kernels lack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._models import linears
from heedful._models.layer import Layer, Projection
from heedful._models.packing import Context


def is_adapted(projection: Projection) -> bool:
    """Its module computes more than its weight says, as LoRA's does."""
    return not isinstance(projection.module, (nn.Linear, nn.MultiheadAttention))


def _project(rows: Tensor, *projections: Projection) -> list[Tensor]:
    whole: dict[nn.Module, Tensor] = {}
    for each in projections:
        if each.module not in whole:
            whole[each.module] = (
                each.module(rows)
                if is_adapted(each)
                else linears.project(each.module, each.weight_name, rows, each.bias)
            )
    return [
        whole[each.module].chunk(each.parts, -1)[each.part] if each.parts > 1 else whole[each.module]
        for each in projections
    ]


def _normalized(norm: Any, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def _rotated(heads: Tensor, context: Context) -> Tensor:
    if context.rotary is None:
        return heads
    cos, sin = (context.packing.pack(x.expand(context.packing.batch, -1, -1))[:, None] for x in context.rotary)
    first, second = heads.chunk(2, -1)
    return (heads * cos + torch.cat([-second, first], -1) * sin).to(heads.dtype)


def run_unfused(
    layer: Layer, x: Tensor, context: Context, training: bool, stand_in: Callable[[Tensor, float], Tensor] | None = None
) -> Tensor:
    """x and the result are padded, (batch, length, dim). For a trial, `stand_in` takes the place of dropout."""
    rates, packing = layer.dropouts if training else (0.0,) * 4, context.packing

    def drop(rows: Tensor, index: int) -> Tensor:
        return (stand_in or functional.dropout)(rows, rates[index]) if rates[index] else rows

    def attend(rows: Tensor) -> Tensor:
        q, k, v = (each.unflatten(1, (-1, layer.head_dim)) for each in _project(rows, *layer.qkvo[:3]))
        q, k = (
            _rotated(_normalized(norm, heads), context) for norm, heads in zip(layer.head_norms, (q, k), strict=True)
        )
        out = packing.attend(
            q, k, v, context.window, context.bias, scale=layer.scale, dropout=0.0 if stand_in else rates[0]
        )
        return drop(_project((drop(out, 0) if stand_in else out).flatten(1), layer.qkvo[3])[0], 1)

    def mlp(rows: Tensor) -> Tensor:
        up, activation, down = layer.mlp
        hidden, *gate = _project(rows, up, *([] if layer.gate is None else [layer.gate]))
        hidden = activation(hidden) * gate[0] if gate else activation(hidden)
        return drop(_project(drop(hidden, 2), down)[0], 3)

    rows = packing.pack(x)
    for branch, norm, branch_norm, gain in zip(
        (attend, mlp), layer.norms, layer.branch_norms, layer.gains, strict=True
    ):
        change = _normalized(branch_norm, branch(_normalized(norm, rows) if layer.pre_norm else rows))
        rows = rows + (change if gain is None else change * gain)
        rows = rows if layer.pre_norm else _normalized(norm, rows)
    return packing.pad(rows)
