"""What stands for Transformers' own objects and functions while a layer is recorded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache

from heedful._frameworks.transformers import (
    BATCH_KEYWORDS,
    is_continuous_batch,
    is_key_sharing_dict,
    is_wrapped_cache_class,
)
from heedful._models.recording import attention, sides
from heedful._models.recording.arguments import Arguments, Untouchable
from heedful._models.recording.lengths import BATCH, ENCODED, KEYS, PAST, THREAD, TOKENS, Unrecordable, length_for
from heedful._models.recording.sides import Side
from heedful._models.recording.symbols import Symbol, symbol
from heedful._models.recording.watch import followed
from heedful._models.running.slots import Need
from heedful._models.transformers import batches, caches, states
from heedful._ops import stand_in
from heedful.hf._attend import is_causal_without_mask
from heedful.hf._implementation import code_of, stood_in_for
from heedful.hf._takes import PACKING_KEYWORDS, keywords_refusal, replacement_refusal, sinks_in, wants_weights


class _StandIn(Untouchable):
    """For an argument, or for what `path` leads to inside it."""

    find: Callable[[Any], Any]  # what it stands for, among a call's arguments

    def __init__(self, kind: type, place: int, path: Callable[[Any], Any] = lambda argument: argument) -> None:
        super().__init__(kind, place)
        vars(self)["find"] = lambda leaves: path(leaves[place])

    def inner(self, maker: Callable[..., Any], step: Callable[[Any], Any]) -> Any:
        find, place = self.find, self._stands_for[1]
        return maker(type(step(find(THREAD.recorder.scope.arguments))), place, lambda whole: step(find({place: whole})))

    def answer(self, question: Callable[[Any], Any]) -> Any:
        find = self.find
        return THREAD.recorder.answer(lambda scope: question(find(scope.arguments)))

    def keys_at(self, step: Callable[[Any], Any], rows: int) -> Symbol:
        """A tensor that it holds, (batch, heads, rows, size)."""
        find, recorder = self.find, THREAD.recorder
        side = Side(lambda scope: step(find(scope.arguments)))
        with recorder.paused():
            real = recorder.scope.value(side)
            x = symbol((BATCH, real.shape[1], rows, real.shape[3]), real.dtype, is_given=True)
            x.side = sides.given(side.compute, x)
        return x

    def later(self, effect: Callable[..., Any], *values: Side) -> None:
        find = self.find
        THREAD.recorder.effects.append(Side(lambda scope: effect(find(scope.arguments), *map(scope.value, values))))

    def __bool__(self) -> Any:
        return self.answer(bool)


class _Flags(_StandIn):
    def get(self, key: int) -> Any:
        return self.answer(lambda flags: flags.get(key))

    def __setitem__(self, key: int, value: bool) -> None:  # type: ignore[override]
        self.later(lambda flags: flags.__setitem__(key, value))


class _EncodersKeys(_StandIn):
    """The part of a cache that cross attention fills once; or its `layers`; or one of those."""

    layers = property(lambda self: self.inner(_EncodersKeys, lambda cache: cache.layers))
    keys = property(lambda self: self.keys_at(lambda layer: layer.keys, ENCODED))
    values = property(lambda self: self.keys_at(lambda layer: layer.values, ENCODED))

    def __getitem__(self, index: int) -> Any:
        return self.inner(_EncodersKeys, lambda layers: layers[index])

    def update(self, keys: Symbol, values: Symbol, index: int, *others: Any, **options: Any) -> tuple[Symbol, Symbol]:
        if not (keys.side and values.side) or self.answer(
            lambda cache: caches.refusal(cache) or int(cache.get_seq_length(index))
        ):
            raise Unrecordable("adds to its cache of the encoder's keys")
        self.later(lambda cache, k, v: cache.update(k, v, index), keys.side, values.side)
        return keys, values


def _sizes_to_cache(keys: Symbol, values: Symbol) -> tuple[int, int, int, torch.dtype]:
    if keys.dtype not in (values.dtype, torch.float32) or KEYS in THREAD.recorder.finders:
        raise Unrecordable("updates its cache twice, or with values that do not fit the keys' dtype")
    return keys.shape[1], keys.shape[3], values.shape[3], keys.dtype


class _PagedCache(_StandIn):
    def update(self, key_states: Symbol, value_states: Symbol, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        find, recorder = self.find, THREAD.recorder
        with recorder.paused():
            sizes, given = (
                _sizes_to_cache(key_states, value_states),
                {x: kwargs[x] for x in BATCH_KEYWORDS if kwargs.get(x) is not None},
            )
            if not all(type(x) is Untouchable for x in given.values()):
                raise Unrecordable("changes what describes its batch")
            places = {name: x._stands_for[1] for name, x in given.items()}

            def reserve(arguments: Arguments, need: Need) -> Any:
                keywords = {name: arguments.leaves[place] for name, place in places.items()}
                return batches.reserve(find(arguments.leaves), layer_idx, sizes, keywords, arguments.length, need)

            recorder.finders[KEYS] = lambda arguments: arguments.sizes[KEYS]
            return tuple(attention.cached(key_states, value_states, attention.CacheAccess(reserve, is_paged=True)))


class _Cache(_StandIn, states.RecordedStates):
    self_attention_cache = property(lambda self: self.inner(_Cache, lambda cache: cache.self_attention_cache))
    cross_attention_cache = property(lambda self: self.inner(_EncodersKeys, lambda cache: cache.cross_attention_cache))
    is_updated = property(lambda self: self.inner(_Flags, lambda cache: cache.is_updated))

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        find, recorder = self.find, THREAD.recorder
        if vars(recorder).setdefault("counted_layer", layer_idx) != layer_idx or KEYS in recorder.finders:
            return Untouchable(int, 0)  # T5's cross attention asks again, to no purpose
        recorder.finders[PAST] = lambda arguments: int(find(arguments.leaves).get_seq_length(layer_idx))
        return length_for(PAST)

    def update(self, key_states: Symbol, value_states: Symbol, layer_idx: int, *others: Any, **options: Any) -> Any:
        find, recorder = self.find, THREAD.recorder
        with recorder.paused():
            sizes = _sizes_to_cache(key_states, value_states)

            def reserve(arguments: Arguments, need: Need) -> Any:
                return caches.reserve(find(arguments.leaves), layer_idx, (arguments.batch, *sizes), arguments, need)

            access = attention.CacheAccess(reserve, lambda given: caches.may_share(find(given.leaves), layer_idx))
            held = attention.cached(key_states, value_states, access)
        recorder.finders[KEYS] = lambda given: find(given.leaves).get_mask_sizes(given.length, layer_idx)[0]
        seen = Side(lambda scope: caches.seen_rows(find(scope.arguments), layer_idx, scope.sizes[TOKENS]))
        for part, x in enumerate(held):
            x.in_cache = sides.part_of(seen, part, 2)
        return tuple(held)


class _SharedKeys(_StandIn):
    """The keys and values that some of Gemma's layers leave for later ones."""

    def __getitem__(self, key: str) -> Any:
        rows = KEYS if THREAD.recorder.arguments.has_cache else TOKENS
        THREAD.recorder.finders.setdefault(KEYS, lambda given, find=self.find: find(given.leaves)[key][0].shape[2])
        return self.keys_at(lambda shared: shared[key][0], rows), self.keys_at(lambda shared: shared[key][1], rows)

    def __setitem__(self, key: str, pair: Any) -> None:  # type: ignore[override]
        if not all(x.in_cache for x in pair):
            raise Unrecordable("leaves its keys for a later layer, but has no cache")
        THREAD.recorder.lends_keys = True
        self.later(lambda shared, *found: shared.__setitem__(key, found), *(x.in_cache for x in pair))


