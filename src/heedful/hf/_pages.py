"""One layer's pages in the cache of continuous batching.

In int8, each head's share of a page holds a segment, in the same memory. So Transformers copies, shares and offloads
them as it does floats. A layer's first call decides: its pages are in int8 only if that was fused.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from heedful._core.strides import ceil_div
from heedful._frameworks import transformers as private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._ops.attention.cpu.int8.layout import ALIGNMENT, segment_bytes
from heedful._ops.attention.int8_cache import Int8Cache

_known: "weakref.WeakKeyDictionary[Any, dict[int, LayerPages | None]]" = weakref.WeakKeyDictionary()


class LayerPages:
    def __init__(self, allocator: Any, views: Any, wants_int8: bool) -> None:
        self.allocator, self.views, self.floats = allocator, views, list(views)
        self.window: int | None = getattr(allocator, "sliding_window", None)
        keys, values = self.floats
        self.size, self.rows, heads = keys.shape[1], keys.shape[0] * keys.shape[1], keys.shape[2]
        self.shape = heads, keys.shape[3], values.shape[3], keys.dtype
        self.coded = [x.view(torch.uint8).view(1, len(x), heads, -1).transpose(1, 2) for x in self.floats]
        sizes = segment_bytes(self.size, keys.shape[3], values.shape[3])
        has_room = self.size % ALIGNMENT == 0 and all(
            x.shape[3] >= size for x, size in zip(self.coded, sizes, strict=True)
        )
        self.is_coded = wants_int8 and has_room and self.window is None  # a ring would overwrite its anchors
        self._words: tuple[int, ...] | None = None
        self._storage, self._memory = keys.untyped_storage(), (0, 0)

    def words(self) -> tuple[int, ...] | None:
        """As a fused layer takes them. The cache can release its memory, and get other memory back."""
        if (memory := (self._storage.data_ptr(), self._storage.nbytes())) != self._memory:
            self._words, self._memory = self._places() if all(map(is_cpu_memory, self.floats)) else None, memory
        return self._words

    def _places(self) -> tuple[int, ...]:
        as_rows = [(x.data_ptr(), 0, x.stride(2), x.stride(1), 1) for x in self.floats]
        if self.is_coded:
            keys, values = ((x.data_ptr(), 0, *x.stride()[1:]) for x in self.coded)
        else:
            keys, values = ((x.data_ptr(), *x.stride()) for x in self.floats)
        return *as_rows[0], *as_rows[1], *keys, *values

    def table(self, k_bounds: Tensor, rows: Tensor) -> Tensor:
        """Of the requests whose keys lie in these rows. Its width is seldom new, so one bound call serves long."""
        width = 1 << ceil_div(int(k_bounds.diff().max()), self.size).bit_length()
        starts = k_bounds[:-1, None] + torch.arange(0, width * self.size, self.size)
        return rows[starts.clamp(max=len(rows) - 1)] // self.size

    def through_int8(self, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> list[Tensor]:
        """Store the new keys and values, and return all the batch's, as the cache's own `update` does with floats."""
        q_bounds, k_bounds, read, written = private.batch_of(self.allocator, keywords)
        table, lengths = self.table(k_bounds, read if len(read) else written), k_bounds.diff()
        places = {"page_table": table[:, None, None], "key_lengths": lengths[:, None, None, None]}
        cache = Int8Cache(TENSORS, self.coded, self.size)
        cache.write([key.detach(), value.detach()], q_bounds=q_bounds.long()[None, None, None], **places)
        floats = [x.new_empty(1, x.shape[1], int(k_bounds[-1]), x.shape[3]) for x in (key, value)]
        cache.read(floats, q_bounds=k_bounds.long()[None, None, None], **places)
        return floats


def pages_of(cache: Any, layer: int, wants_int8: bool = False) -> LayerPages | None:
    """None unless they lie as heedful knows."""
    known, views = _known.setdefault(cache, {}), private.page_views(cache, layer)
    pages = known.get(layer)
    if layer not in known or (pages and pages.views is not views):
        is_coded = pages.is_coded if pages else wants_int8
        pages = known[layer] = views and LayerPages(cache.layer_to_allocator[layer], views, is_coded)
    return pages


def coded_pages_of(cache: Any, layer: int) -> LayerPages | None:
    """If a fused call has put them in int8."""
    pages = None if torch.compiler.is_compiling() else _known.get(cache, {}).get(layer)
    return pages_of(cache, layer) if pages and pages.is_coded else None
