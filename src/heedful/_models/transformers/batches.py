"""The paged cache of continuous batching, as a fused layer writes and reads it in place."""

from typing import Any

import numpy as np
import torch

from heedful._core.qkv import LONGEST_SEQUENCE
from heedful._core.strides import ceil_div
from heedful._frameworks import transformers as private
from heedful._frameworks.torch import arrays
from heedful._models.recording.sides import Misfit
from heedful._models.running.paging import END, FIRST, PAGES, Paging
from heedful._models.running.slots import Filled, Need, Slot
from heedful._ops.transformer.cpu.attending import CODED
from heedful.hf._batch_masks import BatchMask
from heedful.hf._pages import LayerPages, pages_of

_UNKNOWN = "heedful does not know how this batch lies in its paged cache"


def _table(q_bounds: Any, hidden: Any, lengths: Any, pages: Any) -> Any:
    return np.column_stack([q_bounds[:-1], q_bounds[1:], hidden, lengths, pages]).astype(np.int64)


class _Step:
    """One batch, for all the layers of one type. A *ring* holds only its window of keys, and overwrites the oldest."""

    def __init__(self, pages: LayerPages, keywords: dict[str, Any], tokens: int) -> None:
        self._keywords = keywords  # so that their ids stay theirs
        q_bounds, k_bounds, read, written = (x.numpy() for x in private.batch_of(pages.allocator, keywords))
        read, size, queries, lengths = read if len(read) else written, pages.size, np.diff(q_bounds), np.diff(k_bounds)
        is_whole = (
            q_bounds[0] == k_bounds[0] == 0 and q_bounds[-1] == tokens == len(written) and k_bounds[-1] == len(read)
        )
        if not (is_whole and (queries > 0).all() and (queries <= lengths).all()):
            raise Misfit(_UNKNOWN)
        if min(read.min(), written.min()) < 0 or max(read.max(), written.max()) >= pages.rows:
            raise Misfit(_UNKNOWN)
        new = (k_bounds[1:] - q_bounds[1:]).repeat(queries) + np.arange(tokens)  # among those that are read
        window = pages.window
        # Then a token would overwrite a key that an earlier one still sees, so the keys are gathered.
        self.wraps = window is not None and bool(((queries > 1) & (lengths > window)).any())
        if self.wraps:
            self.read, self.written, self.new = map(torch.from_numpy, (read, written, new))
            sequences = _table(q_bounds, k_bounds[:-1], k_bounds[1:], np.zeros((len(queries), 1)))
            self.paging = Paging(sequences, (new - np.arange(tokens))[None], LONGEST_SEQUENCE, False, True)
            return
        if window is not None:
            read = read.copy()
            read[new] = written
        starts = np.minimum(
            k_bounds[:-1, None] + np.arange(0, ceil_div(lengths.max(), size) * size, size), k_bounds[1:, None] - 1
        )
        sequences = _table(q_bounds, 0 * lengths, lengths, read[starts] // size)
        for own in np.flatnonzero(lengths == window):
            sequences[own, PAGES:] = self._ring(read[k_bounds[own] : k_bounds[own + 1]], sequences[own], size)
        self.paging = Paging(sequences, (written - np.arange(tokens))[None], size, pages.is_coded, True)
        self.filled = Filled(dtype=CODED if pages.is_coded else arrays.dtype_name(pages.floats[0]), paging=self.paging)

    def _ring(self, rows: Any, sequence: Any, size: int) -> Any:
        """The pages of a full ring. One query sees all its keys, in any order; so a short page can come last."""
        if sequence[END] - sequence[FIRST] > 1:  # it has only just filled
            return sequence[PAGES:]
        pages, counts = np.unique(rows // size, return_counts=True)
        return np.resize(pages[np.argsort(-counts, kind="stable")], len(sequence[PAGES:]))


def _gathered(pages: LayerPages, step: _Step) -> Slot:
    floats = [x.flatten(0, 1).index_select(0, step.read) for x in pages.floats]

    def store(tokens: int) -> None:
        for own, x in zip(pages.floats, floats, strict=True):
            own.flatten(0, 1).index_copy_(0, step.written, x.index_select(0, step.new))

    as_rows = [(x.data_ptr(), 0, x.stride(1), x.stride(0), 1) for x in floats]
    as_pages = [(x.data_ptr(), 0, *x.stride()) for x in floats]
    words = tuple(word for each in (*as_rows, *as_pages) for word in each)
    return Slot(words, floats, Filled(dtype=arrays.dtype_name(floats[0]), paging=step.paging), store, id(pages))


def _step_of(cache: Any, pages: LayerPages, mask: BatchMask, keywords: dict[str, Any], tokens: int) -> _Step:
    """The layers that share an allocator and are given the same objects share it."""
    key = id(pages.allocator), pages.is_coded, *keywords, *map(id, keywords.values())
    if key not in mask.steps:
        if not (private.is_known_batch(cache, keywords) and mask.is_for(pages.allocator, keywords)):
            raise Misfit(_UNKNOWN)
        mask.steps[key] = _Step(pages, keywords, tokens)
    return mask.steps[key]


def reserve(cache: Any, layer: int, shape: tuple[Any, ...], keywords: dict[str, Any], tokens: int, need: Need) -> Slot:
    """`shape` has the heads, the sizes of a key and of a value, and their dtype. `keywords` describe the batch."""
    mask, pages = need.seen.rule, pages_of(cache, layer, need.wants_int8)
    if pages is None or not isinstance(mask, BatchMask):
        raise Misfit(_UNKNOWN)
    if pages.shape != shape or (words := pages.words()) is None:
        raise Misfit("its paged cache holds keys of another shape or kind")
    step = _step_of(cache, pages, mask, keywords, tokens)
    return _gathered(pages, step) if step.wraps else Slot(words, pages.floats, step.filled, None, id(pages))
