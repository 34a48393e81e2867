"""A described layer on packed tokens, in PyTorch's operations: for training, and for all that the kernels lack."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._models import linears
from heedful._models.layer import Layer, Projection
from heedful._models.packing import Context
from heedful._ops.attention import attention
from heedful._ops.delta import delta_attention


def is_adapted(projection: Projection) -> bool:
    """Its module computes more than its weight says, as LoRA's does."""
    return not (isinstance(projection.module, (nn.Linear, nn.MultiheadAttention)) or projection.is_transposed)


def _whole_output(projection: Projection, rows: Tensor, is_trial: bool) -> Tensor:
    if is_adapted(projection):
        return projection.module(rows)
    if is_trial:
        return functional.linear(rows, projection.matrix, projection.bias)
    return linears.project(projection.module, projection.weight_name, rows, projection.bias)


def _part_of(whole: Tensor, part: Projection) -> Tensor:
    if part.heads > 1:
        return whole.unflatten(-1, (part.heads, part.parts, -1))[..., part.part, :].flatten(-2)
    return whole.narrow(-1, part.first_row, part.rows) if part.parts > 1 else whole


def _project(is_trial: bool, rows: Tensor, *projections: Projection) -> list[Tensor]:
    whole: dict[nn.Module, Tensor] = {}
    for each in projections:
        if each.module not in whole:
            whole[each.module] = _whole_output(each, rows, is_trial)
    return [_part_of(whole[each.module], each) for each in projections]


def by_heads(projection: Projection, x: Tensor, head_dim: int, is_trial: bool = False) -> Tensor:
    """From (batch, length, dim) to (batch, heads, length, head size)."""
    return _project(is_trial, x, projection)[0].unflatten(-1, (-1, head_dim)).transpose(1, 2)


def _normalized(norm: Any, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def _rotated(heads: Tensor, context: Context) -> Tensor:
    if context.rotary is None:
        return heads
    cos, sin = (context.packing.pack(x.expand(context.packing.batch, -1, -1))[:, None] for x in context.rotary)
    turning, still = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    first, second = turning.chunk(2, -1)
    turned = (turning * cos + torch.cat([-second, first], -1) * sin).to(heads.dtype)
    return torch.cat([turned, still], -1) if still.numel() else turned


def magnified(x: Tensor, rate: float) -> Tensor:
    """In a trial it stands for dropout, and so shows where that is, and its rate."""
    return x * (1 + rate)


def run_unfused(layer: Layer, x: Tensor, context: Context, training: bool, is_trial: bool = False) -> Tensor:
    """x and the result are padded, (batch, length, dim). A trial runs no kernel, and draws nothing."""
    rates, packing = layer.dropouts if training else (0.0,) * 4, context.packing
    project = functools.partial(_project, is_trial)

    def drop(rows: Tensor, index: int) -> Tensor:
        return (magnified if is_trial else functional.dropout)(rows, rates[index]) if rates[index] else rows

    def attend(rows: Tensor) -> Tensor:
        q, k, v = (each.unflatten(1, (-1, layer.head_dim)) for each in project(rows, *layer.qkvo[:3]))
        q, k = (
            _rotated(_normalized(norm, heads), context) for norm, heads in zip(layer.head_norms, (q, k), strict=True)
        )
        options = {"backend": "reference"} if is_trial else {"dropout": rates[0]}
        out = packing.attend(q, k, v, context.window, context.bias, scale=layer.scale, softcap=layer.softcap, **options)
        out = (drop(out, 0) if is_trial else out).flatten(1)
        out = out if layer.output_gate is None else out * project(rows, layer.output_gate)[0].sigmoid()
        return drop(project(out, layer.qkvo[3])[0], 1)

    def recur(rows: Tensor) -> Tensor:
        """Only a trial needs it, like the next."""
        own, x = layer.recurrent, packing.pad(rows)
        assert own is not None
        assert layer.output_gate is not None
        *qkv, gate, beta, decay = project(x, *layer.qkvo[:3], layer.output_gate, own.beta, own.decay)
        mixed = layer.mlp[1](own.convolution(torch.cat(qkv, -1).mT).mT[:, : packing.length])
        parts = zip(
            mixed.split([each.shape[-1] for each in qkv], -1), (own.key_dim, own.key_dim, layer.head_dim), strict=True
        )
        q, k, v = (part.unflatten(-1, (-1, size)) for part, size in parts)
        log_decay = -own.log_rates.exp() * functional.softplus(decay + own.decay_bias)
        options: dict[str, Any] = {"scale": layer.scale, "normalize_qk": True, "layout": "blhd", "backend": "reference"}
        out = delta_attention(q, k, v, beta.sigmoid().mT, log_decay=log_decay.mT, **options)
        return project(packing.pack(own.norm(out, gate.view_as(out))).flatten(1), layer.qkvo[3])[0]

    def attend_across(rows: Tensor) -> Tensor:
        """Only a trial needs it: a decoder's layer that is not fused runs its own code."""
        assert layer.cross is not None
        assert context.encoded is not None
        given = packing.pad(rows), context.encoded.states, context.encoded.states
        q, k, v = (
            by_heads(each, x, layer.head_dim, is_trial) for each, x in zip(layer.cross.qkvo, given, strict=False)
        )
        out = attention(q, k, v, scale=layer.cross.scale, backend="reference").transpose(1, 2)
        return project(packing.pack(out).flatten(1), layer.cross.qkvo[3])[0]

    def mlp(rows: Tensor) -> Tensor:
        up, activation, down = layer.mlp
        hidden, *gate = project(rows, up, *([] if layer.gate is None else [layer.gate]))
        hidden = activation(hidden) * gate[0] if gate else activation(hidden)
        return drop(project(drop(hidden, 2), down)[0], 3)

    branches = recur if layer.recurrent else attend, mlp
    rows, halves = packing.pack(x), list(zip(branches, layer.norms, layer.branch_norms, layer.gains, strict=True))
    if layer.cross:
        halves.insert(1, (attend_across, layer.cross.norm, None, None))
    for branch, norm, branch_norm, gain in halves:
        change = _normalized(branch_norm, branch(_normalized(norm, rows) if layer.pre_norm else rows))
        rows = rows + (change if gain is None else change * gain)
        rows = rows if layer.pre_norm else _normalized(norm, rows)
    return packing.pad(rows)
