"""A recording's weights, as the kernels find them. It holds for as long as the guard watches the same objects."""

import operator
from typing import Any

from heedful._frameworks.torch import arrays
from heedful._models.recording import words
from heedful._models.recording.record import Recording
from heedful._models.weights.int8 import Int8Copy, int8_copy
from heedful._ops.transformer.cpu.blocks import Attending
from heedful._ops.transformer.cpu.stack import LayerCall, layer_call


class Binding:
    def __init__(self, recording: Recording, x_dtype: str) -> None:
        self._watched, weights = recording.guard.watched, recording.guard.weights
        self._copies: dict[int, Int8Copy] = {}
        self.words: list[int] = []  # of the frame
        for number, offset, strides, _, of_copy in recording.arrays.values():
            if of_copy:
                part, name = recording.owners[number]
                copy = self._copies[number] = int8_copy(recording.guard.parts[part], name)
                rows = getattr(copy, of_copy)[offset:]
                self.words += rows.data_ptr(), *rows.stride()
            else:
                self.words += weights[number].data_ptr() + offset * weights[number].itemsize, *strides
        self._edits: Any = None  # what shows that an original of a copy has been edited
        if self._copies and (layouts := words.layouts()):
            pairs = (
                (words.of_version(weights[number], layouts), copy.witnesses) for number, copy in self._copies.items()
            )
            self._edits = words.Words([address for pair in pairs for addresses in pair for address in addresses])
        self._layer = recording.layer
        self._arrays = (
            ("x", x_dtype, 3),
            *((f"out{index}", arrays.DTYPE_NAMES[out.dtype], 3) for index, out in enumerate(recording.outputs)),
            *((name, array.dtype, len(array.strides)) for name, array in recording.arrays.items()),
            *((name, arrays.DTYPE_NAMES[rows.dtype], 3) for name, rows in recording.rows.items()),
            *((name, dtype, rank) for name, (dtype, rank, _) in recording.states.items()),
        )
        self._calls: dict[tuple[Attending, ...], LayerCall] = {}

    def storages(self, watched: Any) -> list[Any] | None:
        """Those of the weights, for a launch to hold; or None, if this is out of date."""
        storages = list(map(operator.call, self._watched.storages))
        if watched is not self._watched or None in storages:
            return None
        if self._edits is not None:
            return storages if self._edits.first_changed() < 0 else None
        weights = watched.weights() if self._copies else ()
        return storages if all(copy.has_values_of(weights[number]) for number, copy in self._copies.items()) else None

    def call_for(self, attending: tuple[Attending, ...]) -> LayerCall:
        if attending not in self._calls:
            self._calls[attending] = layer_call(self._layer, self._arrays, attending)
        return self._calls[attending]
