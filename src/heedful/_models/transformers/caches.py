"""Transformers' caches, as the kernels extend them in place.

A dynamic layer's keys and values move into a *room*: buffers with spare rows. While they are there, the layer is an
instance of a subclass. Whoever reads or sets them, by name or through `vars`, turns it back into Transformers' own
class, with tensors of their own that no kernel writes to. So a cache behaves, copies and saves exactly as it did.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticCache,
    StaticLayer,
)

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.recording.arguments import Arguments
from heedful._models.recording.sides import Misfit
from heedful._models.running.calls import Slot, settle
from heedful._models.transformers.stock import are_stock

Shape = tuple[int, int, int, int, torch.dtype]  # samples, heads, the sizes of a key and of a value, and their dtype
_LEAST_SPARE_ROWS = 64
_MISFIT = "its cache holds keys of another shape or kind"
_attributes_of = vars(CacheLayerMixin)["__dict__"].__get__  # as they are, where `vars` would leave the room
_leaving = threading.RLock()  # several threads may read one cache


def _fits(shape: Shape, keys: Any, values: Any) -> bool:
    are_plain = all(is_cpu_memory(x) and x.ndim == 4 and not arrays.requires_gradient(x) for x in (keys, values))
    is_pair = are_plain and (keys.shape[:3], keys.dtype) == (values.shape[:3], values.dtype)
    return is_pair and (*keys.shape[:2], keys.shape[3], values.shape[3], keys.dtype) == shape


class _Room:
    def __init__(self, shape: Shape, rows: int, zeroed: bool = False) -> None:
        """For this many rows and some more. Spare rows take no memory until they are written."""
        samples, heads, *dims, dtype = self.shape = shape
        self.capacity, self.dtype = rows + max(rows // 2, _LEAST_SPARE_ROWS), arrays.DTYPE_NAMES[dtype]
        with torch.inference_mode(False):  # so that they may be written in any mode
            self.buffers = [torch.empty(samples, heads, self.capacity, dim, dtype=dtype, device="cpu") for dim in dims]
        for buffer in self.buffers if zeroed else ():
            buffer[:, :, :rows] = 0
        self.words = *TENSORS.place_of(self.buffers[0]), *TENSORS.place_of(self.buffers[1])
        self.start = self.end = 0

    @classmethod
    def holding(cls, shape: Shape, filled: list[Tensor], new_rows: int) -> "_Room":
        room = cls(shape, filled[0].shape[2] + new_rows)
        room.end = filled[0].shape[2]
        for target, source in zip(room.filled(), filled, strict=True):
            target.copy_(source.detach())
        return room

    def filled(self) -> list[Tensor]:
        return [buffer[:, :, self.start : self.end] for buffer in self.buffers]


def _stock_state(layer: Any) -> dict[str, Any]:
    state = dict(_attributes_of(layer))
    filled = state.pop("_room").filled()
    keys, values = (x.clone(memory_format=torch.contiguous_format) if layer.is_initialized else None for x in filled)
    return state | {"keys": keys, "values": values}


def _out_of_room(layer: Any) -> Any:
    settle(layer)
    with _leaving:
        if isinstance(layer, _InRoom):
            _attributes_of(layer).update(_stock_state(layer))
            layer.__class__ = layer.STOCK
            del layer._room
    return layer


def _leaving_the_room(name: str) -> Any:
    return property(lambda x: getattr(_out_of_room(x), name), lambda x, value: setattr(_out_of_room(x), name, value))


class _InRoom(CacheLayerMixin):  # type: ignore[misc]
    _room: _Room
    STOCK: Any
    is_initialized: bool
    keys, values, __dict__ = map(_leaving_the_room, ("keys", "values", "__dict__"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle(self)
        with _leaving:
            if not isinstance(self, _InRoom):  # since a moment ago
                return self.__reduce_ex__(protocol)
            return self.STOCK, (self.sliding_window,) if self.is_sliding else (), _stock_state(self)

    def advance(self, rows: int) -> None:
        if not self.is_initialized:
            self.device, self.is_initialized = self._room.buffers[0].device, True
        self._room.end += rows

    def get_seq_length(self) -> int:
        settle(self)
        room = None if self.is_sliding else _attributes_of(self).get("_room")
        return super().get_seq_length() if room is None else room.end

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        settle(self)
        return super().get_mask_sizes(query_length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        settle(self)
        old = self._room
        if self.is_initialized:
            room = _Room((len(beam_idx), *old.shape[1:]), old.end - old.start)
            room.end = old.end - old.start
            for target, source in zip(room.filled(), old.filled(), strict=True):
                torch.index_select(source, 0, beam_idx.cpu(), out=target)
            self._room = room


class GrowingLayer(_InRoom, DynamicLayer):  # type: ignore[misc]
    STOCK = DynamicLayer

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Assisted decoding takes tokens back at every step, which needs no copy."""
        count = args[0] if len(args) == 1 and not kwargs else None
        if type(count) is int and count < 0:
            self._room.end = max(self.get_seq_length() + count, 0)
        else:
            _out_of_room(self).crop(*args, **kwargs)


