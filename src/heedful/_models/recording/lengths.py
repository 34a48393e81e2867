"""The sizes that change from call to call. One recording serves all of them.

To PyTorch each is a large prime, so any shape can be read back as a product of them. The model's code sees a `Length`.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

BATCH, TOKENS, KEYS, ENCODED, PAST = PRIMES = 4099, 100003, 100019, 100043, 100049
UNKNOWN = 100057  # a size that follows those in some other way than as a multiple
Sizes = Mapping[int, int]  # each prime's true value


class _AsPrimes(dict[int, int]):
    """Each size is its prime. The keys are those that have been asked for."""

    def __missing__(self, prime: int) -> int:
        return self.setdefault(prime, prime)


class _Thread(threading.local):
    recorder: Any = None  # a recording has a thread of its own


THREAD = _Thread()


def is_recording() -> bool:
    return not torch.compiler.is_dynamo_compiling() and THREAD.recorder is not None


class Unrecordable(BaseException):
    """The message says what the code does, for the report. No `except Exception` of the model's may swallow it."""


@functools.lru_cache(1024)
def primes_in(size: int) -> tuple[int, ...]:
    return tuple(prime for prime in PRIMES if size and size % prime == 0)


def true_size(size: int, sizes: Sizes) -> int:
    for prime in primes_in(size):
        size = size // prime * sizes[prime]
    return size


class Length(torch.SymInt):
    """It may go into shapes and comparisons. PyTorch's parser takes a SymInt without asking for its value."""

    def __init__(self, value_in: Callable[[Sizes], int]) -> None:
        asked = _AsPrimes()
        self.value_in, self.encoded, self.primes = value_in, value_in(asked), frozenset(asked)

    def _as_number(self, *arguments: Any) -> NoReturn:
        raise Unrecordable("uses the size of its input as a number")

    def __repr__(self) -> str:
        return f"Length({self.encoded})"

    def __bool__(self) -> Any:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __hash__(self) -> int:
        return self._as_number()


def _combined(combine: Callable[[int, int], Any], first: Any, second: Any) -> Callable[[Sizes], Any]:
    left, right = (x.value_in if isinstance(x, Length) else lambda _, x=x: x for x in (first, second))
    return lambda sizes: combine(left(sizes), right(sizes))


def _arithmetic(combine: Callable[[int, int], int], length: Length, other: Any) -> Any:
    if isinstance(other, torch.Tensor):
        return NotImplemented
    return Length(_combined(combine, length, other)) if isinstance(other, int | Length) else length._as_number()


def _comparison(compare: Callable[[int, int], bool], length: Length, other: Any) -> Any:
    """It is answered for this call. The recording then serves only the calls that get the same answer."""
    if not isinstance(other, int | float | Length):
        return NotImplemented
    if other is length:
        return compare(0, 0)
    question, THREAD.recorder.asks_for_sizes = _combined(compare, length, other), True
    return THREAD.recorder.answer(lambda scope: question(scope.sizes))


def _method(function: Callable[..., Any], operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda length, other: function(operation, length, other)


for _name in "add", "sub", "mul", "floordiv", "mod":
    _operation = getattr(operator, _name)
    setattr(Length, f"__{_name}__", _method(_arithmetic, _operation))
    setattr(Length, f"__r{_name}__", _method(_arithmetic, lambda x, y, combine=_operation: combine(y, x)))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Length, f"__{_name}__", _method(_comparison, getattr(operator, _name)))
for _name in "index", "int", "float", "truediv", "rtruediv", "pow", "rpow":
    setattr(Length, f"__{_name}__", Length._as_number)

_lengths: dict[int, Length] = {}


def length_for(size: int) -> Any:
    """What the model's code sees of a size."""
    if primes_in(size) and size not in _lengths:
        _lengths[size] = Length(lambda sizes: true_size(size, sizes))
    return _lengths.get(size, size)


class Shape(tuple[Any, ...]):
    """In place of a `torch.Size`."""

    def numel(self) -> Any:
        return math.prod(self)


def shape_for(sizes: Sequence[int]) -> Sequence[Any]:
    return Shape(map(length_for, sizes)) if any(map(primes_in, sizes)) else torch.Size(sizes)
