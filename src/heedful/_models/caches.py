"""Transformers' caches, as the kernels extend them in place.

A dynamic layer's keys and values move into a *room*: one buffer with spare rows. While they are there, the layer is an
instance of a subclass. Whoever reads or sets them turns it back into Transformers' own class, with tensors of their own
that no kernel writes to. So a cache behaves, copies and saves exactly as it did.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
)

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.vetting import are_stock

_LEAST_SPARE_ROWS = 64
MISFIT = "its cache holds keys of another shape or kind"


class KeysShape(NamedTuple):
    samples: int
    heads: int
    head_dim: int
    dtype: torch.dtype

    def fits(self, keys: Any, values: Any) -> bool:
        return all(
            is_cpu_memory(x)
            and x.ndim == 4
            and x.shape == keys.shape
            and not arrays.requires_gradient(x)
            and (*x.shape[:2], x.shape[3], x.dtype) == self
            for x in (keys, values)
        )


class Slot(NamedTuple):
    """One layer's keys and values for one launch."""

    frame: tuple[int, ...]  # their addresses and strides
    start: int  # the rows that are filled
    end: int
    memory: Any  # keeps those addresses alive
    advance: Callable[[int], Any] | None = None  # to be told how many rows the launch has added


def slot_of(keys: Tensor, values: Tensor, end: int, advance: Callable[[int], Any] | None = None) -> Slot:
    return Slot((*TENSORS.place_of(keys), *TENSORS.place_of(values)), 0, end, (keys, values), advance)


