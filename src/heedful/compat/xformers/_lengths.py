"""Where the blocks lie along one axis, under xformers' own names and fields.

Attention reads the tensors, which a decoding loop advances in place. The lists say what the caller last gave.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from heedful._frameworks.torch import arrays

Device = torch.device | str | None
_sent = WeakTensorKeyDictionary()  # for a tensor on the host: the values that it had, and their copy on a device


def on_device(tensor: Tensor, like: Tensor) -> Tensor:
    """A bias that was left on the host is copied only when its values have changed."""
    if like.is_cpu or not tensor.is_cpu or arrays.is_compiling():
        return tensor.to(like.device)
    values, sent = _sent.get(tensor, (None, None))
    if sent is None or sent.device != like.device or not torch.equal(values, tensor):
        with torch.inference_mode(False):  # so that training may use the copy too
            _, sent = _sent[tensor] = tensor.clone(), tensor.to(like.device)
    return sent


def _tensor(numbers: Sequence[int], device: Device) -> Tensor:
    if device is None and torch.cuda.is_available():
        device = "cuda"
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def _checked(lengths: Iterable[int], padding: int | None = None) -> list[int]:
    lengths = [int(length) for length in lengths]
    if min(lengths, default=0) < 0 or (padding is not None and max(lengths, default=0) > padding):
        bound = "at least 0" if padding is None else f"from 0 to kv_padding = {padding}"
        raise ValueError(f"sequence lengths must be {bound}, got {lengths}")
    return lengths


def _extremes(lengths: Sequence[int]) -> tuple[int, int]:
    return max(lengths, default=0), min(lengths, default=0)


@dataclass
class _SeqLenInfo:
    """Blocks that lie end to end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]
    most_rows = 0  # after an update in place, inputs may keep the size that they had before it

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device = None) -> Self:
        lengths = _checked(seqlens)
        starts = [0, *accumulate(lengths)]
        return cls(_tensor(starts, device), *_extremes(lengths), starts)

    def _check_update(self, lengths: list[int]) -> None:
        if len(lengths) != len(self.seqstart_py) - 1 or max(lengths, default=0) > self.max_seqlen:
            raise ValueError(
                f"an update in place needs {len(self.seqstart_py) - 1} lengths of at most max_seqlen = "
                f"{self.max_seqlen}, got {lengths}"
            )

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        self._check_update(lengths := _checked(seqlens))
        starts = [0, *accumulate(lengths)]
        self.seqstart.copy_(_tensor(starts, "cpu"), non_blocking=True)
        self.most_rows, self.seqstart_py[:] = max(self.most_rows, self.seqstart_py[-1]), starts

    def to(self, device: Device) -> Self:
        if self.seqstart.to(device) is self.seqstart:
            return self
        moved = copy.copy(self)
        vars(moved).update({name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})
        return moved

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"the tensor must be (1, {self.seqstart_py[-1]}, ...), got {tuple(x.shape)}")
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        starts = [self.seqstart_py[first] for first in (0, *accumulate(sizes))]
        pieces = x[0].split([end - start for start, end in pairwise(starts)])
        return [piece.unflatten(0, (size, -1)) for piece, size in zip(pieces, sizes, strict=True)]


@dataclass
class _PartlyUsed(_SeqLenInfo):
    seqlen: Tensor
    seqlen_py: list[int]

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))


@dataclass
class _PaddedSeqLenInfo(_PartlyUsed):
    """Each block has room for `padding` keys."""

    padding: Any

    @classmethod
    def from_seqlens_padded(cls, seqlens: Sequence[int], padding: int, *, device: Device = None) -> Self:
        lengths = _checked(seqlens, padding)
        starts = [index * padding for index in range(len(lengths) + 1)]
        return cls(_tensor(starts, device), *_extremes(lengths), starts, _tensor(lengths, device), lengths, padding)

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        self._check_update(lengths := _checked(seqlens, self.padding))
        self.seqlen.copy_(_tensor(lengths, "cpu"), non_blocking=True)
        self.seqlen_py[:] = lengths


class _GappySeqInfo(_PartlyUsed):
    """Each block has a start of its own, and one more start is the axis's length.

    In pages, a start counts from the block's own first page, and `seqlen` holds the block's end.
    """

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: Device = None
    ) -> Self:
        starts, lengths = [int(start) for start in seqstarts], _checked(seqlens)
        ends = [start + length for start, length in zip(starts, lengths, strict=False)]
        is_inside = min(starts[:-1], default=0) >= 0 and (paged or max(ends, default=0) <= starts[-1])
        if len(starts) != len(lengths) + 1 or not is_inside:
            raise ValueError(
                f"kv_seqstarts must give each block's start and then the keys' length, which holds every block; "
                f"got {starts} for the lengths {lengths}"
            )
        held = ends if paged else lengths
        return cls(_tensor(starts, device), *_extremes(lengths), starts, _tensor(held, device), held)
