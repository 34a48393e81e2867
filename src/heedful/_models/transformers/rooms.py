"""A *room* holds one layer's keys and values, with spare rows for the kernels to extend them in place."""

import array
import weakref
from typing import Any, Self

import torch
from torch import Tensor

from heedful._core.strides import ceil_div
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._models.running.slots import Filled, Need
from heedful._ops.attention.cpu.int8.layout import SEGMENT_KEYS, segment_bytes
from heedful._ops.attention.int8_cache import Int8Cache
from heedful._ops.transformer.cpu.attending import CODED

Shape = tuple[int, int, int, int, torch.dtype]  # samples, heads, the sizes of a key and of a value, and their dtype
LEAST_SPARE_ROWS = 64


def new_buffers(leading: tuple[int, ...], sizes: Any, dtype: torch.dtype) -> list[Tensor]:
    """They take no memory until they are written, and that may be done in any mode."""
    with torch.inference_mode(False):
        return [torch.empty(*leading, size, dtype=dtype, device="cpu") for size in sizes]


class Room:
    """Contiguous floats. The rows from `start` to `end` are filled."""

    is_coded = False

    def __init__(self, shape: Shape, rows: int) -> None:
        """For this many rows and some more."""
        self.shape, self.start, self.end = shape, 0, 0
        self.capacity = rows + max(rows // 2, LEAST_SPARE_ROWS)
        self.buffers = self._new_buffers()
        self.dtype = CODED if self.is_coded else arrays.DTYPE_NAMES[shape[4]]
        self.words = array.array("q", TENSORS.place_of(self.buffers[0]) + TENSORS.place_of(self.buffers[1]))

    def _new_buffers(self) -> list[Tensor]:
        return new_buffers((*self.shape[:2], self.capacity), self.shape[2:4], self.shape[4])

    def _filled(self) -> list[Tensor]:
        return [buffer[:, :, self.start : self.end] for buffer in self.buffers]

    def _like(self, samples: int, new_rows: int) -> Self:
        """With as many filled rows, which are yet to be copied."""
        room = type(self)((samples, *self.shape[1:]), self.end - self.start + new_rows)
        room.end = self.end - self.start
        return room

    @classmethod
    def holding(cls, shape: Shape, floats: list[Tensor], new_rows: int) -> Self:
        room = cls(shape, floats[0].shape[2] + new_rows)
        room.write(floats)
        room.end = floats[0].shape[2]
        return room

    def write(self, floats: list[Tensor]) -> None:
        """After the filled rows."""
        for buffer, rows in zip(self.buffers, floats, strict=True):
            buffer[:, :, self.end : self.end + rows.shape[2]] = rows.detach()

    def floats(self) -> list[Tensor]:
        """A copy of the keys and of the values."""
        return [x.clone(memory_format=torch.contiguous_format) for x in self._filled()]

    def moved(self, new_rows: int = 0) -> Self:
        """Into buffers that fit."""
        room = self._like(self.shape[0], new_rows)
        for target, source in zip(room._filled(), self._filled(), strict=True):
            target.copy_(source)
        return room

    def selected(self, samples: Tensor) -> Self:
        room = self._like(len(samples), 0)
        for target, source in zip(room._filled(), self._filled(), strict=True):
            torch.index_select(source, 0, samples, out=target)
        return room

    def ready_for(self, rows: int, need: Need) -> Self:
        room = self if self.end + rows <= self.capacity else self.moved(rows)
        for buffer in room.buffers if need.skips_rows and not self.is_coded else ():
            buffer[:, :, room.end : room.end + rows] = 0
        return room

    def rows_from(self, first: int) -> Filled:
        return Filled(first, self.end, self.dtype)

    def advance(self, rows: int) -> None:
        self.end += rows

    def cropped(self, rows: int) -> Self:
        self.end = max(self.end - rows, 0)
        return self


class CodedRoom(Room):
    """Contiguous segments in int8. They move whole, so the start may lie inside the first."""

    is_coded = True

    def __init__(self, shape: Shape, rows: int) -> None:
        super().__init__(shape, rows + SEGMENT_KEYS)
        self._cache = Int8Cache(TENSORS, self.buffers, SEGMENT_KEYS)
        self._loans: dict[int, tuple[weakref.ref[Tensor], weakref.finalize[Any, Any]]] = {}

    def _new_buffers(self) -> list[Tensor]:
        leading = *self.shape[:2], ceil_div(self.capacity, SEGMENT_KEYS)
        return new_buffers(leading, segment_bytes(SEGMENT_KEYS, *self.shape[2:4]), torch.uint8)

    def _filled(self) -> list[Tensor]:
        self.take_back()
        return [x[:, :, self.start // SEGMENT_KEYS : ceil_div(self.end, SEGMENT_KEYS)] for x in self.buffers]

    def _like(self, samples: int, new_rows: int) -> Self:
        room = super()._like(samples, new_rows)
        room.start = self.start % SEGMENT_KEYS
        room.end += room.start
        return room

    def _bounds(self, start: int, end: int) -> Tensor:
        return torch.tensor([[[[start, end]]]], device="cpu")

    def write(self, floats: list[Tensor]) -> None:
        bounds = self._bounds(self.end, self.end + floats[0].shape[2])
        self._cache.write([x.detach() for x in floats], k_bounds=bounds)

    def expanded(self, start: int, end: int) -> list[Tensor]:
        floats = new_buffers((*self.shape[:2], end - start), self.shape[2:4], self.shape[4])
        self._cache.read(floats, k_bounds=self._bounds(start, end))
        return floats

    def floats(self) -> list[Tensor]:
        self.take_back()
        return self.expanded(self.start, self.end)

    def ready_for(self, rows: int, need: Need) -> Self:
        self.take_back()
        return super().ready_for(rows, need)

    def cropped(self, rows: int) -> Self:
        self.take_back()
        return super().cropped(rows)

    def lend(self, part: int) -> Tensor:
        """The keys or the values as floats, which last only while the reader holds them. An edit to them is kept."""
        lent = self._loans[part][0]() if part in self._loans else None
        if lent is None:
            lent = self.expanded(self.start, self.end)[part]
            self._loans[part] = weakref.ref(lent), weakref.finalize(lent, self._keep_edits, part, lent.data)
            self._loans[part][1].atexit = False
        return lent

    def _keep_edits(self, part: int, lent: Tensor) -> None:
        floats, start = self.expanded(self.start, self.end), self.start
        if not torch.equal(lent, floats[part]):
            floats[part], first = lent, start - start % SEGMENT_KEYS
            whole = [torch.nn.functional.pad(x, (0, 0, start - first, 0)) for x in floats]
            self._cache.write(whole, k_bounds=self._bounds(first, self.end))

    def take_back(self) -> None:
        """Edits to what has been lent, before the rows are used."""
        while self._loans:
            self._loans.popitem()[1][1]()

    def saved(self) -> tuple[Any, ...]:
        """The arguments of `opened`."""
        return (
            self.shape,
            self.start % SEGMENT_KEYS,
            self.end - self.start,
            [x.clone(memory_format=torch.contiguous_format) for x in self._filled()],
        )

    @classmethod
    def opened(cls, shape: Shape, start: int, rows: int, segments: list[Tensor]) -> Self:
        room = cls(shape, rows)
        room.start, room.end = start, start + rows
        if not (
            0 <= start < SEGMENT_KEYS and rows >= 0 and [x.shape for x in segments] == [x.shape for x in room._filled()]
        ):
            raise ValueError("this cache in int8 is damaged: its bytes do not fit its shape")
        for target, source in zip(room._filled(), segments, strict=True):
            target.copy_(source)
        return room
