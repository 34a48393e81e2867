"""Transformers' caches, as the kernels extend them in place.

A dynamic layer's keys and values move into a room. While they are there, the layer is an instance of a subclass.
Whoever reads or sets them, by name or through `vars`, turns it back into Transformers' own class, with tensors of their
own that no kernel writes to. So a cache behaves, copies and saves exactly as it did. One in int8 stays in its room when
it is read, copied or saved.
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
from heedful._models import pickles
from heedful._models.recording.arguments import Arguments
from heedful._models.recording.sides import Misfit
from heedful._models.running.masks import Seen
from heedful._models.running.slots import Filled, Need, Slot, settle
from heedful._models.transformers.rooms import LEAST_SPARE_ROWS, CodedRoom, Room, Shape
from heedful._models.transformers.shared_rooms import SharedRoom
from heedful._models.transformers.stock import are_stock
from heedful._ops.attention.cpu.int8.layout import SEGMENT_KEYS

_MISFIT = "its cache holds keys of another shape or kind"
_attributes_of = vars(CacheLayerMixin)["__dict__"].__get__  # as they are, where `vars` would leave the room
_leaving = threading.RLock()  # several threads may read one cache


def _fits(shape: Shape, keys: Any, values: Any) -> bool:
    are_plain = all(is_cpu_memory(x) and x.ndim == 4 and not arrays.requires_gradient(x) for x in (keys, values))
    is_pair = are_plain and (keys.shape[:3], keys.dtype) == (values.shape[:3], values.dtype)
    return is_pair and (*keys.shape[:2], keys.shape[3], values.shape[3], keys.dtype) == shape


def _contiguous(room: Any, is_coded: bool, new_rows: int = 0) -> Any:
    kind = CodedRoom if is_coded else Room
    return room if type(room) is kind else kind.holding(room.shape, room.floats(), new_rows)


def _coded_room(layer: Any) -> CodedRoom | None:
    """Call it with `_leaving` held."""
    if not (isinstance(layer, _InRoom) and layer.is_initialized and layer._room.is_coded):
        return None
    layer._room = _contiguous(layer._room, True)
    return layer._room


def _stock_state(layer: Any) -> dict[str, Any]:
    state = dict(_attributes_of(layer))
    room = state.pop("_room")
    keys, values = room.floats() if layer.is_initialized else (None, None)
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
    def read(layer: Any) -> Any:
        settle(layer)
        with _leaving:
            if (room := _coded_room(layer)) is None:
                return getattr(_out_of_room(layer), name)
            return _attributes_of(layer) if name == "__dict__" else room.lend(name == "values")

    return property(read, lambda layer, value: setattr(_out_of_room(layer), name, value))


class _InRoom(CacheLayerMixin):  # type: ignore[misc]
    _room: Any
    STOCK: Any
    is_initialized: bool
    keys, values, __dict__ = map(_leaving_the_room, ("keys", "values", "__dict__"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle(self)
        with _leaving:
            if not isinstance(self, _InRoom):  # since a moment ago
                return self.__reduce_ex__(protocol)
            arguments = (self.sliding_window,) if self.is_sliding else ()
            if (room := _coded_room(self)) is None:
                return self.STOCK, arguments, _stock_state(self)
            state = {name: value for name, value in _attributes_of(self).items() if name != "_room"}
            return pickles.coded_layer, (self.STOCK, arguments, state, room.saved())

    def advance(self, rows: int) -> None:
        if not self.is_initialized:
            self.device, self.is_initialized = self._room.buffers[0].device, True
        self._room.advance(rows)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """For a call that is not fused."""
        settle(self)
        room, rows = _coded_room(self), key_states.shape[-2]
        if room is None or not (arrays.is_plain_eager() and _fits(room.shape, key_states, value_states)):
            return _out_of_room(self).update(key_states, value_states, *args, **kwargs)
        self._room = room = room.ready_for(rows, Need(Seen()))
        room.write([key_states, value_states])
        seen = room.expanded(_first_seen(self), room.end + rows)
        self.advance(rows)
        return tuple(seen)

    def get_seq_length(self) -> int:
        settle(self)
        room = None if self.is_sliding else _attributes_of(self).get("_room")
        return super().get_seq_length() if room is None else room.end

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        settle(self)
        return super().get_mask_sizes(query_length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        settle(self)
        if self.is_initialized:
            self._room = self._room.selected(beam_idx.cpu())

    def batch_select_indices(self, indices: Any) -> None:
        self.reorder_cache(torch.arange(self._room.shape[0], device="cpu")[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self._room.shape[0], device="cpu").repeat_interleave(repeats))


class GrowingLayer(_InRoom, DynamicLayer):  # type: ignore[misc]
    STOCK = DynamicLayer

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Assisted decoding takes tokens back at every step, which needs no copy."""
        settle(self)
        count, room = args[0] if len(args) == 1 and not kwargs else None, self._room
        if type(count) is int and count < 0 and self.is_initialized:
            is_whole = type(room) is not SharedRoom or room.may_crop(-count)
            self._room = (room if is_whole else _contiguous(room, room.is_coded)).cropped(-count)
        else:
            _by_stock_method(self, "crop", *args, **kwargs)


