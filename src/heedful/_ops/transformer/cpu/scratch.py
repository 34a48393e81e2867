"""The arrays through which a stack's stages hand on their results."""

from typing import NamedTuple

from heedful._core.operands import ArrayType
from heedful._cpu.runtime.layouts import Result, result


class Batch(NamedTuple):
    dtype: str
    samples: int
    length: int  # at least the true one
    has_key_mask: bool


class Scratch:
    """Each has a row for each token. All the layers share them."""

    def __init__(self, batch: Batch, heads_dtype: str) -> None:
        self.batch, self.heads_dtype = batch, heads_dtype
        self.results: dict[str, Result] = {}
        self.aliases: dict[str, tuple[str, Result]] = {}

    def rows(self, name: str, width: int, dtype: str = "float32") -> str:
        self.results[name] = result((self.batch.samples, self.batch.length, width), dtype)
        return name

    def heads_type(self, heads: int, head_dim: int) -> ArrayType:
        return ArrayType(self.heads_dtype, (self.batch.samples, heads, self.batch.length, head_dim))

    def by_heads(self, name: str, alias: str, heads: int, head_dim: int, dtype: str | None = None) -> str:
        """Under `alias` it is (batch, heads, length, head size)."""
        dtype = dtype or self.heads_dtype
        self.aliases[alias] = name, result(self.heads_type(heads, head_dim).shape, dtype, heads_last=True)
        return self.rows(name, heads * head_dim, dtype)
