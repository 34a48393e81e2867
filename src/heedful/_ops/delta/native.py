"""The delta rule on a GPU, through flash-linear-attention's kernels."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from heedful._core.operation import Native, Wanted
from heedful._core.signature import Takes
from heedful._frameworks.torch import arrays
from heedful._ops.delta.spec import SIGNATURE, DeltaCall

_TAKES = Takes(SIGNATURE, "beta log_decay channel_log_decay state scale normalize_qk with_state heads_last")
_LARGEST_HEAD = 256
_LEAST_LOG_DECAY = -100.0  # it subtracts running sums of them, which -inf would make NaN
_DEVICE = "cuda"


@functools.cache
def _library() -> Any:
    """Its operations, unless it is absent, or is heedful's own stand-in."""
    try:
        ops = importlib.import_module("fla.ops")
    except ImportError:
        return None
    functions = [getattr(ops, name, None) for name in ("chunk_gated_delta_rule", "chunk_kda")]
    return ops if all(x is not None and not x.__module__.startswith("heedful.") for x in functions) else None


def _refusal(call: DeltaCall, wanted: Wanted) -> str | None:
    if call.q.device.type != _DEVICE or call.q.dtype not in (torch.bfloat16, torch.float16):
        return "flash-linear-attention's kernels are for half precision on a GPU"
    if untaken := _TAKES.untaken(call):
        return f"flash-linear-attention is not given {' or '.join(untaken)}"
    if call.q.ndim != 4 or 0 in call.v.shape or max(call.q.shape[-1], call.v.shape[-1]) > _LARGEST_HEAD:
        return f"flash-linear-attention needs one batch axis, some tokens, and heads of up to {_LARGEST_HEAD}"
    if arrays.is_compiling() or not arrays.is_plain_eager() or arrays.has_tangents(SIGNATURE.arrays(call).values()):
        return "flash-linear-attention is used only in plain eager calls"
    return None if _library() else "flash-linear-attention is not installed"


def _run(call: DeltaCall, wanted: Wanted, warn: bool) -> tuple[Tensor, ...]:
    tokens, has_channels = call.v.shape[:-1], call.channel_log_decay is not None
    q, k = (x.repeat_interleave(tokens[1] // x.shape[1], 1) if x.shape[1] < tokens[1] else x for x in (call.q, call.k))
    decay = q.new_zeros((*tokens, q.shape[-1] if has_channels else 1), dtype=torch.float32)
    decay = sum((x for x in (call.log_decay, call.channel_log_decay) if x is not None), decay).clamp(
        min=_LEAST_LOG_DECAY
    )
    given = {"q": q, "k": k, "v": call.v, "g": decay if has_channels else decay[..., 0]}
    given["beta"] = call.beta[..., 0].expand(tokens)
    out, state = getattr(_library(), "chunk_kda" if has_channels else "chunk_gated_delta_rule")(
        **{name: x.transpose(1, 2).contiguous() for name, x in given.items()},
        scale=call.scalar_scale,
        initial_state=None if call.state is None else call.state.contiguous(),
        output_final_state=call.with_state,
        use_qk_l2norm_in_kernel=call.normalize_qk,
    )
    return out.transpose(1, 2), state


FLA_KERNELS = Native(_refusal, _run)
