"""Attention on the real tokens of a padded batch, laid end to end."""

from typing import Any

import torch
from torch import Tensor

from heedful._gpu import devices
from heedful._ops.attention import attention, varlen_attention


class Packing:
    """Which tokens of a (batch, length) input are computed.

    Beside the real ones, some padded ones are, as queries only: those that the caller `keeps`, and those that a pooler
    may read. These are the first, and in a causal model, where the end marker may count as padding, the first after
    each real one.
    """

    def __init__(
        self, batch: int, length: int, key_mask: Tensor | None, causal: bool, keeps: Tensor | bool = False
    ) -> None:
        self.batch, self.length, self.causal, self.tokens = batch, length, causal, batch * length
        self.key_mask: Tensor | None = None
        self.places: Tensor | None = None  # each token's row in the flattened input, unless that has no others
        self._bounds: Tensor | None = None  # of the sequences, if all their tokens are keys
        if key_mask is None or key_mask.all():
            return
        self.key_mask = real = (key_mask != 0).expand(batch, length)
        if keeps is True:
            return
        kept = real | real.roll(1, 1) if causal else real
        kept = kept | keeps
        kept[:, 0] = True
        if kept.all():
            return
        self.places = kept.flatten().nonzero()[:, 0]
        self.tokens = len(self.places)
        if (real.is_cpu or devices.refusal(real.device.type, real.device.index) is None) and torch.equal(kept, real):
            self._bounds = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.places is None else x.flatten(0, 1).index_select(0, self.places)

    def pad(self, rows: Tensor) -> Tensor:
        """With zeros at the padding."""
        if self.places is not None:
            rows = rows.new_zeros(self.batch * self.length, *rows.shape[1:]).index_copy_(0, self.places, rows)
        return rows.unflatten(0, (self.batch, self.length))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        """On (tokens, heads, dim). `bias` is over the padded positions."""
        if self._bounds is not None and bias is None and q.dtype != torch.float64:
            return varlen_attention(q, k, v, self._bounds, causal=self.causal, **options)
        options |= {"key_mask": self.key_mask, "bias": bias, "causal": self.causal, "layout": "blhd"}
        return self.pack(attention(self.pad(q), self.pad(k), self.pad(v), **options))
