"""A recording's weights, as the kernels find them. It holds for as long as the guard watches the same objects."""

import array
import ctypes
import operator
import weakref
from typing import Any

from heedful._frameworks.torch import arrays, private
from heedful._models.recording import words
from heedful._models.recording.record import Recording
from heedful._models.recording.sides import Misfit
from heedful._models.weights.copies import copy_of
from heedful._models.weights.edits import Edits
from heedful._models.weights.matrices import Packed
from heedful._models.weights.tensors import PackedWeight
from heedful._ops.transformer.cpu.attending import Attending
from heedful._ops.transformer.cpu.stack import LayerCall, layer_call


class Binding:
    def __init__(self, recording: Recording, x_dtype: str) -> None:
        self._watched, weights = recording.guard.watched, [x.detach() for x in recording.guard.weights]
        if any(
            x.untyped_storage() is not held()
            for x, held in zip(weights, self._watched.storages, strict=True)
            if type(x) is not PackedWeight
        ):
            raise Misfit("another thread was changing its weights")
        self.words = array.array("q")  # of the frame
        packed: dict[int, Packed] = {}
        self._copies: dict[int, tuple[Edits, int]] = {}  # by the weight's number, its edits before it was copied
        for number in {x.weight for x in recording.arrays.values() if x.part}:
            packed[number] = self._packed(recording, number)
        for number, offset, strides, _, part in recording.arrays.values():
            if part:
                self.words.extend(packed[number].place_of(part, offset, is_stacked=len(packed[number].shape) > 2))
            else:
                self.words.extend(
                    (private.address_to_read(weights[number]) + offset * weights[number].itemsize, *strides)
                )
        self._memories: list[Any] = [*self._watched.storages, *map(weakref.ref, packed.values())]
        self._marks: Any = None  # the words that show an edit to an original
        if self._copies and (layouts := words.layouts()):
            counts = [ctypes.addressof(edits) for edits, _ in self._copies.values()]
            self._marks = words.Words(
                [*counts, *(x for number in self._copies for x in words.of_mark(weights[number], layouts))]
            )
            if not self._is_unedited():  # since a moment ago
                self._marks.spoil()
        self._layer = recording.layer
        self._arrays = (
            ("x", x_dtype, 3),
            *((f"out{index}", arrays.DTYPE_NAMES[out.dtype], 3) for index, out in enumerate(recording.outputs)),
            *((name, x.dtype, len(x.strides)) for name, x in recording.arrays.items()),
            *((name, arrays.DTYPE_NAMES[rows.dtype], 3) for name, rows in recording.rows.items()),
            *((name, dtype, rank) for name, (dtype, rank, _) in recording.states.items()),
        )
        self._calls: dict[tuple[Attending, ...], LayerCall] = {}

    def _packed(self, recording: Recording, number: int) -> Packed:
        if type(weight := recording.guard.weights[number]) is PackedWeight:
            return weight.packed
        part, name = recording.owners[number]
        if (copy := copy_of(recording.guard.parts[part], name)) is None:
            raise Misfit("a weight of it has come to be shared with another process, or with NumPy")
        self._copies[number] = copy.edits, copy.edits_before
        return copy.packed

    def _is_unedited(self) -> bool:
        weights = self._watched.weights()
        return all(private.is_marked(weights[x]) and edits.value == count for x, (edits, count) in self._copies.items())

    def storages(self, watched: Any) -> list[Any] | None:
        """Those of the weights, for a launch to hold; or None, if this is out of date."""
        storages = list(map(operator.call, self._memories))
        if watched is not self._watched or None in storages:
            return None
        if self._marks is not None:
            return storages if self._marks.first_changed() < 0 else None
        return storages if not self._copies or self._is_unedited() else None

    def call_for(self, attending: tuple[Attending, ...]) -> LayerCall:
        if attending not in self._calls:
            self._calls[attending] = layer_call(self._layer, self._arrays, attending)
        return self._calls[attending]