@functools.lru_cache(256)
def maker_for(kind: type) -> tuple[Callable[[type, int], Any], bool]:
    """Of a stand-in for an argument of this type; and whether that is a cache."""
    if issubclass(kind, Cache):
        return _Cache, True
    if is_wrapped_cache_class(kind):
        return _PagedCache, True
    return _SharedKeys if is_key_sharing_dict(kind) else Untouchable, False


def attend(module: Any, inputs: Any, mask: Any, dropout: Any, scaling: Any, keywords: Any) -> Any:
    """In place of heedful's function for Transformers' attention interface."""
    own, recorder, bias = stood_in_for(getattr(module, "config", None)), THREAD.recorder, keywords.get("position_bias")
    if type(keywords.get("cache")) is _PagedCache and not recorder.updates:  # the layer has left this to its attention
        inputs = inputs[0], *keywords.pop("cache").update(*inputs[1:], module.layer_idx, keywords)
    if any(update.cache.is_paged for update in recorder.updates):
        keywords = {name: value for name, value in keywords.items() if name not in BATCH_KEYWORDS}
    if is_continuous_batch(keywords) or any(keywords.get(name) is not None for name in PACKING_KEYWORDS):
        raise Unrecordable("was given packed sequences, or a paged cache")
    if own == "eager" or (own and replacement_refusal(own, module)):
        function = code_of(module).function(own)
        return followed(function, module, *inputs, mask, dropout=dropout, scaling=scaling, **keywords)
    recorder.draws |= dropout > 0
    with recorder.paused():
        if wants_weights(module, keywords) or (own is None and code_of(module).always_returns_weights):
            raise Unrecordable("was asked for its attention weights")
        if reason := keywords_refusal(own, module, keywords) or stand_in.dropout_refusal(dropout):
            raise Unrecordable(f"has an attention that keeps its own code, because {reason}")
        if own is None and mask is None and keywords.get("sliding_window"):
            raise Unrecordable("has a window but no mask")
        sinks = recorder.symbol_for(sinks_in(keywords))
        if sinks is not None and (own is not None or sinks.side is None or sinks.shape != inputs[0].shape[1:2]):
            raise Unrecordable("has attention sinks that its own function may ignore, or not one for each head")
        is_causal = mask is None and is_causal_without_mask(own, module, keywords)
        terms: Any = tuple(recorder.symbol_for(x).side for x in (mask, bias) if x is not None)
        sight = attention.Sight(
            terms, is_causal, True, averages_if_blind=own == "sdpa" and bias is not None, zeroes_if_blind=own is None
        )
        sight = (
            sight if sinks is None else sight._replace(sinks=recorder.call(torch.reshape, (sinks, (1, -1, 1, 1))).side)
        )
        out = attention.attend(
            inputs[0], inputs[1], inputs[2], scaling, keywords.get("softcap"), sight, takes_packing=sinks is None
        )
        return recorder.call(torch.transpose, (out, 1, 2)), None