class GrowingSlidingLayer(_InRoom, DynamicSlidingWindowLayer):  # type: ignore[misc]
    STOCK = DynamicSlidingWindowLayer

    def advance(self, rows: int) -> None:
        super().advance(rows)
        self.cumulative_length += rows
        room, window = self._room, self.sliding_window
        if room.end >= window and not getattr(self, "record_past", False):
            room = self._room = _contiguous(room, room.is_coded)
            room.start = max(room.start, room.end - window + 1)
            if room.end > 2 * (window + (SEGMENT_KEYS if room.is_coded else LEAST_SPARE_ROWS)):  # after a long prompt
                self._room = room.moved()

    def crop(self, *args: Any, **kwargs: Any) -> None:
        _by_stock_method(self, "crop", *args, **kwargs)


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingSlidingLayer}
_LAYERS = {*_GROWING, *_GROWING.values(), StaticLayer}


def _enter(layer: Any, room: Any) -> None:
    layer._room, layer.__class__ = room, _GROWING[type(layer)]
    del _attributes_of(layer)["keys"], _attributes_of(layer)["values"]


def _by_stock_method(layer: Any, name: str, *args: Any, **kwargs: Any) -> None:
    room = layer._room
    getattr(_out_of_room(layer), name)(*args, **kwargs)
    if room.is_coded and layer.is_initialized and _fits(room.shape, layer.keys, layer.values):
        _enter(layer, CodedRoom.holding(room.shape, [layer.keys, layer.values], 0))


def coded_layer(stock: Any, arguments: tuple[Any, ...], state: dict[str, Any], saved: tuple[Any, ...]) -> Any:
    layer = stock(*arguments)
    vars(layer).update(state)
    _enter(layer, CodedRoom.opened(*saved))
    return layer


def _first_room(layer: Any, shape: Shape, rows: int, need: Need, is_coded: bool) -> Any:
    kind = CodedRoom if is_coded else Room
    if not layer.is_initialized or layer.keys.numel() == 0:
        return SharedRoom(shape, need.prefixes, is_coded) if need.prefixes else kind(shape, rows)
    if need.prefixes or not _fits(shape, layer.keys, layer.values):
        raise Misfit(_MISFIT)
    return kind.holding(shape, [layer.keys, layer.values], rows)


def _first_seen(layer: Any) -> int:
    room = layer._room
    return max(room.start, room.end - layer.sliding_window + 1) if layer.is_sliding else room.start


def _in_room(layer: Any, shape: Shape, rows: int, need: Need) -> Slot:
    is_coded = need.wants_int8 and (need.prefixes is not None or not getattr(layer, "record_past", False))
    if type(layer) in _GROWING or not layer.is_initialized or need.prefixes:  # in the second case, a call has failed
        _enter(layer, _first_room(_out_of_room(layer), shape, rows, need, is_coded))
    room = layer._room
    if room.shape != shape:
        raise Misfit(_MISFIT)
    if room.is_coded != is_coded or (type(room) is SharedRoom and room.end and not room.layout.fits(need.seen, rows)):
        room = _contiguous(room, is_coded, rows)
    room = layer._room = room.ready_for(rows, need)
    return Slot(room.words, room.buffers, room.rows_from(_first_seen(layer)), layer.advance, id(layer))


def _in_static_layer(layer: Any, shape: Shape, rows: int, need: Need) -> Slot:
    samples, heads, *dims, dtype = shape
    if not layer.is_initialized:
        layer.lazy_initialization(*(torch.empty(samples, heads, 0, dim, dtype=dtype, device="cpu") for dim in dims))
    keys, values, length = layer.keys, layer.values, layer.get_seq_length()
    if not (_fits(shape, keys, values) and keys.is_contiguous() and values.is_contiguous() and type(length) is Tensor):
        raise Misfit(_MISFIT)
    if not 0 <= int(length) <= keys.shape[2] - rows:
        raise Misfit("its static cache is full")
    words = *TENSORS.place_of(keys), *TENSORS.place_of(values)
    return Slot(words, (keys, values), Filled(0, int(length), arrays.DTYPE_NAMES[dtype], True), length.add_, id(layer))


def refusal(cache: Any) -> str | None:
    if type(cache) not in (DynamicCache, StaticCache):
        return f"its cache is a {type(cache).__name__}"
    if cache.offloading:
        return "its cache is offloaded"
    updates = type(cache).update, DynamicLayer.update, DynamicSlidingWindowLayer.update, StaticLayer.update
    return "its cache's `update` has been replaced" if "update" in vars(cache) or not are_stock(*updates) else None


def may_share(cache: Any, index: int) -> bool:
    """Its layer is empty, and could be given pages."""
    if type(cache) is not DynamicCache:
        return False
    return index >= len(cache.layers) or (type(layer := cache.layers[index]) in _GROWING and not layer.is_initialized)


def reserve(cache: Any, index: int, shape: Shape, arguments: Arguments, need: Need) -> Slot:
    """Room for the call's new rows in one layer. What the cache holds stays the same."""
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
    return (_in_static_layer if type(layer) is StaticLayer else _in_room)(layer, shape, arguments.length, need)


def seen_rows(cache: Any, index: int, new_rows: int) -> list[Tensor]:
    """What `update` would return, between `reserve` and the launch. The room must be of contiguous floats."""
    layer = cache.layers[index]
    if type(layer) is StaticLayer:
        return [layer.keys, layer.values]
    return [buffer[:, :, _first_seen(layer) : layer._room.end + new_rows] for buffer in layer._room.buffers]
