"""When PyTorch's own kernel is the better choice for a call that ours could serve."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from heedful._core.operation import Native, Wanted
from heedful._cpu.runtime.verdicts import ours_is_faster
from heedful._cpu.target import TARGET
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.fused import run_kernels
from heedful._ops.attention.native.flex import attend_by_flex, flex_refusal
from heedful._ops.attention.native.in_torch import attend_natively, native_refusal, needs_no_mask
from heedful._ops.attention.native.packed import MOST_IN_A_GRID_AXIS, WIDEST_HEAD, is_aligned
from heedful._ops.attention.paths import OWN_PATHS
from heedful._ops.attention.spec import AttentionCall

# Our CPU kernels multiply in float32. These features multiply half precision several times as fast.
_MATRIX_UNITS = {torch.bfloat16: {"amx-bf16", "bf16"}, torch.float16: {"amx-fp16"}}
_MATRIX_UNIT_DTYPES = {dtype for dtype, features in _MATRIX_UNITS.items() if features & TARGET.features}
_MATRIX_UNIT_DTYPES |= {torch.float32} if TARGET.is_apple_silicon else set()
_LEAST_QUERIES = 128
_MOST_DECODED_QUERIES = 32


@functools.cache
def _sdpa_wins(dtype: torch.dtype, trains: bool) -> bool:
    """Whether PyTorch uses the unit depends on its build, and on what the system allows."""

    def step(attend: Callable[[], torch.Tensor]) -> Callable[[], Any]:
        return (lambda: torch.autograd.grad(attend(), rows, rows)) if trains else attend

    # The hooks set aside those of a checkpoint, whose repeat would not find these tensors saved.
    with (
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
        torch.autocast("cpu", enabled=False),
    ):
        rows = torch.full((1, 8, 512, 64), 0.1, dtype=dtype, device="cpu", requires_grad=trains)
        call = AttentionCall(rows, rows, rows)
        runs = step(lambda: run_kernels("cpu", OWN_PATHS, call, ()).out), step(lambda: attend_natively(call, False))
        task = "training" if trains else "inference"
        return not ours_is_faster(f"attention-{arrays.dtype_name(rows)}-{task}-{torch.__version__}", runs)


def _is_plain_float32_padding(call: AttentionCall) -> bool:
    """SDPA multiplies float32 on tensor cores, which outweighs its copies of the inputs unless the queries are few."""
    others = call.left, call.right, call.mask, call.bias
    is_float32 = call.q.is_cuda and call.q.dtype == torch.float32
    return is_float32 and all(x is None for x in others) and call.q.shape[-2] > _MOST_DECODED_QUERIES


def _may_be_faster(call: AttentionCall) -> bool:
    return call.q.is_cuda or (
        call.q.dtype in _MATRIX_UNIT_DTYPES and not arrays.is_traced() and call.q.shape[-2] >= _LEAST_QUERIES
    )


def _is_faster(call: AttentionCall) -> bool:
    """One of PyTorch's fused kernels must take the tensors as they are, and it does not say when none does."""
    q, k, v = call.q, call.k, call.v
    if not _may_be_faster(call) or call.scales is not None or call.indices is not None:
        return False
    if not (needs_no_mask(call) or _is_plain_float32_padding(call)):
        return False
    dim = q.shape[-1]
    if not (dim == v.shape[-1] and dim % 8 == 0 and dim <= WIDEST_HEAD and all(x.stride(-1) == 1 for x in (q, k, v))):
        return False
    if q.is_cuda:
        groups_fit = q.dtype != torch.float32 or q.shape[-3] == k.shape[-3]
        return (
            groups_fit
            and all(map(is_aligned, (q, k, v)))
            and max(math.prod(q.shape[:-3]), q.shape[-3]) <= MOST_IN_A_GRID_AXIS
        )
    if arrays.has_tangents((q, k, v)) or call.dropout:
        return False
    return _sdpa_wins(q.dtype, any(map(arrays.requires_gradient, (q, k, v))))


def _refusal(call: AttentionCall, wanted: Wanted) -> str | None:
    return native_refusal(call, wanted) if call.indices is None else flex_refusal(call, wanted)


def _run(call: AttentionCall, wanted: Wanted, warn: bool) -> tuple[torch.Tensor, ...]:
    return (attend_natively(call, warn),) if call.indices is None else attend_by_flex(call, bool(wanted))


SDPA_KERNEL = Native(_refusal, _run, _is_faster, _may_be_faster)
