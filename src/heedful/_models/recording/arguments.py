"""A call's arguments, as far as a recording depends on them; and what stands for them while it is made."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._frameworks.transformers import BATCH_KEYWORDS
from heedful._models import pickles
from heedful._models.recording.lengths import BATCH, ENCODED, KEYS, TOKENS, Unrecordable
from heedful._models.recording.walk import VALUES

# Names only help to guess which sizes will change. Any guess is right for the calls that it describes.
_OF_AN_ENCODER = "encoder", "memory", "context", "cross", "key_value_states"
_OF_PAIRS = "mask", "bias", "alibi"
_SIGNATURES_KEPT = 1024


class Untouchable:
    """It stands for an object that the code may hand on, but not use."""

    _stands_for: tuple[type, int]  # its type, and its place among the arguments

    def __init__(self, kind: type, place: int) -> None:
        object.__setattr__(self, "_stands_for", (kind, place))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._stands_for[0]

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Unrecordable(f"uses its {self._stands_for[0].__name__}" + "".join(f"'s `{x}`" for x in arguments[:1]))

    __getattr__ = __setattr__ = __call__ = __bool__ = __len__ = __iter__ = __contains__ = __eq__ = _refuse
    __getitem__ = __setitem__ = __hash__ = __index__ = __float__ = _refuse


class Typed(NamedTuple):
    """A tensor argument."""

    shape: tuple[int, ...]
    dtype: Any


class Foreign(NamedTuple):
    """Any other object. Its stand-in is made by `make(kind, its place among the leaves)`."""

    kind: type
    make: Callable[[type, int], Any]


@functools.cache
def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]


@functools.lru_cache(_SIGNATURES_KEPT)
def _traits(name: str) -> tuple[bool, bool]:
    return any(word in name for word in _OF_AN_ENCODER), any(word in name for word in _OF_PAIRS)


@functools.lru_cache(_SIGNATURES_KEPT)
def token_for(*traits: Any) -> object:
    """Equal traits mostly get the same one, and others never do. It is much quicker to compare."""
    return object()


@functools.lru_cache(_SIGNATURES_KEPT)
def _stand_in_maker(kind: type) -> tuple[Callable[[type, int], Any], bool]:
    """And whether it is for a cache."""
    if not any(base.__module__.startswith("transformers.") for base in kind.__mro__):
        return Untouchable, False
    return pickles.resolved("transformers.stand_ins:maker_for")(kind)


def _rebuilt(described: Any, leaf: Callable[[Any, int], Any]) -> list[Any]:
    def value(kind: Any, inside: Any) -> Any:
        if kind is Typed or isinstance(kind, Foreign):
            return leaf(kind, inside)
        return kind(_rebuilt(inside, leaf)) if kind in (tuple, list) else inside

    return [value(*each) for each in described]


class Arguments:
    """The first is the input: a tensor whose first two axes are the batch and the tokens, in either order."""

    def __init__(self, names: tuple[str, ...], args: Any, kwargs: Any, is_length_first: bool, ambient: Any) -> None:
        named = (*zip((*names, *[""] * len(args)), args, strict=False), *kwargs.items())
        self.leaves: list[Any] = []  # the tensors and foreign objects, in order
        self.is_length_first, self.has_mutable_parts, self.has_cache = is_length_first, False, False
        self.checked_cache: Any = None  # which has been found to be an ordinary one
        self._tensors: list[tuple[int, str]] = []
        opaque = BATCH_KEYWORDS if "read_index" in kwargs else ()
        self.skeleton = tuple([self._described(name, value, name in opaque) for name, value in named])
        self.keywords = tuple(kwargs)
        first, second = self.leaves[0].shape[:2]
        self.batch, self.length = (second, first) if is_length_first else (first, second)
        self.sizes = {BATCH: self.batch, TOKENS: self.length}
        self.types = {place: self._typed(place, name) for place, name in self._tensors}
        self.device, self.leaves[0] = self.leaves[0].device, None  # the next layer may have the same other arguments
        # Calls that one recording can serve get the same object.
        self.signature = token_for(self.skeleton, self.keywords, *self.types.values(), self.device, ambient)

    def _described(self, name: str, value: Any, is_opaque: bool = False) -> Any:
        kind: Any = type(value)
        if is_opaque and value is not None:
            self.leaves.append(value)
            return Foreign(kind, Untouchable), len(self.leaves) - 1
        if kind is tuple or kind is list:
            self.has_mutable_parts |= kind is list
            return kind, tuple([self._described(name, member) for member in value])
        if isinstance(value, VALUES):
            return kind, value
        self.leaves.append(value)
        is_dense = kind in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested
        if len(self.leaves) == 1 or is_dense or getattr(kind, "stands_for_tensor", False):
            self._tensors.append((len(self.leaves) - 1, name))
            return Typed, len(self.leaves) - 1
        make, is_cache = _stand_in_maker(kind)
        self.has_cache |= is_cache
        return Foreign(kind, make), len(self.leaves) - 1

    def _labelled(self, shape: list[int], dim: int, *primes: int) -> None:
        """With the first of the primes that has its size, or has none yet."""
        for prime in primes:
            if self.sizes.setdefault(prime, shape[dim]) == shape[dim]:
                shape[dim] = prime
                return

    def _typed(self, place: int, name: str) -> Typed:
        value, (is_encoders, is_of_pairs) = self.leaves[place], _traits(name)
        shape, axes = list(value.shape), (TOKENS, BATCH) if self.is_length_first else (BATCH, TOKENS)
        if place == 0:
            shape[:2] = axes
        elif is_of_pairs and len(shape) > 1:
            is_padding = len(shape) == 2 and ("padding" in name or shape[0] == self.batch != shape[1] or self.has_cache)
            keys = ENCODED if is_encoders else KEYS if self.has_cache and not is_padding else TOKENS
            self._labelled(shape, -1, keys, KEYS)
            self._labelled(shape, -2, BATCH if is_padding else TOKENS)
            if len(shape) == 3 and shape[0] % self.batch == 0:  # each sample's heads
                shape[0] = shape[0] // self.batch * BATCH
            self._labelled(shape, 0, *[BATCH] * (len(shape) > 3))
        elif len(shape) > 1:
            first = int(len(shape) > 3 and shape[1:3] == [self.batch, self.length])  # rotary tables for several axes
            for dim, prime in enumerate(axes, first):
                self._labelled(shape, dim, *((ENCODED,) if is_encoders else (TOKENS,)) if prime == TOKENS else (prime,))
        return Typed(tuple(shape), value.dtype)

    def rebuilt(self, leaf: Callable[[Any, int], Any]) -> tuple[list[Any], dict[str, Any]]:
        """With `leaf(Typed or its Foreign, its place)` for each of the leaves."""
        found = _rebuilt(self.skeleton, leaf)
        count = len(found) - len(self.keywords)
        return found[:count], dict(zip(self.keywords, found[count:], strict=True))
