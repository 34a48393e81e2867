"""Where each rank's tokens stand in the whole sequence."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

SPLITS = "contiguous", "zigzag"


class Span(NamedTuple):
    start: int  # in the whole sequence
    length: int
    local: int  # where it starts in its rank's slice

    @property
    def end(self) -> int:
        return self.start + self.length

    def within(self, start: int, end: int) -> "Span":
        first = min(max(start, self.start), self.end)
        return Span(first, max(min(end, self.end) - first, 0), self.local + first - self.start)

    def part(self, index: int, count: int) -> "Span":
        return self.within(*(self.start + self.length * edge // count for edge in (index, index + 1)))

    def of(self, own_slice: Tensor, axis: int = -2) -> Tensor:
        return own_slice.narrow(axis, self.local, self.length)


def even_shares(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


def spans_of(lengths: Sequence[int], split: str = "contiguous") -> list[list[Span]]:
    """For each rank. In a zigzag, the first halves of the slices run in rank order, and the second halves back."""
    firsts = list(lengths) if split == "contiguous" else [length - length // 2 for length in lengths]
    spans = [[Span(end - first, first, 0)] for first, end in zip(firsts, accumulate(firsts), strict=True)]
    if split == "zigzag":
        end = sum(lengths)
        for own, length, first in zip(spans, lengths, firsts, strict=True):
            end -= length - first
            own.append(Span(end, length - first, first))
    return spans


def in_order(slices: Sequence[Tensor], axis: int, split: str) -> Tensor:
    """The whole sequence, from each rank's slice."""
    spans = spans_of([x.shape[axis] for x in slices], split)
    pieces = [(span.start, span.of(x, axis)) for x, own in zip(slices, spans, strict=True) for span in own]
    return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])], axis)
