"""The block-diagonal biases: a list of blocks, and a rule for each."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._ops.attention import attention, varlen_attention
from heedful.compat.xformers._lengths import Device, _PaddedSeqLenInfo, _SeqLenInfo, on_device
from heedful.compat.xformers._rules import BOTTOM_RIGHT, TOP_LEFT, AttentionBias, last_keys

Lengths = _PaddedSeqLenInfo  # pickled biases name it


@dataclass
class Blocks(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: Any

    def __post_init__(self) -> None:
        counts = self._count(), len(self.k_seqinfo.seqstart_py) - 1
        if counts[0] != counts[1]:
            raise ValueError(
                f"q_seqlen and kv_seqlen must list the same number of blocks, got {counts[0]} and {counts[1]}"
            )

    def to(self, device: Device) -> Self:
        moved = copy.copy(self)
        moved.q_seqinfo = self.q_seqinfo.to(device)
        moved.k_seqinfo = moved.q_seqinfo if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return moved

    def _rule(self) -> dict[str, Any]:
        return {}

    def _count(self) -> int:
        return len(self.q_seqinfo.seqstart_py) - 1

    def _key_spans(self) -> tuple[Tensor, Tensor]:
        """Each block's first key, and the one after its last."""
        return self.k_seqinfo.seqstart[:-1], self.k_seqinfo.seqstart[1:]

    def _keys_by_block(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Keys or values with a batch axis that broadcasts to the blocks, and each block's span within them."""
        raise NotImplementedError

    def _check_totals(self, queries: int, keys: int) -> None:
        if not (fits(self.q_seqinfo, queries) and fits(self.k_seqinfo, keys)):
            totals = total(self.q_seqinfo), total(self.k_seqinfo)
            raise ValueError(f"attn_bias describes {totals[0]} queries and {totals[1]} keys, got {queries} and {keys}")

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, Any]]:
        self._check_totals(queries, keys)
        return list(zip(self._query_slices(queries), checked_slices("keys", *self._key_spans(), keys), strict=True))

    def _query_slices(self, queries: int) -> list[slice]:
        return checked_slices("queries", self.q_seqinfo.seqstart[:-1], self.q_seqinfo.seqstart[1:], queries)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        check_one_row(q, k, v)
        if arrays.has_values(q) and arrays.has_values(self.q_seqinfo.seqstart):
            return self._attend_on_host(self._blocks(q.shape[1], k.shape[1]), q, k, v, options)
        self._check_totals(q.shape[1], k.shape[1])
        return self._attend_as_batch(min(self.q_seqinfo.max_seqlen, q.shape[1]), q, k, v, options)

    def _attend_on_host(self, blocks: list[Any], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        """Block by block, with no padding."""
        spare = slice(blocks[-1][0].stop if blocks else 0, q.shape[1])
        if spare.start < spare.stop or not blocks:
            blocks = [*blocks, (spare, slice(0, 0))]
        attend = super()._attend
        parts = [attend(q[:, rows], k[:, columns], v[:, columns], **options) for rows, columns in blocks]
        if options.get("return_lse"):
            return torch.cat([out for out, _ in parts], 1), torch.cat([lse for _, lse in parts], 2)
        return torch.cat(parts, 1)

    def _attend_as_batch(self, longest: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        """Each block is a sample of `longest` queries. No length is read on the host."""
        bounds = on_device(self.q_seqinfo.seqstart, q)
        (k, first, end), v = self._keys_by_block(k), self._keys_by_block(v)[0]
        keys, rule = torch.arange(k.shape[1], device=q.device), self._rule()
        rule["key_mask"] = (keys >= first[:, None]) & (keys < end[:, None])
        rule["q_offset"] = first if "q_offset" in rule else end - bounds.diff()
        found = attention(padded(q, bounds, longest), k, v, layout="blhd", **rule, **options)

        rows = torch.arange(q.shape[1], device=q.device)
        is_real, samples = rows < bounds[-1], torch.bucketize(rows, bounds[1:-1].long(), right=True)
        places = (rows - bounds[samples]).where(is_real, 0)
        out, lse = found if options.get("return_lse") else (found, None)
        out = out[samples, places].where(is_real[:, None, None], 0.0)
        return as_one_row(out if lse is None else (out, lse[samples, :, places].mT.where(is_real, -math.inf)))


def total(seqinfo: _SeqLenInfo) -> int:
    return int(seqinfo.seqstart[-1]) if arrays.has_values(seqinfo.seqstart) else seqinfo.seqstart_py[-1]


def fits(seqinfo: _SeqLenInfo, rows: int) -> bool:
    used = total(seqinfo)
    return used <= rows <= max(used, seqinfo.seqstart_py[-1], seqinfo.most_rows)


def checked_slices(name: str, firsts: Tensor, ends: Tensor, rows: int) -> list[slice]:
    spans = list(zip(firsts.tolist(), ends.tolist(), strict=True))
    if not all(0 <= first <= end <= rows for first, end in spans):
        raise ValueError(f"each block of attn_bias must lie within {rows} {name}, got the spans {spans}")
    return [slice(*span) for span in spans]


def padded(rows: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """From one packed row to (blocks, longest, heads, dim), with zeros after each block."""
    places = bounds[:-1, None] + torch.arange(longest, device=rows.device)
    is_real = places < bounds[1:, None]
    return rows[0, places.where(is_real, 0)].where(is_real[..., None, None], 0.0)


def check_one_row(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.shape[0] == k.shape[0] == v.shape[0] == 1:
        raise ValueError(f"a block-diagonal attn_bias needs a batch of 1, got {q.shape[0]}; concatenate the samples")


def as_one_row(packed: Any) -> Any:
    """An output, or that and its lse."""
    return (packed[0][None], packed[1][None]) if isinstance(packed, tuple) else packed[None]


def _packed(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    lengths = [x.shape[1] for x in tensors for _ in range(x.shape[0])]
    return lengths, torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass
class BlockDiagonalMask(Blocks):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> Self:
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        keys = queries if kv_seqlen is None else _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        return cls(queries, queries if keys.seqstart_py == queries.seqstart_py else keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        lengths, packed = _packed(tensors)
        mask = cls.from_seqlens(lengths, device=packed.device)
        mask._batch_sizes = [x.shape[0] for x in tensors]
        return mask, packed

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        (q_lengths, q), (k_lengths, k) = _packed(tensors_q), _packed(tensors_k)
        mask = cls.from_seqlens(q_lengths, k_lengths, device=q.device)
        mask._batch_sizes = [x.shape[0] for x in tensors_q]
        return mask, q, k, None if tensors_v is None else _packed(tensors_v)[1]

    def _keys_by_block(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bounds = on_device(self.k_seqinfo.seqstart, rows)
        return padded(rows, bounds, self.k_seqinfo.max_seqlen), torch.zeros_like(bounds[1:]), bounds.diff()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        rule = self._rule()
        if rule.pop("q_offset", None) is not None and self.q_seqinfo is not self.k_seqinfo:
            return super()._attend(q, k, v, **options)  # the two alignments agree only in square blocks
        check_one_row(q, k, v)
        self._check_totals(q.shape[1], k.shape[1])
        cu_q, cu_k = (on_device(seqinfo.seqstart, q) for seqinfo in (self.q_seqinfo, self.k_seqinfo))
        return as_one_row(varlen_attention(q[0], k[0], v[0], cu_q, cu_k, **rule, **options))

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        blocks = self.q_seqinfo, self.k_seqinfo, self._batch_sizes
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*blocks, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _rule(self) -> dict[str, Any]:
        return {**TOP_LEFT}


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def _rule(self) -> dict[str, Any]:
        return TOP_LEFT | last_keys(self._window_size)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def _rule(self) -> dict[str, Any]:
        return last_keys(self._window_size)
