"""A weight in one of the packed formats: making it, finding its parts, and unpacking it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.products.formats import Format, nearest_entries
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._ops.transformer.cpu.plan import packing_image, rounded_up, unpacking_image

_FEW_ROWS = 64  # Python checks so many sooner than PyTorch does
PART_DTYPES = {"values": "uint8", "scales": "float32", "columns": "bfloat16"}


def packed_size(form: Format, shape: Sequence[int]) -> int:
    """In bytes, for (..., outputs, inputs)."""
    return math.prod(shape[:-2]) * form.layout(*shape[-2:]).size


class Packed:
    """Of a matrix, (outputs, inputs), or of one for each expert. `memory` holds their bytes, one after another."""

    def __init__(self, form: Format, shape: Sequence[int], memory: Tensor) -> None:
        self.form, self.shape, self.memory = form, tuple(shape), memory
        self.layout = form.layout(*shape[-2:])
        self.parts = list(PART_DTYPES)[: 2 + form.has_columns]

    def place_of(self, part: str, first_row: int = 0, is_stacked: bool = False) -> tuple[int, ...]:
        """Its address and strides. If `is_stacked`, the first is from one matrix to the next."""
        start, (columns, values, row_bytes, size) = self.memory.data_ptr(), self.layout
        address, *strides = {
            "values": (start + values + first_row * row_bytes, size, row_bytes, 1),
            "scales": (start + 4 * first_row, size // 4, 1),
            "columns": (start + columns, size // 2, 1),
        }[part]
        return address, *strides[not is_stacked :]

    def words(self, is_stacked: bool = False) -> list[int]:
        return [word for part in self.parts for word in self.place_of(part, 0, is_stacked)]

    def of_expert(self, number: int) -> "Packed":
        return Packed(self.form, self.shape[1:], self.memory.view(self.shape[0], -1)[number])

    def rows(self, chosen: Tensor, dtype: torch.dtype) -> Tensor:
        """Of one matrix, as floats."""
        flat, (rows, depth) = chosen.reshape(-1).long(), self.shape
        out = torch.empty(*chosen.shape, depth, dtype=dtype, device="cpu")
        if not (count := len(flat)):
            return out
        listed = flat.tolist() if count <= _FEW_ROWS else [int(x) for x in flat.aminmax()]
        least, most = min(listed), max(listed)
        if least < 0 or most >= rows:
            raise IndexError(f"index out of range: got {least if least < 0 else most}, for a table of {rows} rows")
        image = unpacking_image(self.form, rounded_up(count), depth, arrays.DTYPE_NAMES[dtype], TENSORS.threads())
        TENSORS.run_frame(image, [count, out.data_ptr(), 0, depth, 1, *self.words(True), *TENSORS.place_of(flat)])
        return out

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        if len(self.shape) == 2:
            return self.rows(torch.arange(self.shape[0], device="cpu"), dtype)
        return torch.stack([self.of_expert(number).unpacked(dtype) for number in range(self.shape[0])])


@functools.cache
def _nearest_entries() -> list[Any]:
    return [word for x in nearest_entries() for word in (x.ctypes.data, x.shape[1], 1)]


def pack(weight: Tensor, form: Format) -> Packed:
    """It is plain memory on the CPU, (outputs, inputs) or a stack of such, with any strides."""
    with torch.inference_mode(False):
        packed = Packed(
            form, weight.shape, torch.zeros(packed_size(form, weight.shape), dtype=torch.uint8, device="cpu")
        )
    shape, strides = (1, *weight.shape)[-3:], (0, *weight.stride())[-3:]
    image = packing_image(form, shape, arrays.dtype_name(weight), TENSORS.threads())
    TENSORS.run_frame(
        image, [shape[1], private.address_to_read(weight), *strides, *packed.words(True), *_nearest_entries()]
    )
    return packed
