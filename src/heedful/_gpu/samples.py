"""Random calls on the CPU that have another call's options, dtypes and head sizes, and so need the same kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._core.signature import Signature
from heedful._core.strides import ceil_div

SEQUENCES = 3  # of a packed sample


def random_tensor(shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """Normal numbers, mostly true flags, or small integers. The program's own generator is left as it is."""
    generator = torch.Generator("cpu").manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    if dtype == torch.bool:
        return values > -1
    return values.to(dtype) if dtype.is_floating_point else (values * 9).abs().to(dtype)


def resized(signature: Signature, call: Any, lengths: Mapping[str, int], batch: int = 2) -> Any:
    """The named axes get these lengths, and the batch axes at most `batch`. What was broadcast still is."""
    tensors = {}
    for seed, (name, tensor) in enumerate(signature.arrays(call).items()):
        declared = signature.inputs[name]
        named: tuple[Any, ...] = (declared.own_axis, *declared.axes) if declared.own_axis else declared.axes
        shape = [min(size, batch) for size in tensor.shape[: -len(named)]]
        for axis, size in zip(named, tensor.shape[-len(named) :], strict=True):
            shape.append(1 if size == 1 and axis in declared.broadcasts else lengths.get(axis, size))
        tensors[name] = random_tensor(shape, tensor.dtype, seed)
    return call._replace(**tensors)


def head_counts(heads: int, kv_heads: int, new_kv_heads: int = 2) -> dict[str, int]:
    """In groups of the same size."""
    return {"heads": heads // kv_heads * new_kv_heads, "kv_heads": new_kv_heads}


def timed_head_counts(heads: int, kv_heads: int) -> dict[str, int]:
    """With a few thousand tokens, they fill a GPU."""
    return head_counts(heads, kv_heads, ceil_div(32 * kv_heads, heads))


def boundaries(like: Tensor, total: int) -> Tensor:
    """Of `SEQUENCES` unequal sequences."""
    return like.new_tensor([0, total // 5, total // 2, total]).expand(like.shape).contiguous()