class _Room:
    def __init__(self, shape: KeysShape, rows: int, zeroed: bool = False) -> None:
        """For this many rows and some more. Spare rows take no memory until they are written."""
        samples, heads, head_dim, dtype = self.shape = shape
        self.capacity = rows + max(rows // 2, _LEAST_SPARE_ROWS)
        with torch.inference_mode(False):  # so that it may be written in any mode
            self.buffer = torch.empty(2, samples, heads, self.capacity, head_dim, dtype=dtype, device="cpu")
        if zeroed:
            self.buffer[:, :, :, :rows] = 0
        self.frame = *TENSORS.place_of(self.buffer[0]), *TENSORS.place_of(self.buffer[1])
        self.start = self.end = 0

    @classmethod
    def holding(cls, shape: KeysShape, keys: Tensor, values: Tensor, new_rows: int) -> "_Room":
        room = cls(shape, keys.shape[2] + new_rows)
        room.end = keys.shape[2]
        for target, source in zip(room.filled(), (keys, values), strict=True):
            target.copy_(source.detach())
        return room

    def filled(self) -> tuple[Tensor, Tensor]:
        return self.buffer[0, :, :, self.start : self.end], self.buffer[1, :, :, self.start : self.end]


def _leaving_the_room(name: str) -> Any:
    def read(layer: Any) -> Any:
        return getattr(layer.leave_room(), name)

    return property(read, lambda layer, value: setattr(layer.leave_room(), name, value))


class _InRoom(CacheLayerMixin):  # type: ignore[misc]
    _room: _Room
    _STOCK: Any
    is_initialized: bool
    keys, values = _leaving_the_room("keys"), _leaving_the_room("values")

    def _stock_state(self) -> dict[str, Any]:
        state = dict(vars(self))
        filled = state.pop("_room").filled()
        keys, values = (x.clone(memory_format=torch.contiguous_format) if self.is_initialized else None for x in filled)
        return state | {"keys": keys, "values": values}

    def leave_room(self) -> Any:
        state = self._stock_state()
        self.__class__, self.__dict__ = self._STOCK, state
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        window = (vars(self)["sliding_window"],) if self._STOCK.is_sliding else ()
        return self._STOCK, window, self._stock_state()

    def advance(self, rows: int) -> None:
        if not self.is_initialized:
            self.device, self.is_initialized = self._room.buffer.device, True
        self._room.end += rows

    def reorder_cache(self, beam_idx: Tensor) -> None:
        old = self._room
        if self.is_initialized:
            room = _Room(old.shape._replace(samples=len(beam_idx)), old.end - old.start)
            room.end = old.end - old.start
            for target, source in zip(room.filled(), old.filled(), strict=True):
                torch.index_select(source, 0, beam_idx.cpu(), out=target)
            self._room = room


class GrowingLayer(_InRoom, DynamicLayer):  # type: ignore[misc]
    _STOCK = DynamicLayer

    def get_seq_length(self) -> int:
        return self._room.end

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Assisted decoding takes tokens back at every step, which needs no copy."""
        count = args[0] if len(args) == 1 and not kwargs else None
        if type(count) is int and count < 0:
            self._room.end = max(self._room.end + count, 0)
        else:
            self.leave_room().crop(*args, **kwargs)


class GrowingSlidingLayer(_InRoom, DynamicSlidingWindowLayer):  # type: ignore[misc]
    _STOCK = DynamicSlidingWindowLayer

    def advance(self, rows: int) -> None:
        super().advance(rows)
        self.cumulative_length += rows
        if not vars(self).get("record_past"):
            room = self._room
            room.start = max(room.start, room.end - self.sliding_window + 1)
            if room.capacity > 2 * (self.sliding_window + _LEAST_SPARE_ROWS):  # after a long prompt
                self._room = _Room.holding(room.shape, *room.filled(), 0)


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingSlidingLayer}


def _in_room(layer: Any, shape: KeysShape, rows: int, zeroed: bool) -> Slot | str:
    if isinstance(layer, _InRoom) and not layer.is_initialized:  # an earlier call failed
        layer.leave_room()
    if isinstance(layer, _InRoom):
        room = layer._room
        if room.shape != shape:
            return MISFIT
        if room.end + rows > room.capacity or (zeroed and room.end == room.start):
            is_empty = room.end == room.start
            room = layer._room = _Room(shape, rows, zeroed) if is_empty else _Room.holding(shape, *room.filled(), rows)
    else:
        if not layer.is_initialized or layer.keys.numel() == 0:
            room = _Room(shape, rows, zeroed)
        elif shape.fits(layer.keys, layer.values):
            room = _Room.holding(shape, layer.keys, layer.values, rows)
        else:
            return MISFIT
        state = {name: value for name, value in vars(layer).items() if name not in ("keys", "values")}
        layer.__class__, layer.__dict__ = _GROWING[type(layer)], state | {"_room": room}
    start = max(room.start, room.end - layer.sliding_window + 1) if layer.is_sliding else room.start
    return Slot(room.frame, start, room.end, room.buffer, layer.advance)


def _in_static_layer(layer: Any, shape: KeysShape, rows: int) -> Slot | str:
    if not layer.is_initialized:
        nothing = torch.empty(shape.samples, shape.heads, 0, shape.head_dim, dtype=shape.dtype, device="cpu")
        layer.lazy_initialization(nothing, nothing)
    keys, values, length = layer.keys, layer.values, layer.get_seq_length()
    if not (shape.fits(keys, values) and keys.is_contiguous() and values.is_contiguous() and type(length) is Tensor):
        return MISFIT
    if not 0 <= int(length) <= keys.shape[2] - rows:
        return "its static cache is full"
    return slot_of(keys, values, int(length), length.add_)


def refusal(cache: Any) -> str | None:
    is_pair = type(cache) is EncoderDecoderCache
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        if type(part) not in (DynamicCache, StaticCache):
            return f"its cache is a {type(part).__name__}"
        if part.offloading:
            return "its cache is offloaded"
        updates = type(part).update, DynamicLayer.update, DynamicSlidingWindowLayer.update, StaticLayer.update
        if "update" in vars(part) or not are_stock(*updates):
            return "its cache's `update` has been replaced"
    return None


def own_part(cache: Any) -> Any:
    """For a layer's attention to its own tokens."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def is_static(cache: Any) -> bool:
    return type(cache) is StaticCache


def reserve(cache: Any, index: int, shape: KeysShape, rows: int, zeroed: bool) -> Slot | str:
    """Room for `rows` new rows in one layer, or the reason why there is none. What the cache holds stays the same.

    `zeroed` is for an empty cache, some of whose new rows will not be written.
    """
    layers = cache.layers
    if cache.layer_class_to_replicate is DynamicLayer:
        layers.extend(DynamicLayer() for _ in range(len(layers), index + 1))
    layer = layers[index] if index < len(layers) else None
    if layer is None or "update" in vars(layer):
        return "its cache lacks a plain layer for it"
    if type(layer) is StaticLayer:
        return _in_static_layer(layer, shape, rows)
    if not (isinstance(layer, _InRoom) or type(layer) in _GROWING) or (layer.is_sliding and layer.sliding_window < 2):
        return f"its cache's layer is a {type(layer).__name__}"
    return _in_room(layer, shape, rows, zeroed)


def cross_keys(cache: Any, index: int, project: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The encoder's keys and values, which the first call puts in the cache."""
    if cache is None:
        return project()
    if not cache.is_updated.get(index):
        cache.cross_attention_cache.update(*project(), index)
        cache.is_updated[index] = True
    layer = cache.cross_attention_cache.layers[index]
    return layer.keys, layer.values
