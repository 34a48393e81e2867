"""The block-diagonal biases whose keys lie in a cache: padded, with gaps, or in pages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._ops.paged import paged_attention
from heedful.compat.xformers._blocks import Blocks, Lengths, as_one_row, check_one_row
from heedful.compat.xformers._rules import BOTTOM_RIGHT, last_keys


class BlockDiagonalPaddedKeysMask(Blocks):
    _IS_PADDED = True

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: None = None,
        *,
        device: torch.device | None = None,
    ) -> Self:
        if causal_diagonal is not None:
            raise ValueError("causal_diagonal must be None: causality follows from the lengths; leave it out")
        return cls(Lengths(q_seqlen), Lengths(kv_seqlen, kv_padding))

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: Any) -> Any:
        lengths = self.q_seqinfo.seqlen_py, self.k_seqinfo.seqlen_py
        return paged_type.from_seqlens(*lengths, block_tables, page_size)


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> Self:
        return cls(Lengths(q_seqlen), Lengths(kv_seqlen, kv_padding), window_left, window_right)

    def _rule(self) -> dict[str, Any]:
        return {"window": (self.window_left, self.window_right)}


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(Lengths(q_seqlen), Lengths(kv_seqlen, kv_padding), window_size)

    def _rule(self) -> dict[str, Any]:
        return last_keys(self._window_size)


class BlockDiagonalGappyKeysMask(Blocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqstarts: Sequence[int], kv_seqlen: Sequence[int], *, device: Any = None
    ) -> Self:
        return cls(Lengths(q_seqlen), Lengths(kv_seqlen, starts=kv_seqstarts))

    def make_paged(self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: Any) -> Any:
        starts = [start - index * notional_padding for index, start in enumerate(self.k_seqinfo.seqstart_py)]
        return paged_type.from_seqlens(
            self.q_seqinfo.seqlen_py, starts, self.k_seqinfo.seqlen_py, block_tables, page_size
        )


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


@dataclass
class _PagedBlocks(Blocks):
    """The keys are pages, end to end. A block's keys lie among those of its own row of `block_tables`."""

    block_tables: Tensor
    page_size: int

    def _own_intervals(self) -> Iterable[tuple[int, int]]:
        return self.k_seqinfo.intervals()

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, Any]]:
        if queries != self.q_seqinfo.seqstart_py[-1]:
            raise ValueError(f"attn_bias describes {self.q_seqinfo.seqstart_py[-1]} queries, got {queries}")
        blocks, size = [], self.page_size
        for rows, own, table in zip(self.q_seqinfo.intervals(), self._own_intervals(), self.block_tables, strict=True):
            places = torch.arange(*own, device=table.device)
            blocks.append((slice(*rows), table[places // size] * size + places % size))
        return blocks

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Tensor:
        """It is as wide as the pages up to the last that is in use."""
        return super().materialize((*shape[:-1], (int(self.block_tables.max()) + 1) * self.page_size), dtype, device)

    def to(self, device: torch.device | str) -> Self:
        return replace(self, block_tables=self.block_tables.to(device))


class PagedBlockDiagonalPaddedKeysMask(_PagedBlocks):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Self:
        return cls(Lengths(q_seqlen), Lengths(kv_seqlen, block_tables.shape[1] * page_size), block_tables, page_size)

    def _own_intervals(self) -> Iterable[tuple[int, int]]:
        return [(0, length) for length in self.k_seqinfo.seqlen.tolist()]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """The pages are read in place, unless the call trains."""
        is_training = options.get("dropout") or any(map(arrays.requires_gradient, (q, k, v)))
        if is_training or k.shape[1] % self.page_size or q.shape[1] != self.q_seqinfo.seqstart_py[-1]:
            return super()._attend(q, k, v, **options)
        check_one_row(q, k, v)
        options.pop("dropout", None)
        pages = [x[0].unflatten(0, (-1, self.page_size)) for x in (k, v)]
        table, lengths, bounds = (
            x.to(q.device) for x in (self.block_tables, self.k_seqinfo.seqlen, self.q_seqinfo.seqstart)
        )
        options |= {"causal": False, "cu_seqlens_q": bounds, **self._rule()}
        return as_one_row(paged_attention(q[0], pages[0], pages[1], table, lengths, **options))


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


class PagedBlockDiagonalGappyKeysMask(_PagedBlocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqstarts: Sequence[int], kv_seqlen: Sequence[int], block_tables: Tensor,
        page_size: int, *, device: Any = None,
    ) -> Self:  # fmt: skip
        starts = [*kv_seqstarts[: len(kv_seqlen)], block_tables.shape[1] * page_size]
        return cls(Lengths(q_seqlen), Lengths(kv_seqlen, starts=starts), block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}
