"""A mask function, with a summary of it for each block of queries and keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from heedful._core.arrays import Array

BLOCK = 128  # as in FlexAttention, whose GPU kernels need a multiple of their tiles


class Origin(NamedTuple):
    """What a mask was made from. Each call looks whether what the function captures has changed."""

    mask_mod: Callable[..., Any]
    framework: str  # that it is written in
    device: Any  # as it was given
    numbers: tuple[Any, ...]  # the Python numbers that it used
    snapshot: Any  # of its variables, if it is a plain function
    ticket: Any  # an array by which a compiled program finds the mask; None if it was made in one


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """What `heedful.block_mask` returns, for `attention`'s `mask`."""

    # (batch or 1, heads or 1, query blocks, 2 * key blocks): for each block, whether any pair is kept, and whether all
    _blocks: Array
    _floats: Array
    _integers: Array
    _text: str
    _block_shape: tuple[int, int]
    q_length: int
    k_length: int
    _origin: Origin | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, heads, queries, keys), with 1 for an axis along which it is the same."""
        return self._blocks.shape[0], self._blocks.shape[1], self.q_length, self.k_length

    def __getstate__(self) -> dict[str, Any]:
        """A copy has values of its own, and no function."""
        return {name: value for name, value in vars(self).items() if name != "_origin"}

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape})"
