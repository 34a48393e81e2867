"""The mask of continuous batching. Transformers would keep one of (most tokens) x (all the cache's keys)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._frameworks import transformers as batching
from heedful._frameworks.torch import private
from heedful._ops.attention import Window
from heedful.hf._mask import MaskTensor


class Batch(NamedTuple):
    """A request's queries are its last positions, and see the keys up to their own."""

    q_bounds: Tensor
    k_bounds: Tensor
    window: Window

    def mask(self, queries: int, keys: int, dtype: torch.dtype) -> Tensor:
        """The same rule as an additive mask. Rows past the last request see nothing."""
        device = self.q_bounds.device
        query, key = torch.arange(queries, device=device), torch.arange(keys, device=device)
        after = torch.bucketize(query, self.q_bounds, right=True).clamp(max=len(self.q_bounds) - 1)
        last = torch.where(query < self.q_bounds[-1], query - self.q_bounds[after] + self.k_bounds[after], -1)
        first = self.k_bounds[after - 1]
        if self.window[0] is not None:
            first = torch.maximum(first, last - self.window[0])
        is_visible = (key >= first[:, None]) & (key <= last[:, None])
        return torch.where(is_visible, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)[None, None]


class BatchMask(MaskTensor):
    """It is Transformers' own mask to everyone who asks, and is built only then."""

    def __new__(cls, batch: Batch, dtype: torch.dtype) -> "BatchMask":
        shape = 1, 1, int(batch.q_bounds[-1]), int(batch.k_bounds[-1])
        mask = private.without_memory(cls, shape, dtype=dtype, device="cpu")
        mask.shape = torch.Size(shape)
        return mask

    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        self.batch, self.dtype, self.device = batch, dtype, torch.device("cpu")
        self._dense = self._dense_version = self.config = self.packing = None
        self.steps: dict[Any, Any] = {}  # kept for fused layers, which all get the same mask

    def _made_dense(self) -> Tensor:
        return self.batch.mask(self.shape[2], self.shape[3], self.dtype)

    def batch_window(self) -> Window | None:
        return None if self._may_be_edited() else self.batch.window

    def is_for(self, allocator: Any, keywords: dict[str, Any]) -> bool:
        q_bounds, k_bounds, *_ = batching.batch_of(allocator, keywords)
        return self.batch.q_bounds is q_bounds and self.batch.k_bounds is k_bounds

    def options(self) -> dict[str, Any]:
        return {"bias": self.dense()}

    def hides_nothing(self) -> bool:
        return False

    has_padding = has_empty_row = hides_nothing

    def to(self, *args: Any, **kwargs: Any) -> Any:
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return self if (target.dtype, target.device) == (self.dtype, self.device) else self.dense().to(*args, **kwargs)
