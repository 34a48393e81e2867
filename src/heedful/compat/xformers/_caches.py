"""The block-diagonal biases whose keys lie in a cache: padded, with gaps, or in pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._ops.attention import attention
from heedful._ops.paged import paged_attention
from heedful.compat.xformers._blocks import Blocks, as_one_row, check_one_row, checked_slices, fits, total
from heedful.compat.xformers._lengths import Device, _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo, on_device
from heedful.compat.xformers._rules import BOTTOM_RIGHT, last_keys


def _padded_infos(
    q_seqlen: Sequence[int], padding: int, kv_seqlen: Sequence[int], device: Device = None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    keys = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, padding, device=device)
    return _SeqLenInfo.from_seqlens(q_seqlen, device=device), keys


class _CachedBlocks(Blocks):
    def _key_spans(self) -> tuple[Tensor, Tensor]:
        firsts = self.k_seqinfo.seqstart[:-1]
        return firsts, firsts + self.k_seqinfo.seqlen


class BlockDiagonalPaddedKeysMask(_CachedBlocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], causal_diagonal: Any = None, *,
        device: Device = None,
    ) -> Self:  # fmt: skip
        """As in xformers, `causal_diagonal` has no effect: causality follows from the lengths."""
        return cls(*_padded_infos(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: Any) -> Any:
        """The two biases share their lengths."""
        keys = replace(self.k_seqinfo, padding=block_tables.shape[1] * page_size)
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def _keys_by_block(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        used = on_device(self.k_seqinfo.seqlen, rows)
        return rows[0].unflatten(0, (self._count(), self.k_seqinfo.padding)), torch.zeros_like(used), used

    def _attend_on_host(self, blocks: list[Any], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        used, room = self.k_seqinfo.seqlen, self.k_seqinfo.padding
        if any(columns.stop - columns.start > room for _, columns in blocks):
            raise ValueError(f"sequence lengths must be from 0 to kv_padding = {room}, got {used.tolist()}")
        counts = {rows.stop - rows.start for rows, _ in blocks}
        if len(counts) != 1 or blocks[-1][0].stop != q.shape[1]:
            return super()._attend_on_host(blocks, q, k, v, options)
        # A step of decoding: the blocks are a batch as they lie.
        q, k, v = (x[0].unflatten(0, (len(blocks), -1)) for x in (q, k, v))
        options |= {"key_mask": torch.arange(room, device="cpu") < used[:, None], "q_offset": used - q.shape[1]}
        found = attention(q, k, v, layout="blhd", **self._rule(), **options)
        if options.get("return_lse"):
            return as_one_row((found[0].flatten(0, 1), found[1].transpose(0, 1).flatten(1)))
        return as_one_row(found.flatten(0, 1))


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> Self:
        return cls(*_padded_infos(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)

    def _rule(self) -> dict[str, Any]:
        return {"window": (self.window_left, self.window_right)}


@dataclass
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    causal_diagonal: Any = None  # xformers keeps it, and does not read it

    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(*_padded_infos(q_seqlen, kv_padding, kv_seqlen), window_size)

    def _rule(self) -> dict[str, Any]:
        return last_keys(self._window_size)


class BlockDiagonalGappyKeysMask(_CachedBlocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqstarts: Sequence[int], kv_seqlen: Sequence[int], *, device: Device = None
    ) -> Self:
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)

    def make_paged(self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: Any) -> Any:
        old = self.k_seqinfo
        starts = [start - index * notional_padding for index, start in enumerate(old.seqstart_py[:-1])]
        keys = _GappySeqInfo.from_seqlens_gappy([*starts, -1], old.seqlen_py, True, device="cpu")
        blocks = torch.arange(len(old.seqstart), dtype=torch.int32, device=old.seqstart.device)
        keys.seqstart = old.seqstart - notional_padding * blocks  # the tensors may be ahead of the lists
        keys.seqlen = keys.seqstart[:-1] + old.seqlen
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def _keys_by_block(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        firsts = on_device(self.k_seqinfo.seqstart, rows)[:-1]
        return rows, firsts, firsts + on_device(self.k_seqinfo.seqlen, rows)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


@dataclass
class _PagedBlocks(Blocks):
    """The keys are pages, end to end. A block's keys lie among those of its own row of `block_tables`."""

    block_tables: Tensor
    page_size: int

    def _first_keys(self, like: Tensor) -> Tensor:
        """Within each block's own pages. `seqlen` holds the ends."""
        return on_device(self.k_seqinfo.seqstart, like)[:-1]

    def _check_totals(self, queries: int, keys: int) -> None:
        if not fits(self.q_seqinfo, queries):
            raise ValueError(f"attn_bias describes {total(self.q_seqinfo)} queries, got {queries}")

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, Any]]:
        self._check_totals(queries, keys)
        blocks, size, ends = [], self.page_size, self.k_seqinfo.seqlen
        spans = checked_slices("keys", self._first_keys(ends), ends, self.block_tables.shape[1] * size)
        for rows, own, table in zip(self._query_slices(queries), spans, self.block_tables, strict=True):
            places = torch.arange(own.start, own.stop, device=table.device)
            blocks.append((rows, table[places // size] * size + places % size))
        return blocks

    def _keys_by_block(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table, ends = on_device(self.block_tables, rows), on_device(self.k_seqinfo.seqlen, rows)
        own, size = torch.arange(table.shape[1] * self.page_size, device=rows.device), self.page_size
        places = (table[:, own // size] * size + own % size).where(own < ends[:, None], 0)  # spare entries are junk
        return rows[0, places], self._first_keys(rows), ends

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Tensor:
        """It is as wide as the pages up to the last that is in use."""
        return super().materialize((*shape[:-1], (int(self.block_tables.max()) + 1) * self.page_size), dtype, device)

    def to(self, device: Device) -> Self:
        return replace(super().to(device), block_tables=self.block_tables.to(device))


class PagedBlockDiagonalPaddedKeysMask(_PagedBlocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int], block_tables: Tensor, page_size: int, *,
        device: Device = None,
    ) -> Self:  # fmt: skip
        room, device = block_tables.shape[1] * page_size, device or block_tables.device
        return cls(*_padded_infos(q_seqlen, room, kv_seqlen, device), block_tables, page_size)

    def _first_keys(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._count(), dtype=torch.int32)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """The pages are read in place, unless the call trains."""
        is_training = options.get("dropout") or any(map(arrays.requires_gradient, (q, k, v)))
        if is_training or k.shape[1] % self.page_size:
            return super()._attend(q, k, v, **options)
        check_one_row(q, k, v)
        self._check_totals(q.shape[1], k.shape[1])
        options.pop("dropout", None)
        pages = [x[0].unflatten(0, (-1, self.page_size)) for x in (k, v)]
        given = self.block_tables, self.k_seqinfo.seqlen, self.q_seqinfo.seqstart
        table, lengths, bounds = (on_device(x, q) for x in given)
        options |= {"causal": False, "cu_seqlens_q": bounds, **self._rule()}
        return as_one_row(paged_attention(q[0], pages[0], pages[1], table, lengths, **options))


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


class PagedBlockDiagonalGappyKeysMask(_PagedBlocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqstarts: Sequence[int], kv_seqlen: Sequence[int], block_tables: Tensor,
        page_size: int, *, device: Device = None,
    ) -> Self:  # fmt: skip
        starts, device = [*kv_seqstarts[: len(kv_seqlen)], -1], device or block_tables.device
        keys = _GappySeqInfo.from_seqlens_gappy(starts, kv_seqlen, True, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys, block_tables, page_size)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(old := self.k_seqinfo, _PaddedSeqLenInfo):  # an older pickle, whose `seqlen` is not the ends
            self.k_seqinfo = _GappySeqInfo.from_seqlens_gappy(old.seqstart_py, old.seqlen_py, True, device="cpu")


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}
