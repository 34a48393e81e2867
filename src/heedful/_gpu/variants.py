"""What a kernel is compiled for.

Left to itself, Triton compiles anew whenever an integer in a job becomes 1 or a multiple of 16, as lengths and strides
do all the time. So a kernel is compiled for a *typical* job, whose integers promise only what pays, and then launched
with the real one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from heedful._gpu.operands import Columns, Operand

# The fields whose alignment lets loads and stores move 16 bytes at a time. Others have a few numbers for each token.
_ALIGNMENT_PAYS = frozenset(
    {"q", "k", "v", "out", "d_q", "d_k", "d_v", "d_out", "d_rows", "bias", "d_bias", "mask", "partial_sums", "sums"}
    | {"extra_keys", "extra_values", "projection", "projection_rest", "k_stride", "v_stride"}
)
_ALIGNMENT, _INT32_END = 16, 2**31
_IS_ROCM = bool(torch.version.hip)


class _Layout(NamedTuple):
    """All that a kernel may assume of an operand."""

    dtype: torch.dtype
    is_aligned: bool  # its address, and every stride but those that are one
    is_wide: bool  # a stride needs 64 bits
    head_is_one: bool
    row_is_one: bool
    column_is_one: bool
    inner_axes: int
    is_small: bool  # ROCm has cheaper loads from a storage of under 2 GB


@dataclass(frozen=True)
class _Pointer:
    """To Triton's compiler, it is a tensor."""

    dtype: torch.dtype
    address: int
    is_small: bool

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return 0 if self.is_small else _INT32_END


def layout_of(name: str, array: Operand) -> tuple[Any, ...]:
    """A `_Layout`'s fields. Each launch needs them, and a plain tuple is the quickest to make."""
    tensor, sample, inner_axes, head, row, column = array
    bits, lengths = sample | (0 if head == 1 else head) | (0 if row == 1 else row) | (0 if column == 1 else column), 0
    for length, stride in inner_axes:
        bits, lengths = bits | stride, lengths | length
    is_aligned = name in _ALIGNMENT_PAYS and (bits | tensor.data_ptr()) % _ALIGNMENT == 0
    is_small = _IS_ROCM and tensor.untyped_storage().nbytes() < _INT32_END
    is_wide = bits | lengths >= _INT32_END
    return tensor.dtype, is_aligned, is_wide, head == 1, row == 1, column == 1, len(inner_axes), is_small


def _typical_integer(is_aligned: bool, is_wide: bool) -> int:
    return _ALIGNMENT + (0 if is_aligned else 1) + (2**32 if is_wide else 0)


def _integer_for(name: str, value: int) -> int:
    return _typical_integer(name in _ALIGNMENT_PAYS and value % _ALIGNMENT == 0, not -_INT32_END <= value < _INT32_END)


def _names(record: Any) -> Any:
    return getattr(record, "_fields", None) or [""] * len(record)


def variant_of(record: Any) -> tuple[Any, ...]:
    """It is the same for two jobs if they have the same `typical` one."""
    facts: list[Any] = []
    for name, value in zip(_names(record), record, strict=True):
        kind = type(value)
        if value is None:
            facts.append(None)
        elif kind is Operand:
            facts.append(layout_of(name, value))
        elif kind is tl.constexpr:
            facts.append((value.value,))
        elif kind is int:
            facts.append(_integer_for(name, value))
        elif kind is Columns:
            facts.append((value.size.value, value.width.value))
        else:
            facts.append(variant_of(value) if isinstance(value, tuple) else kind)
    return tuple(facts)


def _typical_operand(layout: _Layout) -> Operand:
    stride, length = _typical_integer(layout.is_aligned, layout.is_wide), _typical_integer(False, layout.is_wide)
    pointer = _Pointer(layout.dtype, _typical_integer(layout.is_aligned, False), layout.is_small)
    ones = layout.head_is_one, layout.row_is_one, layout.column_is_one
    head, row, column = (1 if is_one else stride for is_one in ones)
    return Operand(pointer, stride, ((length, stride),) * layout.inner_axes, head, row, column)


def typical(value: Any, name: str = "") -> Any:
    if type(value) is Operand:
        return _typical_operand(_Layout(*layout_of(name, value)))
    if type(value) is int:
        return _integer_for(name, value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(typical, value, _names(value)))
    return value
