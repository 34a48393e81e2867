"""The "native" backend for a call with a score or mask function: PyTorch's compiled FlexAttention."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from heedful._core.functions.block_mask import BLOCK
from heedful._core.functions.evaluation import evaluate
from heedful._core.functions.faults import fault_function
from heedful._core.functions.language import FLOAT_KINDS, INDICES, Node, has_checks, parse
from heedful._core.operation import Wanted
from heedful._core.signature import Takes
from heedful._core.strides import ceil_div
from heedful._frameworks.torch import arrays
from heedful._ops.attention import reference
from heedful._ops.attention.native.in_torch import one_batch_axis
from heedful._ops.attention.spec import FUNCTION_FIELDS, SIGNATURE, AttentionCall

_TAKES = Takes(
    SIGNATURE, f"bias scales mask key_mask alibi q_offset left right scale softcap heads_last {FUNCTION_FIELDS}"
)
_LEAST_HEAD = 16


def flex_refusal(call: AttentionCall, wanted: Wanted) -> str | None:
    given = SIGNATURE.arrays(call).values()
    lacking = {
        f"tensors on {call.q.device.type}": not (call.q.is_cuda or call.q.is_cpu),
        "float64": call.q.dtype == torch.float64,
        "torch.func's transforms or forward mode": arrays.under_transform() or arrays.has_tangents(given),
        "empty inputs": call.q.numel() == 0 or call.k.numel() == 0,
        f"heads of under {_LEAST_HEAD}": min(call.q.shape[-1], call.v.shape[-1]) < _LEAST_HEAD,
        "gradients or return_lse on a CPU": call.q.is_cpu and (wanted or any(map(arrays.requires_gradient, given))),
    }
    names = _TAKES.untaken(call) + [name for name, asked in lacking.items() if asked]
    return f"PyTorch's FlexAttention cannot serve {' or '.join(names)}" if names else None


def flex_mask(live: Tensor, full: Tensor, **settings: Any) -> flex.BlockMask:
    """From the blocks in which any pair is kept, and those in which all are."""
    lists = []
    for flags in live & ~full, full:
        order = flags.to(torch.int32).argsort(dim=-1, descending=True, stable=True)
        lists += [flags.sum(-1, dtype=torch.int32), order.to(torch.int32).contiguous()]
    return flex.BlockMask.from_kv_blocks(lists[0], lists[1], lists[2], lists[3], **settings)


def _scalar_code(nodes: Sequence[Node], floats: Tensor, integers: Tensor) -> Callable[..., Tensor]:
    """A function of (b, h, i, j) and, last, any score. Only a `visible` pair gives a table a gradient."""
    sources = {}
    for index, node in enumerate(nodes):
        table = (floats if node.kind in FLOAT_KINDS else integers).reshape(-1)
        if node.op == "number":
            sources[index] = table.detach()[-1 - int(node.detail)].clone()
        elif node.op == "read":  # FlexAttention differentiates only a tensor that is indexed once
            sources[index] = table.clone() if table.requires_grad else table

    def function(*given: Tensor, visible: Tensor | None = None) -> Tensor:
        def fetch(index: int, offsets: Tensor | None) -> Tensor:
            if offsets is None:
                return sources[index]
            entry = sources[index][offsets]
            return (
                entry if visible is None or not sources[index].requires_grad else entry.where(visible, entry.detach())
            )

        return evaluate(arrays, nodes, dict(zip((*INDICES, "score"), given, strict=False)), fetch)

    return function


def _fault_code(text: str, floats: Tensor, integers: Tensor) -> Callable[..., Tensor] | None:
    nodes = fault_function(text)
    return None if nodes is None else _scalar_code(nodes, floats.detach(), integers)


def _offset(call: AttentionCall) -> int:
    return call.k.shape[-2] - call.q.shape[-2] if call.q_offset is None else call.q_offset


def _in_window(call: AttentionCall, first: Any, last: Any, key: Tensor, last_key: Tensor) -> Tensor:
    """Whether a query from `first` to `last` may see a key from `key` to `last_key`."""
    inside, limit = key >= 0, call.q.shape[-2] + call.k.shape[-2]  # clamped, since its indices have 32 bits
    if call.left is not None:
        inside = inside & (last_key - first >= max(min(_offset(call) - call.left, limit), -limit))
    if call.right is not None:
        inside = inside & (key - last <= max(min(_offset(call) + call.right, limit), -limit))
    return inside


def _score_mod(call: AttentionCall) -> Callable[..., Tensor]:
    """It also hides what the other options hide, since a mask function is not asked in full blocks."""
    batch, pairs = tuple(call.q.shape[:-3]), (*call.q.shape[-3:-1], call.k.shape[-2])
    bias, mask, key_mask, alibi = [
        None if x is None else one_batch_axis(x, batch).expand(math.prod(batch), *pairs)
        for x in (call.bias, call.mask, call.key_mask, call.alibi)
    ]
    own = trial = None
    if call.score_mod:
        nodes = parse(call.score_mod)
        own = _scalar_code(nodes, call.score_floats, call.score_integers)
        if any([arrays.requires_gradient(x) for x in SIGNATURE.arrays(call).values()]):  # noqa: C419
            trial = _scalar_code(nodes, call.score_floats.detach(), call.score_integers)
    score_fault = _fault_code(call.score_mod, call.score_floats, call.score_integers)
    mask_fault = _fault_code(call.mask_mod, call.mask_floats, call.mask_integers)
    if mask_fault is not None:
        height, width = call.block_shape
        full = one_batch_axis(call.blocks, batch)[..., 1::2].expand(math.prod(batch), pairs[0], -1, -1).contiguous()

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score, visible = score.float(), _in_window(call, i, i, j, j)
        if call.softcap is not None:
            score = call.softcap * torch.tanh(score / call.softcap)
        if alibi is not None:
            score = score - alibi[b, h, i, j] * (i + _offset(call) - j).abs()
        if bias is not None:
            score = score + bias[b, h, i, j]
            visible = visible & (score != -math.inf)
        for flags in mask, key_mask:
            visible = visible if flags is None else visible & flags[b, h, i, j]
        fault = None if mask_fault is None else visible & mask_fault(b, h, i, j) & ~full[b, h, i // height, j // width]
        if score_fault is not None:
            own_fault = visible & score_fault(b, h, i, j, score.detach())
            fault = own_fault if fault is None else fault | own_fault
        if trial is not None:  # where the function itself hides a pair, its slopes may be NaN
            visible = visible & (trial(b, h, i, j, score.detach()) != -math.inf)
        if own is not None:
            score = own(b, h, i, j, torch.where(visible, score, 0.0), visible=visible)
        score = torch.where(visible, score, -math.inf)
        return score if fault is None else torch.where(fault, math.nan, score)

    return score_mod


def _block_mask(call: AttentionCall) -> flex.BlockMask:
    lengths, (height, width) = (call.q.shape[-2], call.k.shape[-2]), call.block_shape or (BLOCK, BLOCK)
    first = torch.arange(ceil_div(lengths[0], height), device=call.q.device)[:, None] * height
    key = torch.arange(ceil_div(lengths[1], width), device=call.q.device) * width
    live = _in_window(call, first, first + height - 1, key, key + width - 1).expand(1, 1, len(first), len(key))
    full, mask_mod = live, None
    if call.blocks is not None:
        blocks = one_batch_axis(call.blocks, tuple(call.q.shape[:-3]))
        live = live & blocks[..., ::2]
        full, own = live & blocks[..., 1::2], _scalar_code(parse(call.mask_mod), call.mask_floats, call.mask_integers)
        fault = _fault_code(call.mask_mod, call.mask_floats, call.mask_integers)

        def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return own(b, h, i, j) if fault is None else own(b, h, i, j) | fault(b, h, i, j)

    return flex_mask(live, full, BLOCK_SIZE=(height, width), mask_mod=mask_mod, seq_lengths=lengths)


def _attend(q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Any:
    return flex.flex_attention(q, k, v, **settings)


@functools.lru_cache(256)
def _compiled(score_mod: str, mask_mod: str) -> Callable[..., Any]:
    """torch.compile gives up on a code object after a few variants, so each pair of functions has its own."""
    code = _attend.__code__.replace(co_name=f"flex_{abs(hash((score_mod, mask_mod)))}")
    return torch.compile(types.FunctionType(code, globals()))


def attend_by_flex(call: AttentionCall, with_lse: bool) -> tuple[Tensor, ...]:
    q, k, v, scale, batch = call.q, call.k, call.v, call.scalar_scale, tuple(call.q.shape[:-3])
    if call.scales is not None:
        q, scale = (q * call.scales).to(q.dtype), 1.0
    if call.key_mask is not None or call.left is not None or call.right is not None:  # padding may hold NaN
        keys = torch.arange(k.shape[-2], device=k.device)[:, None]
        is_real = _in_window(call, 0, q.shape[-2] - 1, keys, keys)
        is_real = is_real if call.key_mask is None else is_real & call.key_mask.mT
        k, v = torch.where(is_real, k, 0.0), torch.where(is_real, v, 0.0)
    q, k, v = [one_batch_axis(x, batch).expand(math.prod(batch), *x.shape[-3:]) for x in (q, k, v)]
    run = _attend if arrays.is_compiling() else _compiled(call.score_mod, call.mask_mod)
    settings = {"score_mod": _score_mod(call), "block_mask": _block_mask(call), "scale": scale, "enable_gqa": True}
    found = run(q, k, v, **settings, return_aux=flex.AuxRequest(lse=True) if with_lse else None)
    parts = (found[0], found[1].lse[..., None]) if with_lse else (found,)
    if (has_checks(call.score_mod) or has_checks(call.mask_mod)) and arrays.has_values(q) and parts[0].isnan().any():
        reference.weights(arrays, call)  # which raises if a fault is the cause
    return tuple([part.reshape(*batch, *part.shape[1:]) for part in parts])
