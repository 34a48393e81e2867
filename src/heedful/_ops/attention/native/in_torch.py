"""The "native" backend: PyTorch's own fused attention, corrected to our rules for padding and empty rows."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._core.fallback import warn_once
from heedful._core.operation import Wanted
from heedful._core.signature import Takes
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.fused import run_kernels
from heedful._frameworks.torch.private import SDPA
from heedful._ops.attention import reference
from heedful._ops.attention.paths import OWN_PATHS
from heedful._ops.attention.spec import SIGNATURE, AttentionCall
from heedful._ops.attention.visibility import in_reach, intersect, places, without_unreachable

_TAKES = Takes(SIGNATURE, "bias scales mask key_mask offsets q_offset left right scale dropout heads_last")


def native_refusal(call: AttentionCall, wanted: Wanted) -> str | None:
    lacking = {
        "return_lse": wanted,
        "a dropout of 1": call.dropout == 1,
        "float64": call.q.dtype == torch.float64,
        "forward-mode derivatives": arrays.has_tangents(SIGNATURE.arrays(call).values()),
        "empty inputs": call.q.numel() == 0 or call.k.numel() == 0,
    }
    names = _TAKES.untaken(call) + [name for name, asked in lacking.items() if asked]
    return f"PyTorch's fused attention cannot serve {' or '.join(names)}" if names else None


def one_batch_axis(array: Tensor, batch: tuple[int, ...]) -> Tensor:
    """SDPA fuses four axes only."""
    array = array[(None,) * (len(batch) + 3 - array.ndim)]
    if all(size == 1 for size in array.shape[:-3]):
        return array.reshape(1, *array.shape[-3:])
    return array.expand(*batch, *array.shape[-3:]).flatten(0, -4)


def _without_idle_window(call: AttentionCall) -> AttentionCall:
    """Drop a right bound that hides nothing, as causality does for one new token."""
    offset = call.k.shape[-2] - call.q.shape[-2] if call.q_offset is None else call.q_offset
    idle = call.offsets is None and call.right is not None and offset + call.right >= call.k.shape[-2] - 1
    return call._replace(right=None) if idle else call


def _is_top_left_causal(call: AttentionCall) -> bool:
    top_left = call.q.shape[-2] == call.k.shape[-2] if call.q_offset is None else call.q_offset == 0
    others = call.left, call.mask, call.key_mask, call.bias, call.offsets
    return call.right == 0 and all(x is None for x in others) and top_left


def needs_no_mask(call: AttentionCall) -> bool:
    call = _without_idle_window(call)
    restrictions = call.left, call.right, call.mask, call.key_mask, call.bias
    return _is_top_left_causal(call) or all(x is None for x in restrictions)


class _SecondDerivatives(torch.autograd.Function):
    """SDPA's fused gradients cannot be differentiated. When a graph of them is asked for, these go around it."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, call: AttentionCall, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        saved_apart: dict[str, Any] = dict.fromkeys(SIGNATURE.differentiable)
        ctx.call = call._replace(**saved_apart)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return d_out, *[None] * (1 + len(SIGNATURE.differentiable))
        # Views, whose gradients stay apart even if q, k and v are one tensor.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        call = ctx.call._replace(**dict(zip(SIGNATURE.differentiable, inputs, strict=True)))
        if d_out.is_cpu:
            out = run_kernels("cpu", OWN_PATHS, call, ()).out
        else:
            warn_once("the reference", "the fused kernels have no second derivative here")
            out = reference.attend(arrays, call).out
        trained = [x for x, needed in zip(inputs, ctx.needs_input_grad[2:], strict=True) if needed]
        gradients = iter(torch.autograd.grad(out, trained, d_out, create_graph=True))
        return None, None, *(next(gradients) if needed else None for needed in ctx.needs_input_grad[2:])


def attend_natively(call: AttentionCall, warn: bool) -> Tensor:
    out = _by_sdpa(call, warn)
    if out.requires_grad and not call.dropout and not arrays.is_traced():  # no formula can repeat SDPA's dropout
        return _SecondDerivatives.apply(out, call, *[getattr(call, name) for name in SIGNATURE.differentiable])
    return out


def _by_sdpa(call: AttentionCall, warn: bool) -> Tensor:
    call = _without_idle_window(call)
    q, k, v, scale = call.q, call.k, call.v, call.scalar_scale
    is_causal, mask, sees_keys = False, None, None
    if _is_top_left_causal(call):
        is_causal = True
        k, v = k[..., : q.shape[-2], :], v[..., : q.shape[-2], :]
    elif not needs_no_mask(call):
        if warn and (call.left is not None or call.right is not None):
            warn_once("a dense mask", "PyTorch's fused attention takes this window or causal rule in no other form")
        reach = in_reach(call, places(arrays, call))
        k, v = without_unreachable(arrays, reach, k), without_unreachable(arrays, reach, v)
        mask = intersect(reach, call.mask, None if call.bias is None else call.bias != -math.inf)
    if mask is not None:
        sees_keys = mask.any(-1, keepdim=True)
        q = torch.where(sees_keys, q, 0.0)
        if call.bias is None:
            mask = mask | ~sees_keys  # what SDPA makes of an empty row differs between its kernels
        else:
            bias = call.bias.clamp(min=torch.finfo(q.dtype).min) if call.bias.dtype != q.dtype else call.bias
            mask = torch.where(sees_keys, torch.where(mask, bias.to(q.dtype), -math.inf), 0.0)
        mask = mask.expand(*mask.shape[:-1], k.shape[-2])

    if call.scales is not None or scale <= 0:  # SDPA's causal kernel gives NaN for such a scale
        q, scale = (q * (scale if call.scales is None else call.scales)).to(q.dtype), 1.0

    batch = tuple(q.shape[:-3])
    # Comparisons of symbolic sizes are not bools until something branches on them.
    grouped = True if q.shape[-3] != k.shape[-3] else False  # noqa: SIM210
    if grouped and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # The one fused kernel that takes these has no grouped heads, and SDPA would form all the weights instead.
        k, v = (array.repeat_interleave(q.shape[-3] // array.shape[-3], -3) for array in (k, v))
        grouped = False
    out_shape = *q.shape[:-1], v.shape[-1]
    q, k, v = (one_batch_axis(array, batch) for array in (q, k, v))
    out = SDPA(
        q,
        k,
        v,
        attn_mask=None if mask is None else one_batch_axis(mask, batch),
        dropout_p=call.dropout,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=grouped,
    ).reshape(out_shape)
    return out if sees_keys is None else torch.where(sees_keys, out, 0.0)
