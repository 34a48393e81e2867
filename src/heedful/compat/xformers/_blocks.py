"""The block-diagonal biases: a list of blocks, and a rule for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from heedful._ops.attention import varlen_attention
from heedful.compat.xformers._rules import BOTTOM_RIGHT, TOP_LEFT, AttentionBias, last_keys


class Lengths:
    """The lengths of the blocks along one axis. With `padding`, each block has that much room; with `starts`, it
    lies there, and one more start is the axis's length.
    """

    def __init__(self, lengths: Sequence[int], padding: int | None = None, starts: Sequence[int] | None = None) -> None:
        self.seqlen_py, self.padding = [int(length) for length in lengths], padding
        self.min_seqlen, self.max_seqlen = min(self.seqlen_py, default=0), max(self.seqlen_py, default=0)
        if self.min_seqlen < 0 or (padding is not None and self.max_seqlen > padding):
            bound = "at least 0" if padding is None else f"from 0 to kv_padding = {padding}"
            raise ValueError(f"sequence lengths must be {bound}, got {self.seqlen_py}")
        self.seqstart_py = [0, *accumulate(length if padding is None else padding for length in self.seqlen_py)]
        if starts is not None:
            self.seqstart_py = [int(start) for start in starts]
            if len(starts) != len(lengths) + 1 or not all(0 <= a <= b <= starts[-1] for a, b in self.intervals()):
                raise ValueError(
                    f"kv_seqstarts must give each block's start and then the keys' length, which holds every block; "
                    f"got {self.seqstart_py} for the lengths {self.seqlen_py}"
                )
        self.seqstart = torch.tensor(self.seqstart_py, dtype=torch.int32)
        self.seqlen = torch.tensor(self.seqlen_py, dtype=torch.int32)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        firsts = [0, *accumulate(batch_sizes or [1] * len(self.seqlen_py))]
        pieces = x.split([self.seqstart_py[end] - self.seqstart_py[first] for first, end in pairwise(firsts)], dim=1)
        return [
            piece[0].unflatten(0, (end - first, -1))
            for piece, (first, end) in zip(pieces, pairwise(firsts), strict=True)
        ]


@dataclass
class Blocks(AttentionBias):
    q_seqinfo: Lengths
    k_seqinfo: Lengths
    _IS_PADDED: ClassVar[bool] = False

    def __post_init__(self) -> None:
        counts = len(self.q_seqinfo.seqlen_py), len(self.k_seqinfo.seqlen_py)
        if counts[0] != counts[1]:
            raise ValueError(
                f"q_seqlen and kv_seqlen must list the same number of blocks, got {counts[0]} and {counts[1]}"
            )

    def _check_totals(self, queries: int, keys: int) -> None:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != totals:
            raise ValueError(f"attn_bias describes {totals[0]} queries and {totals[1]} keys, got {queries} and {keys}")

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, Any]]:
        self._check_totals(queries, keys)
        intervals = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        return [(slice(*rows), slice(*columns)) for rows, columns in intervals]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        queries, keys, rule = self.q_seqinfo, self.k_seqinfo, self._rule()
        check_one_row(q, k, v)
        if isinstance(self, BlockDiagonalMask) and ("q_offset" not in rule or queries.seqlen_py == keys.seqlen_py):
            rule.pop("q_offset", None)  # in square blocks the two alignments agree
            self._check_totals(q.shape[1], k.shape[1])
            cu_q, cu_k = queries.seqstart, keys.seqstart
            if not q.is_cpu or not cu_q.is_cpu:
                cu_q, cu_k = cu_q.to(q.device), cu_k.to(q.device)
            return as_one_row(varlen_attention(q[0], k[0], v[0], cu_q, cu_k, **rule, **options))
        attend, blocks = super()._attend, self._blocks(q.shape[1], k.shape[1])
        if self._IS_PADDED and queries.min_seqlen == queries.max_seqlen:
            q, k, v = (x[0].unflatten(0, (len(blocks), -1)) for x in (q, k, v))
            used = keys.seqlen.to(q.device)
            options |= {
                "key_mask": torch.arange(k.shape[1], device=q.device) < used[:, None],
                "q_offset": used - q.shape[1],
            }
            found = attend(q, k, v, **options)
            is_pair = isinstance(found, tuple)
            return as_one_row(
                (found[0].flatten(0, 1), found[1].transpose(0, 1).flatten(1)) if is_pair else found.flatten(0, 1)
            )
        parts = [attend(q[:, rows], k[:, columns], v[:, columns], **options) for rows, columns in blocks]
        if options.get("return_lse"):
            return torch.cat([out for out, _ in parts], 1), torch.cat([lse for _, lse in parts], 2)
        return torch.cat(parts, 1)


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
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: torch.device | None = None
    ) -> Self:
        return cls(Lengths(q_seqlen), Lengths(q_seqlen if kv_seqlen is None else kv_seqlen))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        lengths, packed = _packed(tensors)
        return cls(Lengths(lengths), Lengths(lengths), [x.shape[0] for x in tensors]), packed

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        (q_lengths, q), (k_lengths, k) = _packed(tensors_q), _packed(tensors_k)
        mask = cls(Lengths(q_lengths), Lengths(k_lengths), [x.shape[0] for x in tensors_q])
        return mask, q, k, None if tensors_v is None else _packed(tensors_v)[1]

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
