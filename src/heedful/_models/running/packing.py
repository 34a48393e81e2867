"""Which tokens of a padded batch are computed."""

import functools
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._gpu import devices
from heedful._ops.attention import attention, varlen_attention
from heedful._ops.attention.native import packed

Window = tuple[int | None, int | None]
WHOLE, CAUSAL = (None, None), (None, 0)


class Places(NamedTuple):
    """A Packing as the kernels read it."""

    tokens: Tensor  # (tokens, 2): each one's sample and position
    bounds: Tensor  # (batch, 1, 1, 2): zero, and the position after each sample's last token
    key_mask: Tensor | None  # (batch, 1, 1, length), unless all the positions within those bounds are keys


def _places_of(kept: Tensor, real: Tensor) -> Places:
    ends = (kept * torch.arange(1, kept.shape[1] + 1, device="cpu")).amax(1, keepdim=True)
    bounds = torch.nn.functional.pad(ends, (1, 0))[:, None, None]
    is_all_keys = bool(real.sum() == ends.sum())
    return Places(kept.nonzero(), bounds, None if is_all_keys else real[:, None, None])


@functools.lru_cache(256)
def all_places(batch: int, length: int) -> Places:
    everything = torch.ones(batch, length, dtype=torch.bool, device="cpu")
    return _places_of(everything, everything)


class Packing:
    """Beside the real tokens of a (batch, length) input, some padded ones are computed, as queries only.

    They are those that the caller `keeps`, and those that a pooler may read: the first, and in a causal model, where
    the end marker may count as padding, the first after each real one.
    """

    def __init__(
        self, batch: int, length: int, key_mask: Tensor | None, causal: bool, keeps: Tensor | bool = False
    ) -> None:
        self.batch, self.length, self.tokens = batch, length, batch * length
        self.key_mask: Tensor | None = None
        self.kept: Tensor | None = None  # unless all are
        if key_mask is None or key_mask.all():
            return
        self.key_mask = real = (key_mask != 0).expand(batch, length)
        if keeps is True:
            return
        kept = real | real.roll(1, 1) if causal else real
        kept = kept | keeps
        kept[:, 0] = True
        if not kept.all():
            self.kept, self.tokens = kept, int(kept.sum())

    @classmethod
    def of(cls, kept: Tensor) -> "Packing":
        """Just these tokens."""
        packing = cls(kept.shape[0], kept.shape[1], None, True)
        packing.key_mask, packing.kept, packing.tokens = kept, kept, int(kept.sum())
        return packing

    @property
    def skips_all_padding(self) -> bool:
        """But for position 0, which is always computed."""
        kept, real = self.kept, self.key_mask
        return kept is not None and real is not None and torch.equal(kept[:, 1:], real[:, 1:])

    def is_like(self, other: "Packing") -> bool:
        pairs = (self.key_mask, other.key_mask), (self.kept, other.kept)
        return self is other or all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)

    @cached_property
    def places(self) -> Places:
        if self.key_mask is None:
            return all_places(self.batch, self.length)
        return _places_of(torch.ones_like(self.key_mask) if self.kept is None else self.kept, self.key_mask)

    @cached_property
    def _rows(self) -> Tensor | None:
        """Each token's, in the flattened input."""
        return None if self.kept is None else self.kept.flatten().nonzero()[:, 0]

    @cached_property
    def _sequences(self) -> Tensor | None:
        """Their boundaries among the packed tokens, if all those are keys and the device has kernels for that."""
        real = self.key_mask
        if real is None or self.kept is None or not torch.equal(self.kept, real):
            return None
        has_kernels = real.is_cpu or devices.refusal(real.device.type, real.device.index) is None
        return torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)) if has_kernels else None

    @cached_property
    def _flash_layout(self) -> tuple[tuple[Tensor, Tensor], Tensor | None] | None:
        """The boundaries of the queries and of the keys, and which tokens are keys unless all are.

        None without padding, and if a sample has no key.
        """
        real = self.key_mask
        if real is None or not real.any(1).all():
            return None
        kept = torch.ones_like(real) if self.kept is None else self.kept
        queries, keys = (torch.nn.functional.pad(x.sum(1).cumsum(0), (1, 0)).int() for x in (kept, real))
        key_rows = self.pack(real).nonzero()[:, 0]
        return (queries, keys), None if len(key_rows) == self.tokens else key_rows

    def _by_flash(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, options: dict[str, Any]) -> Tensor | None:
        if not packed.flash_takes(q, k, v, self.batch, options) or self._flash_layout is None:
            return None
        bounds, key_rows = self._flash_layout
        if key_rows is not None:
            if causal:  # a query's place among the keys would be lost
                return None
            k, v = k.index_select(0, key_rows), v.index_select(0, key_rows)
        return packed.attend_by_flash(q, k, v, bounds, self.length, causal, options.get("scale"))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self._rows is None else x.flatten(0, 1).index_select(0, self._rows)

    def pad(self, rows: Tensor) -> Tensor:
        """With zeros at the padding."""
        if self._rows is not None:
            rows = rows.new_zeros(self.batch * self.length, *rows.shape[1:]).index_copy_(0, self._rows, rows)
        return rows.unflatten(0, (self.batch, self.length))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: Window, bias: Tensor | None, **options: Any) -> Tensor:
        """On (tokens, heads, dim). `window` and `bias` are over the padded positions."""
        if window in (WHOLE, CAUSAL) and bias is None:
            if (out := self._by_flash(q, k, v, window == CAUSAL, options)) is not None:
                return out
            suits_sdpa = q.is_cuda and q.dtype == torch.float32 and window == WHOLE  # which needs the padded form
            if not suits_sdpa and self._sequences is not None:
                return varlen_attention(q, k, v, self._sequences, window=window, **options)
        options |= {"key_mask": self.key_mask, "bias": bias, "window": window, "layout": "blhd"}
        return self.pack(attention(self.pad(q), self.pad(k), self.pad(v), **options))
