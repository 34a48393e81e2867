"""A call's sequences and their pages, as the kernels of a stack read them."""

from typing import Any

import numpy as np

from heedful._ops.attention.cpu.job import DECODE_ROWS
from heedful._ops.paged.cpu.job import LEAST_SHARED_KEYS
from heedful._ops.transformer.cpu.attending import PIECE_ROWS, Paged

FIRST, END, HIDDEN, LENGTH, PAGES = range(5)  # the columns of a table of sequences, which `Paged` describes


def _capacity(count: int) -> int:
    """Few programs then serve all counts. A sequence without tokens costs next to nothing."""
    return count and 1 << (count - 1).bit_length()


def _in_pieces(prompts: Any, size: int) -> Any:
    """The last of each prompt come first, since they take longest."""
    counts = -((prompts[:, FIRST] - prompts[:, END]) // size)
    pieces, later = (
        prompts.repeat(counts, 0),
        size * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)),
    )
    pieces[:, END] -= later
    pieces[:, LENGTH] -= later
    pieces[:, FIRST] = np.maximum(pieces[:, FIRST], pieces[:, END] - size)
    return pieces


class Paging:
    """All the layers that have the same pages share one."""

    def __init__(self, sequences: Any, new_rows: Any, page_size: int, is_coded: bool, are_heads_adjacent: bool) -> None:
        """`new_rows` is (batch, length), in int64: each token's row among all the pages', less its position."""
        self._sequences, self._new_rows = (
            sequences[sequences[:, END] > sequences[:, FIRST]],
            np.ascontiguousarray(new_rows),
        )
        self._page_size, self._is_coded, self._are_heads_adjacent = page_size, is_coded, are_heads_adjacent
        self.keys = int(sequences[:, LENGTH].max())
        self._tables: list[Any] = []  # which the words point into

    def told(self, group: int) -> tuple[Paged, list[int]]:
        """And the words of the frame, for an attention with so many heads to each key head."""
        sequences = self._sequences
        is_step = (sequences[:, END] - sequences[:, FIRST]) * group <= DECODE_ROWS
        steps, pieces = sequences[is_step], sequences[:0]
        if len(steps) < len(sequences):
            pieces = _in_pieces(sequences[~is_step], max(PIECE_ROWS // group, 1))
        kinds = steps, pieces, sequences[: len(sequences) * self._is_coded]
        counts, width = [_capacity(len(kind)) for kind in kinds], sequences.shape[1]
        self._tables.append(table := np.zeros((sum(counts), width), np.int64))
        words, row, address = [self._new_rows.ctypes.data, self._new_rows.shape[1], 1, 0], 0, table.ctypes.data
        for kind, count in zip(kinds, counts, strict=True):
            table[row : row + len(kind)] = kind
            words += [
                x for column in (FIRST, HIDDEN, LENGTH, PAGES) for x in (address + 8 * (row * width + column), width, 1)
            ]
            row += count
        is_alike = (steps[1:, PAGES] == steps[:-1, PAGES]) & (
            steps[1:, LENGTH] > max(LEAST_SHARED_KEYS, self._page_size)
        )
        return Paged(
            self._page_size, counts[0], counts[1], counts[2], bool(is_alike.any()), self._are_heads_adjacent
        ), words
