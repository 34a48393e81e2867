"""A room in pages, which samples with a common prefix share. A page that is shared is copied before it is written."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from heedful._core.strides import ceil_div
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._models.running.masks import Seen
from heedful._models.running.paging import Paging
from heedful._models.running.prefixes import Prefixes
from heedful._models.running.slots import Filled, Need
from heedful._models.transformers.rooms import Shape, new_buffers
from heedful._ops.attention.cpu.int8.layout import segment_bytes
from heedful._ops.attention.int8_cache import Int8Cache
from heedful._ops.transformer.cpu.attending import CODED
from heedful._ops.transformer.cpu.plan import rows_per_sample


class Extension(NamedTuple):
    """Of a layout, by one call's tokens."""

    layout: "Layout"
    paging: Paging
    copies: list[Tensor]  # the pages to copy first, and where to; or nothing


class Layout:
    """Which pages hold each sample's keys. It never changes, so all the layers share one, and the work on it.

    A sample's keys are the cache's columns after those that were `skipped`, and its first `hidden` keys are padding.
    """

    def __init__(self, table: Any, skipped: Any, hidden: Any, columns: int, page_size: int, is_coded: bool) -> None:
        self.table, self.skipped, self.hidden, self.columns = table, skipped, hidden, columns
        self.page_size, self.is_coded, self.lengths = page_size, is_coded, columns - skipped
        self.pages = int(table.max(initial=-1)) + 1
        self._last: tuple[Any, Any] = None, None  # what was last asked of it, and the answer
        self._seen: Seen | None = None  # that it last was found to fit

    def _with(self, table: Any, columns: int, samples: Any = slice(None)) -> "Layout":
        """The entries past a sample's keys become -1."""
        skipped = self.skipped[samples]
        is_used = np.arange(table.shape[1]) * self.page_size < (columns - skipped)[:, None]
        return Layout(
            np.where(is_used, table, -1), skipped, self.hidden[samples], columns, self.page_size, self.is_coded
        )

    def _filled_up(self, table: Any, firsts: Any, rows: int, copies: list[Tensor]) -> Extension:
        """`table` has the pages of `rows` more columns, and each sample computes them from its first on."""
        layout, size, position = self._with(table, self.columns + rows), self.page_size, np.arange(rows)
        keys = np.maximum(self.lengths[:, None] + position, 0)
        new_rows = np.take_along_axis(table, keys // size, 1) * size + keys % size - position
        starts = np.arange(len(table)) * rows_per_sample(len(table), rows)
        sequences = np.column_stack([starts + firsts, starts + rows, self.hidden, layout.lengths, layout.table])
        return Extension(layout, Paging(sequences, new_rows, size, self.is_coded, are_heads_adjacent=False), copies)

    @classmethod
    def first_extension(cls, prefixes: Prefixes, is_coded: bool) -> Extension:
        size, skipped, pages = prefixes.page_size, np.array(prefixes.skipped), 0
        table = np.full((len(skipped), ceil_div(prefixes.length, size)), -1)
        for sample, (source, length) in enumerate(prefixes.found):
            shared, needed = ceil_div(length, size), ceil_div(prefixes.length - prefixes.skipped[sample], size)
            table[sample, :shared], table[sample, shared:needed] = (
                table[source, :shared],
                pages + np.arange(needed - shared),
            )
            pages += needed - shared
        empty = cls(table[:, :0], skipped, np.array(prefixes.hidden), 0, size, is_coded)
        return empty._filled_up(table, skipped + [prefix.length for prefix in prefixes.found], prefixes.length, [])

    def _extended(self, rows: int) -> Extension:
        size, (samples, entries) = self.page_size, self.table.shape
        table = np.full((samples, max(ceil_div(int(self.lengths.max()) + rows, size), entries)), -1)
        table[:, :entries] = self.table
        users = np.bincount(self.table[self.table >= 0], minlength=self.pages + samples * (ceil_div(rows, size) + 1))
        free, copies = iter(np.flatnonzero(users == 0)), []
        for own, length in zip(table, self.lengths.tolist(), strict=True):
            for entry in range(length // size, ceil_div(length + rows, size)):
                if (page := own[entry]) < 0 or users[page] > 1:
                    own[entry] = next(free)
                    if page >= 0:
                        users[page] -= 1
                        copies.append((page, own[entry]))
        return self._filled_up(table, 0, rows, list(torch.from_numpy(np.array(copies).T.copy())) if copies else [])

    def _remembered(self, question: Any, work: Any) -> Any:
        last = self._last
        if last[0] != question:
            last = self._last = question, work()
        return last[1]

    def extended(self, rows: int) -> Extension:
        return self._remembered(rows, lambda: self._extended(rows))

    def selected(self, samples: list[int]) -> "Layout":
        return self._remembered(samples, lambda: self._with(self.table[samples], self.columns, samples))

    def cropped(self, rows: int) -> "Layout":
        return self._remembered(-rows, lambda: self._with(self.table, self.columns - rows))

    def fits(self, seen: Seen, rows: int) -> bool:
        """Its padding is still all that the mask hides, beside later keys."""
        if seen is not self._seen and seen.left_padding(len(self.table), rows) != (self.skipped + self.hidden).tolist():
            return False
        self._seen = seen
        return True


class SharedRoom:
    """It has those methods of a `Room` that suit pages. Its buffers are (1, heads, pages, a page's elements)."""

    start = 0

    def __init__(self, shape: Shape, prefixes: Prefixes, is_coded: bool) -> None:
        prefixes.layout = prefixes.layout or Layout.first_extension(prefixes, is_coded)
        self.shape, self.is_coded, self.end, self._extension = shape, is_coded, 0, prefixes.layout
        self.dtype, self.layout = CODED if is_coded else arrays.DTYPE_NAMES[shape[4]], self._extension.layout
        self.buffers: list[Tensor] = []
        self._grow(self.layout)

    def _grow(self, layout: Layout) -> None:
        """By a share of the pages that only one sample has, so that a long prefix gets no spare ones."""
        (samples, heads, *dims, dtype), size = self.shape, layout.page_size
        alone = int((np.bincount(layout.table[layout.table >= 0]) == 1).sum())
        sizes = segment_bytes(size, *dims) if self.is_coded else [size * dim for dim in dims]
        pages = layout.pages + max(alone // 2, samples * (1 if self.is_coded else 2))
        buffers = new_buffers((1, heads, pages), sizes, torch.uint8 if self.is_coded else dtype)
        for new, old in zip(buffers, self.buffers, strict=False):
            new[:, :, : old.shape[2]] = old
        as_rows = [(x.data_ptr(), 0, x.stride(1), dim, 1) for x, dim in zip(buffers, dims, strict=True)]
        as_pages = [
            (x.data_ptr(), 0, *x.stride()[1:]) if self.is_coded else (x.data_ptr(), x.stride(2), dim, x.stride(1), 1)
            for x, dim in zip(buffers, dims, strict=True)
        ]
        self.buffers, self.words = buffers, tuple(word for each in (*as_rows, *as_pages) for word in each)

    def floats(self) -> list[Tensor]:
        (samples, heads, *dims, dtype), layout = self.shape, self.layout
        floats = [torch.zeros(samples, heads, self.end, dim, dtype=dtype, device="cpu") for dim in dims]
        for sample, (skip, length) in enumerate(zip(layout.skipped.tolist(), layout.lengths.tolist(), strict=True)):
            own, pages = [x[sample : sample + 1, :, skip:] for x in floats], torch.from_numpy(layout.table[sample])
            if self.is_coded:
                lengths = torch.tensor([[[[length]]]], device="cpu")
                Int8Cache(TENSORS, self.buffers, layout.page_size).read(
                    own, page_table=pages[None, None, None], key_lengths=lengths
                )
                continue
            for target, buffer in zip(own, self.buffers, strict=True):
                rows = buffer.index_select(2, pages[: ceil_div(length, layout.page_size)])
                target.copy_(rows.view(1, heads, -1, target.shape[3])[:, :, :length])
        return floats

    def selected(self, samples: Tensor) -> Self:
        chosen = samples.tolist()
        if not chosen or min(chosen) < 0 or max(chosen) >= self.shape[0]:
            raise IndexError(f"the cache has {self.shape[0]} samples, got the indices {chosen}")
        self.layout, self.shape = self.layout.selected(chosen), (len(chosen), *self.shape[1:])
        return self

    def ready_for(self, rows: int, need: Need) -> Self:
        if self.end:
            self._extension = layout, _, copies = self.layout.extended(rows)
            if layout.pages > self.buffers[0].shape[2]:
                self._grow(layout)
            for buffer in self.buffers if copies else ():
                buffer.index_copy_(2, copies[1], buffer.index_select(2, copies[0]))
        return self

    def rows_from(self, first: int) -> Filled:
        return Filled(0, self.end, self.dtype, paging=self._extension.paging)

    def advance(self, rows: int) -> None:
        self.layout, self.end = self._extension.layout, self.end + rows

    def may_crop(self, rows: int) -> bool:
        return self.end - rows > int((self.layout.skipped + self.layout.hidden).max())

    def cropped(self, rows: int) -> Self:
        self.layout, self.end = self.layout.cropped(rows), self.end - rows
        return self
