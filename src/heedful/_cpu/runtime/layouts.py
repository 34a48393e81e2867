"""How the arrays that kernels fill lie in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from heedful._core.checks import Shape
from heedful._core.strides import dense_strides

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "bool": 1, "uint8": 1, "int32": 4, "int64": 8}
# As NumPy does for its arrays: faulting a fresh result in 4 KB at a time can cost a tenth of the call, or more.
WORTH_HUGE_PAGES, MADV_HUGEPAGE = 4 << 20, 14


class Result(NamedTuple):
    """An array that a program fills."""

    dtype: str
    shape: Shape
    strides: tuple[int, ...]  # in elements
    fill: float | None  # what it holds beforehand

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


def result(shape: Sequence[int], dtype: str = "float32", heads_last: bool = False, zeroed: bool = False) -> Result:
    return Result(dtype, tuple(shape), dense_strides(shape, heads_last), 0 if zeroed else None)
