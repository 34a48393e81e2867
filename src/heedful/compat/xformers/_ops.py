"""The values of `op`. Each names one of xformers' kernels, and here only the dtypes of split-K's differ."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

__all__ = [
    "AttentionOp",
    "AttentionOpBase",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "ck",
    "ck_decoder",
    "ck_splitk",
    "cutlass",
    "flash",
    "flash3",
    "triton_splitk",
]


@dataclass(frozen=True)
class AttentionOpBase:
    NAME: str


AttentionOp = tuple[AttentionOpBase | None, AttentionOpBase | None]
ck, ck_decoder, ck_splitk, cutlass, flash, flash3, triton_splitk = (
    SimpleNamespace(FwOp=AttentionOpBase(f"{name}F"), BwOp=AttentionOpBase(f"{name}B"))
    for name in ("ck", "ck_decoder", "ck_splitk", "cutlass", "flash", "flash3", "triton_splitk")
)
MemoryEfficientAttentionCkOp = ck.FwOp, ck.BwOp
MemoryEfficientAttentionCutlassFwdFlashBwOp = cutlass.FwOp, flash.BwOp
MemoryEfficientAttentionCutlassOp = cutlass.FwOp, cutlass.BwOp
MemoryEfficientAttentionFlashAttentionOp = flash.FwOp, flash.BwOp
MemoryEfficientAttentionSplitKCkOp = ck_splitk.FwOp, ck.BwOp


def is_split_k(op: Any) -> bool:
    return (op[0] if isinstance(op, tuple | list) else op) == triton_splitk.FwOp


def check_op(op: Any) -> None:
    if not all(x is None or isinstance(x, AttentionOpBase) for x in (op if isinstance(op, tuple | list) else (op,))):
        raise ValueError(f"op must be None or one of xformers' own, since heedful picks its kernel, got {op!r}")
