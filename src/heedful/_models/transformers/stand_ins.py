"""What stands for Transformers' own objects and functions while a layer is recorded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache

from heedful._frameworks.transformers import is_continuous_batch, is_key_sharing_dict
from heedful._models.recording import attention, sides
from heedful._models.recording.arguments import Arguments, Untouchable
from heedful._models.recording.lengths import BATCH, ENCODED, KEYS, PAST, THREAD, TOKENS, Unrecordable, length_for
from heedful._models.recording.sides import Scope, Side
from heedful._models.recording.symbols import Symbol, symbol
from heedful._models.recording.watch import followed
from heedful._models.transformers import caches, states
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
            if key_states.dtype not in (value_states.dtype, torch.float32) or KEYS in recorder.finders:
                raise Unrecordable("updates its cache twice, or with values that do not fit the keys' dtype")
            sizes = key_states.shape[1], key_states.shape[3], value_states.shape[3], key_states.dtype

            def reserve(arguments: Arguments, zeroed: bool) -> Any:
                return caches.reserve(find(arguments.leaves), layer_idx, (arguments.batch, *sizes), arguments, zeroed)

            held = attention.cached(key_states, value_states, reserve)
        recorder.finders[KEYS] = lambda given: find(given.leaves).get_mask_sizes(given.length, layer_idx)[0]
        seen = Side(lambda scope: caches.seen_rows(find(scope.arguments), layer_idx, scope.sizes[TOKENS]))
        for part, x in enumerate(held):
            x.in_cache = sides.part_of(seen, part)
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
        self.later(lambda shared, *found: shared.__setitem__(key, found), *(x.in_cache for x in pair))


@functools.lru_cache(256)
def maker_for(kind: type) -> tuple[Callable[[type, int], Any], bool]:
    """Of a stand-in for an argument of this type; and whether that is a cache."""
    if issubclass(kind, Cache):
        return _Cache, True
    return _SharedKeys if is_key_sharing_dict(kind) else Untouchable, False


def _in_python(attend: Side, bias: Symbol | None, mask: Symbol | None, scale: float) -> Side:
    terms = [None if x is None else x.side for x in (mask, bias)]

    def bound(scope: Scope) -> Callable[..., Any]:
        mask, bias = (term and scope.value(term) for term in terms)
        return functools.partial(scope.value(attend), mask=mask, scale=scale, dropout=0.0, biases=bias)

    return Side(bound)


def attend(
    module: Any, inputs: tuple[Symbol, Symbol, Symbol], mask: Any, dropout: Any, scaling: Any, keywords: Any
) -> Any:
    """In place of heedful's function for Transformers' attention interface."""
    own, recorder, bias = stood_in_for(getattr(module, "config", None)), THREAD.recorder, keywords.get("position_bias")
    if is_continuous_batch(keywords) or any(keywords.get(name) is not None for name in PACKING_KEYWORDS):
        raise Unrecordable("was given packed sequences, or a paged cache")
    is_linearized = "heedful_attend" in keywords
    if not is_linearized and (own == "eager" or (own and replacement_refusal(own, module))):
        function = code_of(module).function(own)
        return followed(function, module, *inputs, mask, dropout=dropout, scaling=scaling, **keywords)
    recorder.draws |= dropout > 0
    with recorder.paused():
        if is_linearized:
            scale = inputs[0].shape[-1] ** -0.5 if scaling is None else scaling
            in_python = _in_python(keywords["heedful_attend"], bias, mask, scale)
            out = attention.attend(*inputs, scale, None, attention.Sight(), in_python=in_python)
            return recorder.call(torch.transpose, (out, 1, 2)), None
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
        out = attention.attend(*inputs, scaling, keywords.get("softcap"), sight, takes_packing=sinks is None)
        return recorder.call(torch.transpose, (out, 1, 2)), None
