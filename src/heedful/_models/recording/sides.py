"""Values that do not depend on a layer's input, such as a mask or a table of positions.

Where the kernels cannot compute one for each token, PyTorch repeats the model's own operations in every call.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import private
from heedful._models.recording.lengths import PRIMES, UNKNOWN, Length, Sizes, Unrecordable, true_size

# Two examples show which of a result's sizes follow the call's.
EXAMPLES = [dict(zip(PRIMES, sizes, strict=True)) for sizes in ((2, 3, 7, 5, 4), (3, 5, 11, 13, 6))]
_REMEMBERED_BYTES, _TENSOR_BYTES = 1 << 19, 512  # for each side; and what a tensor costs beside its values
_PRODUCTS_OF_PRIMES = [math.prod(primes) for count in range(3) for primes in itertools.combinations(PRIMES, count)]


class Misfit(Exception):
    """A call is not as its recording assumes. The message is a reason for the report."""


class Scope:
    """One call of a module, or an example of one, which has no `arguments`."""

    def __init__(self, sizes: Sizes, arguments: Any, holder: Any) -> None:
        self.sizes, self.arguments, self._holder = sizes, arguments, holder
        self._values: dict[Side, Any] = {}

    @property
    def weights(self) -> Sequence[Tensor]:
        return self._holder.weights

    @property
    def parts(self) -> Sequence[Any]:
        """The module, and those inside it."""
        return self._holder.parts

    def value(self, side: "Side") -> Any:
        if side not in self._values:
            compute = side.example if self.arguments is None and side.example else side.compute
            try:
                found = self._values[side] = compute(self)
            except (RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
                raise Misfit(f"its work on a mask or another side input raised {error!r}") from None
            if side.shape is not None and not self._has_shape(found, side.shape):
                raise Misfit("a tensor in it had another shape than its recording assumes")
        return self._values[side]

    def _has_shape(self, x: Tensor, shape: Sequence[int]) -> bool:
        expected = self.true_shape(shape)
        return x.shape == expected or (
            x.ndim == len(shape) and all(size in (real, UNKNOWN) for size, real in zip(expected, x.shape, strict=True))
        )

    def give(self, side: "Side", value: Any) -> None:
        self._values[side] = value

    def true_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple([true_size(size, self.sizes) for size in shape])


class Side:
    def __init__(self, compute: Callable[[Scope], Any], shape: Sequence[int] | None = None) -> None:
        """A `shape` is checked in every call."""
        self.compute, self.shape = compute, shape
        self.example: Callable[[Scope], Tensor] | None = None
        self.argument: int | None = None  # its place among the call's, if it is just that
        self.primes: frozenset[int] | None = None  # if it depends on nothing but these sizes


def given(compute: Callable[[Scope], Any], like: Tensor) -> Side:
    """For a tensor that comes with the call."""
    side, shape, dtype, device = Side(compute), tuple(like.shape), like.dtype, like.device
    side.example = lambda scope: torch.zeros(scope.true_shape(shape), dtype=dtype, device=device)
    return side


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the leaves of a function's arguments or results."""
    if isinstance(value, tuple | list) and type(value) is not torch.Size:
        members = [mapped(function, member) for member in value]
        return members if isinstance(value, list) else tuple(members)
    if type(value) is dict:
        return {key: mapped(function, member) for key, member in value.items()}
    if type(value) is slice:
        return slice(function(value.start), function(value.stop), function(value.step))
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def _resolver(value: Any) -> Callable[[Scope], Any]:
    """It gives the value with a call's own sides and lengths in it. A step may use many, so this is worked out once."""
    if type(value) is Side:
        return lambda scope: scope.value(value)
    if type(value) is Length:
        return lambda scope: value.value_in(scope.sizes)
    if not any(type(x) in (Side, Length) for x in leaves(value)):
        return lambda scope: value
    if type(value) is dict:
        values = _resolver(list(value.values()))
        return lambda scope: dict(zip(value, values(scope), strict=True))
    members = list(map(_resolver, (value.start, value.stop, value.step) if type(value) is slice else value))
    join: Any = (lambda parts: slice(*parts)) if type(value) is slice else type(value)
    return lambda scope: join([member(scope) for member in members])


