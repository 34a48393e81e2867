"""A mask function, with a summary of it for each block of queries and keys."""

from dataclasses import dataclass, field
from typing import Any

from heedful._core.arrays import Array

BLOCK = 128  # as in FlexAttention, whose GPU kernels need a multiple of their tiles


def _static() -> Any:
    return field(metadata={"static": True})  # to JAX, which takes this class as an argument of a jitted function


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """What `heedful.block_mask` returns, for `attention`'s `mask`. It keeps the values that its function captured."""

    # (batch or 1, heads or 1, query blocks, 2 * key blocks): for each block, whether any pair is kept, and whether all
    _blocks: Array
    _floats: Array
    _integers: Array
    _text: str = _static()
    _block_shape: tuple[int, int] = _static()
    q_length: int = _static()
    k_length: int = _static()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, heads, queries, keys), with 1 for an axis along which it is the same."""
        return self._blocks.shape[0], self._blocks.shape[1], self.q_length, self.k_length

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape})"
