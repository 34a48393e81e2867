"""The arrays between a layer's stages."""

from typing import NamedTuple

from heedful._core.operands import ArrayType
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.target import padded


class Rows(NamedTuple):
    """A scratch array with a row for each token. All the layers share it."""

    name: str
    heads: int
    dim: int
    is_float32: bool = True  # or else it has attention's dtype
    is_padded: bool = False  # to whole vectors
    is_zeroed: bool = False  # since the rows of skipped tokens are read too

    def __str__(self) -> str:
        return f"{self.name} {self.heads} x {self.dim}{' floats' * self.is_float32}{' padded' * self.is_padded}"


class Scratch:
    def __init__(self, samples: int, length: int, heads_dtype: str, threads: int) -> None:
        self.samples, self.length, self.heads_dtype, self.threads = samples, length, heads_dtype, threads
        self.results: dict[str, Result] = {}
        self.aliases: dict[str, tuple[str, Result]] = {}

    def type_of(self, rows: Rows) -> ArrayType:
        dtype = "float32" if rows.is_float32 else self.heads_dtype
        return ArrayType(dtype, (self.samples, rows.heads, self.length, rows.dim))

    def add(self, rows: Rows) -> None:
        width, is_zeroed = (
            padded(rows.dim) if rows.is_padded else rows.heads * rows.dim,
            rows.is_zeroed and self.length > 1,
        )
        self.results[str(rows)] = result((self.samples, self.length, width), self.type_of(rows).dtype, zeroed=is_zeroed)

    def named(self, name: str, layout: Result) -> str:
        """For an array that every stage which asks for the same shares."""
        self.results[f"{name} {layout.shape}"] = layout
        return f"{name} {layout.shape}"

    def by_heads(self, rows: Rows, is_packed: bool = False) -> str:
        """Its name as (batch, heads, length, head size); or packed, with all the samples' rows in one."""
        (dtype, shape), name = self.type_of(rows), f"{rows} by heads{' packed' * is_packed}"
        shape = (1, rows.heads, self.samples * self.length, rows.dim) if is_packed else shape
        self.aliases[name] = str(rows), result(shape, dtype, heads_last=True)
        return name