def repeating(function: Callable[..., Any], args: Any, kwargs: Any, is_in_place: bool) -> Side:
    """The arguments hold sides and lengths. An operation in place works on a copy, which is its result."""
    given = [x for x in leaves((args, kwargs)) if type(x) in (Side, Length)]
    is_of_sizes = all(x.primes is not None for x in given)
    if not is_of_sizes:
        args, kwargs = mapped(lambda x: _remembered(x) if type(x) is Side else x, (args, kwargs))
    positional, named = _resolver(args), _resolver(kwargs)

    def compute(scope: Scope) -> Any:
        arguments, keywords = positional(scope), named(scope)
        if not is_in_place:
            return function(*arguments, **keywords)
        function(target := arguments[0].clone(), *arguments[1:], **keywords)
        return target

    side = Side(compute)
    side.primes = frozenset[int]().union(*(x.primes for x in given)) if is_of_sizes else None
    return side


def _remembered(side: Side) -> Side:
    """Every generation passes through the same sizes, and so through the same tables of distances or angles."""
    if not side.primes or side.shape is None:
        return side
    primes, known, room = tuple(side.primes), dict[Any, Tensor](), [_REMEMBERED_BYTES]

    def compute(scope: Scope) -> Tensor:
        if (found := known.get(key := tuple([scope.sizes[prime] for prime in primes]))) is not None:
            return found.clone()  # the model may get it, and change it
        found = scope.value(side)
        if found.is_cpu and found.is_contiguous() and (size := found.nbytes + _TENSOR_BYTES) <= room[0]:
            known[key], room[0] = found.clone(), room[0] - size
        return found

    quick = Side(compute)
    quick.example = lambda scope: scope.value(side)
    return quick


def part_of(whole: Side, index: int, count: int) -> Side:
    def compute(scope: Scope) -> Any:
        if len(parts := scope.value(whole)) != count:
            raise Misfit("a tensor in it fell into another number of parts than its recording assumes")
        return parts[index]

    return Side(compute)


def shape_from(examples: Sequence[Tensor]) -> Iterator[int]:
    if examples[0].ndim != examples[1].ndim:
        raise Unrecordable("makes a tensor whose number of axes depends on its input's size")
    for sizes in zip(*(example.shape for example in examples), strict=True):
        for primes in _PRODUCTS_OF_PRIMES:
            (factor, rest), *others = (divmod(x, true_size(primes, y)) for x, y in zip(sizes, EXAMPLES, strict=True))
            if rest == 0 and all(other == (factor, 0) for other in others):
                yield factor * primes
                break
        else:
            yield UNKNOWN


class Repeatable(private.DispatchMode):
    """It stops an operation that could give another result next time, or that changes a tensor from outside."""

    def __init__(self, may_read_values: bool = False) -> None:
        super().__init__()
        self._may_read_values, self._made = may_read_values, list[Any]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise Unrecordable("draws random numbers")
        if function.namespace not in ("aten", "prim", "prims"):
            raise Unrecordable("is not one of PyTorch's own operators")
        if not self._may_read_values:
            if {torch.Tag.data_dependent_output}.intersection(function.tags):
                raise Unrecordable("reads a value")
            written = private.written_arguments(function, args, kwargs)
            if not all(any(x.untyped_storage() is made for made in self._made) for x in leaves(written)):
                raise Unrecordable("changes a tensor that it was given")
        result = function(*args, **kwargs)
        if not function.is_view:
            self._made += [x.untyped_storage() for x in leaves(result) if isinstance(x, Tensor)]
        return result
