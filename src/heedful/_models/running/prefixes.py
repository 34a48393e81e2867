"""Samples that begin with the same tokens. In a causal layer they have the same outputs there, so one computes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._models.running.packing import Packing
from heedful._ops.attention.cpu.job import BLOCK_KEYS

_PAGE_SIZES = 16, BLOCK_KEYS  # for floats, and in int8, where each page has its own anchors
_COMPARED_FEATURES = 8  # for finding a likely prefix. It is then compared whole
_LEAST_SHARE = 1 / 8  # of the tokens


class Prefix(NamedTuple):
    """A sample's first tokens are an earlier sample's."""

    source: int
    length: int  # whole pages, unless it is all of both


class Prefixes:
    """A sample's tokens start after the padding that is `skipped`. Padding that is computed is `hidden`."""

    def __init__(
        self, is_coded: bool, length: int, skipped: Sequence[int], hidden: Sequence[int], found: list[Prefix]
    ) -> None:
        self.is_coded, self.page_size, self.length = is_coded, _PAGE_SIZES[is_coded], length
        self.skipped, self.hidden, self.found = skipped, hidden, found
        firsts = torch.tensor([skip + prefix.length for skip, prefix in zip(skipped, found, strict=True)], device="cpu")
        self.packing = Packing.of(torch.arange(length, device="cpu") >= firsts[:, None])
        self.layout: Any = None  # the caches' pages, which the first layer lays out for all

    def _pairs(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        rows, starts = rows.expand(len(self.found), self.length, -1), self.skipped
        return [
            (rows[sample, starts[sample] :][:length], rows[source, starts[source] :][:length])
            for sample, (source, length) in enumerate(self.found)
            if length
        ]

    def hold_for(self, rows: Tensor) -> bool:
        """For another input, (batch or 1, length or 1, features)."""
        return all(own.is_set_to(other) or torch.equal(own, other) for own, other in self._pairs(rows))

    def fill(self, rows: Tensor) -> None:
        """An output's tokens that were not computed. A source comes before those that copy it."""
        for own, other in self._pairs(rows):
            own.copy_(other)


def _likely_prefixes(x: Tensor, skipped: Sequence[int], hidden: Sequence[int], page_size: int) -> list[Prefix]:
    tokens, found = x[..., :_COMPARED_FEATURES].float().numpy(), []
    owners: dict[
        tuple[int, bytes], tuple[int, int]
    ] = {}  # by the page before and its own tokens: its number and sample
    for sample, skip in enumerate(skipped):
        prefix, before, own = Prefix(sample, 0), -1 - hidden[sample], tokens[sample, skip:]
        for start in range(0, len(own), page_size):
            page = own[start : start + page_size]
            before, source = owners.setdefault((before, page.tobytes()), (len(owners), sample))
            prefix = prefix if source == sample else Prefix(source, start + len(page))
        found.append(prefix)
    return found


def find_prefixes(x: Tensor, pads: Sequence[int], skips_padding: bool, is_coded: bool) -> Prefixes | None:
    """In a layer's input, (batch, length, features), whose samples have so much padding on the left."""
    (batch, length, _), page_size, zeros = x.shape, _PAGE_SIZES[is_coded], [0] * len(pads)
    skipped, hidden = (pads, zeros) if skips_padding else (zeros, pads)
    if length < _PAGE_SIZES[0] or max(pads) == length:
        return None
    found = _likely_prefixes(x.detach(), skipped, hidden, page_size)
    if sum(prefix.length for prefix in found) < _LEAST_SHARE * (batch * length - sum(skipped)):
        return None
    prefixes = Prefixes(is_coded, length, skipped, hidden, found)
    return prefixes if prefixes.hold_for(x) else None
