"""xformers' structured biases. Each is a rule for one block, and perhaps a list of blocks; none is ever made dense."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from heedful._ops.attention import attention, attention_weights, varlen_attention

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
]

_TOP_LEFT: dict[str, Any] = {"causal": True, "q_offset": 0}
_BOTTOM_RIGHT: dict[str, Any] = {"causal": True}


def _last_keys(window_size: int) -> dict[str, Any]:
    """xformers' window size counts the query itself."""
    if window_size < 1:
        raise ValueError(f"window_size must be at least 1, got {window_size}")
    return {"window": (window_size - 1, 0)}


class AttentionBias:
    def _rule(self) -> dict[str, Any]:
        """The options of `heedful.attention` for one block."""
        return {}

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, slice]]:
        return [(slice(0, queries), slice(0, keys))]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return attention(q, k, v, layout="blhd", **self._rule(), **options)

    def to(self, device: torch.device | str) -> Self:
        return self

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Tensor:
        """The additive mask, for looking at."""
        dense, rule = torch.full(shape[-2:], -math.inf, dtype=dtype, device=device), self._rule()
        bias = rule.pop("bias", 0)
        for rows, columns in self._blocks(*shape[-2:]):
            block = dense[rows, columns]
            q, k = (torch.zeros(1, count, 1, device=device) for count in block.shape)
            block.masked_fill_(attention_weights(q, k, **rule)[0] > 0, 0)
        return (dense + bias).expand(shape)


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: torch.device | str | None = None) -> None:
        """It holds no tensor, so it serves every device."""

    def _rule(self) -> dict[str, Any]:
        return {**_TOP_LEFT}

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _rule(self) -> dict[str, Any]:
        return {**_TOP_LEFT, "bias": self._bias}

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def _rule(self) -> dict[str, Any]:
        return {**_BOTTOM_RIGHT}

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def _rule(self) -> dict[str, Any]:
        return _last_keys(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def _rule(self) -> dict[str, Any]:
        return {"window": (self.window_left, self.window_right)}


class _Lengths:
    """The lengths of the blocks along one axis. With `padding`, each block has that much room."""

    def __init__(self, lengths: Sequence[int], padding: int | None = None) -> None:
        self.seqlen_py, self.padding = [int(length) for length in lengths], padding
        self.min_seqlen, self.max_seqlen = min(self.seqlen_py, default=0), max(self.seqlen_py, default=0)
        if self.min_seqlen < 0 or (padding is not None and self.max_seqlen > padding):
            bound = "at least 0" if padding is None else f"from 0 to kv_padding = {padding}"
            raise ValueError(f"sequence lengths must be {bound}, got {self.seqlen_py}")
        self.seqstart_py = [0, *accumulate(length if padding is None else padding for length in self.seqlen_py)]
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
class _Blocks(AttentionBias):
    q_seqinfo: _Lengths
    k_seqinfo: _Lengths

    def __post_init__(self) -> None:
        counts = len(self.q_seqinfo.seqlen_py), len(self.k_seqinfo.seqlen_py)
        if counts[0] != counts[1]:
            raise ValueError(
                f"q_seqlen and kv_seqlen must list the same number of blocks, got {counts[0]} and {counts[1]}"
            )

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, slice]]:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != totals:
            raise ValueError(f"attn_bias describes {totals[0]} queries and {totals[1]} keys, got {queries} and {keys}")
        intervals = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        return [(slice(*rows), slice(*columns)) for rows, columns in intervals]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        blocks, rule = self._blocks(q.shape[1], k.shape[1]), self._rule()
        queries, keys = self.q_seqinfo, self.k_seqinfo
        if not q.shape[0] == k.shape[0] == v.shape[0] == 1:
            raise ValueError(
                f"a block-diagonal attn_bias needs a batch of 1, got {q.shape[0]}; concatenate the samples"
            )
        if keys.padding is None and ("q_offset" not in rule or queries.seqlen_py == keys.seqlen_py):
            rule.pop("q_offset", None)  # in square blocks the two alignments agree
            cu_q, cu_k = queries.seqstart.to(q.device), keys.seqstart.to(q.device)
            return varlen_attention(q[0], k[0], v[0], cu_q, cu_k, **rule, **options)[None]
        if keys.padding is not None and queries.min_seqlen == queries.max_seqlen:
            q, k, v = (x[0].unflatten(0, (len(blocks), -1)) for x in (q, k, v))
            used = keys.seqlen.to(q.device)
            options |= {
                "key_mask": torch.arange(keys.padding, device=q.device) < used[:, None],
                "q_offset": used - q.shape[1],
            }
            return super()._attend(q, k, v, **options).flatten(0, 1)[None]
        attend = super()._attend
        return torch.cat([attend(q[:, rows], k[:, columns], v[:, columns], **options) for rows, columns in blocks], 1)


def _packed(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    lengths = [x.shape[1] for x in tensors for _ in range(x.shape[0])]
    return lengths, torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: torch.device | None = None
    ) -> Self:
        return cls(_Lengths(q_seqlen), _Lengths(q_seqlen if kv_seqlen is None else kv_seqlen))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        lengths, packed = _packed(tensors)
        return cls(_Lengths(lengths), _Lengths(lengths), [x.shape[0] for x in tensors]), packed

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        (q_lengths, q), (k_lengths, k) = _packed(tensors_q), _packed(tensors_k)
        mask = cls(_Lengths(q_lengths), _Lengths(k_lengths), [x.shape[0] for x in tensors_q])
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
        return {**_TOP_LEFT}


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _rule(self) -> dict[str, Any]:
        return {**_BOTTOM_RIGHT}


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def _rule(self) -> dict[str, Any]:
        return _TOP_LEFT | _last_keys(self._window_size)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def _rule(self) -> dict[str, Any]:
        return _last_keys(self._window_size)


class BlockDiagonalPaddedKeysMask(_Blocks):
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
        return cls(_Lengths(q_seqlen), _Lengths(kv_seqlen, kv_padding))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def _rule(self) -> dict[str, Any]:
        return {**_BOTTOM_RIGHT}


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(_Lengths(q_seqlen), _Lengths(kv_seqlen, kv_padding), window_size)

    def _rule(self) -> dict[str, Any]:
        return _last_keys(self._window_size)
