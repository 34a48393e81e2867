"""`heedful::check_values`: the operator that checks values in a compiled, traced or transformed call on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._core.values import RULES
from heedful._frameworks import numpy as numpy_front

_LIBRARY = torch.library.Library("heedful", "FRAGMENT")


def _nothing(rule: str, name: str, values: Sequence[Tensor], mapped_axes: int) -> Tensor:
    """False, which changes no array that it is added to."""
    return values[0].new_zeros((), dtype=torch.bool)


def _check(rule: str, name: str, values: Sequence[Tensor], mapped_axes: int) -> Tensor:
    if values[0].is_cpu:  # an exported program may have been moved to a GPU
        found: list[Any] = [(x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True) for x in values[:-1]]
        for sample in itertools.product(*map(range, values[0].shape[:mapped_axes])):
            RULES[rule](numpy_front, name, *[x[*sample, ...] for x in found], *values[-1].shape[mapped_axes:-1])
    return _nothing(rule, name, values, mapped_axes)


def _mapped(info: Any, axes: Sequence[Any], rule: str, name: str, values: Sequence[Tensor], mapped_axes: int) -> Any:
    stacked = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(values, axes[2], strict=True)
    ]
    return torch.ops.heedful.check_values(rule, name, stacked, mapped_axes + 1), None


_LIBRARY.define(
    "check_values(str rule, str name, Tensor[] values, int mapped_axes) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
_LIBRARY.impl("check_values", _check, "CompositeExplicitAutograd")
torch.library.register_fake("heedful::check_values", _nothing, lib=_LIBRARY)
torch.library.register_vmap("heedful::check_values", _mapped, lib=_LIBRARY)


def checked_when_run(result: Tensor, rule: str, name: str, values: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    if not result.is_cpu:
        return result
    # The sizes travel as the shape of one more, empty tensor: jit.trace follows shapes, but would freeze numbers.
    tensors = [*[x.detach() for x in values], torch.empty((*sizes, 0), device="cpu")]
    return result + torch.ops.heedful.check_values(rule, name, tensors, 0)