class GrowingSlidingLayer(_InRoom, DynamicSlidingWindowLayer):  # type: ignore[misc]
    STOCK = DynamicSlidingWindowLayer

    def advance(self, rows: int) -> None:
        super().advance(rows)
        self.cumulative_length += rows
        if not getattr(self, "record_past", False):
            room = self._room
            room.start = max(room.start, room.end - self.sliding_window + 1)
            if room.capacity > 2 * (self.sliding_window + _LEAST_SPARE_ROWS):  # after a long prompt
                self._room = _Room.holding(room.shape, room.filled(), 0)


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingSlidingLayer}
_LAYERS = {*_GROWING, *_GROWING.values(), StaticLayer}


def _enter_room(layer: Any, shape: Shape, rows: int, zeroed: bool) -> None:
    if not layer.is_initialized or layer.keys.numel() == 0:
        room = _Room(shape, rows, zeroed)
    elif _fits(shape, layer.keys, layer.values):
        room = _Room.holding(shape, [layer.keys, layer.values], rows)
    else:
        raise Misfit(_MISFIT)
    layer._room, layer.__class__ = room, _GROWING[type(layer)]
    del _attributes_of(layer)["keys"], _attributes_of(layer)["values"]


def _first_seen(layer: Any) -> int:
    room = layer._room
    return max(room.start, room.end - layer.sliding_window + 1) if layer.is_sliding else room.start


def _in_room(layer: Any, shape: Shape, rows: int, zeroed: bool) -> Slot:
    if type(layer) in _GROWING or not layer.is_initialized:  # in the second case, an earlier call failed
        _enter_room(_out_of_room(layer), shape, rows, zeroed)
        zeroed = False
    room = layer._room
    if room.shape != shape:
        raise Misfit(_MISFIT)
    if room.end + rows > room.capacity or (zeroed and room.end == room.start):
        is_empty = room.end == room.start
        room = layer._room = _Room(shape, rows, zeroed) if is_empty else _Room.holding(shape, room.filled(), rows)
    return Slot(room.words, room.buffers, (_first_seen(layer), room.end, room.dtype, False), layer.advance, id(layer))


def _in_static_layer(layer: Any, shape: Shape, rows: int, zeroed: bool) -> Slot:
    samples, heads, *dims, dtype = shape
    if not layer.is_initialized:
        layer.lazy_initialization(*(torch.empty(samples, heads, 0, dim, dtype=dtype, device="cpu") for dim in dims))
    keys, values, length = layer.keys, layer.values, layer.get_seq_length()
    if not (_fits(shape, keys, values) and keys.is_contiguous() and values.is_contiguous() and type(length) is Tensor):
        raise Misfit(_MISFIT)
    if not 0 <= int(length) <= keys.shape[2] - rows:
        raise Misfit("its static cache is full")
    words = *TENSORS.place_of(keys), *TENSORS.place_of(values)
    return Slot(words, (keys, values), (0, int(length), arrays.DTYPE_NAMES[dtype], True), length.add_, id(layer))


def refusal(cache: Any) -> str | None:
    if type(cache) not in (DynamicCache, StaticCache):
        return f"its cache is a {type(cache).__name__}"
    if cache.offloading:
        return "its cache is offloaded"
    updates = type(cache).update, DynamicLayer.update, DynamicSlidingWindowLayer.update, StaticLayer.update
    return "its cache's `update` has been replaced" if "update" in vars(cache) or not are_stock(*updates) else None


def reserve(cache: Any, index: int, shape: Shape, arguments: Arguments, zeroed: bool) -> Slot:
    """Room for the call's new rows in one layer. What the cache holds stays the same.

    `zeroed` is for an empty cache, some of whose new rows will not be written.
    """
    if cache is not arguments.checked_cache and (reason := refusal(cache)):
        raise Misfit(reason)
    arguments.checked_cache, layers = cache, cache.layers
    if index >= len(layers) and cache.layer_class_to_replicate is DynamicLayer:
        layers.extend(DynamicLayer() for _ in range(len(layers), index + 1))
    layer: Any = layers[index] if index < len(layers) else None
    is_plain = type(layer) in _LAYERS and "update" not in _attributes_of(layer)
    if not is_plain or (layer.is_sliding and layer.sliding_window < 2):
        raise Misfit(f"its cache's layer is a {type(layer).__name__}, or has been changed")
    settle(layer)
    return (_in_static_layer if type(layer) is StaticLayer else _in_room)(layer, shape, arguments.length, zeroed)


def seen_rows(cache: Any, index: int, new_rows: int) -> list[Tensor]:
    """What `update` would return, between `reserve` and the launch."""
    layer = cache.layers[index]
    if type(layer) is StaticLayer:
        return [layer.keys, layer.values]
    return [buffer[:, :, _first_seen(layer) : layer._room.end + new_rows] for buffer in layer._room.buffers]
