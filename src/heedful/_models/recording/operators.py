"""PyTorch's operators on rows. Each function has its operator's arguments, with a `Row` for each tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from heedful._models.recording.lengths import THREAD, primes_in
from heedful._models.recording.rows import NotRows, Row, apply, common_axes, new_row, reduced

_TO_THE_END = 1 << 62


# Moving elements


def _sliced(x: Row, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Row:
    size = x.shape[dim]
    if step == 1 and start in (None, 0, -size) and (end in (None, size) or end >= _TO_THE_END):
        return x
    if start == size:
        return Row(x.cells.take([], dim), {prime: at for prime, at in x.axes.items() if at[0] != dim % x.cells.ndim})
    if primes_in(start or 0) or primes_in(end or 0):
        raise NotRows("takes as many features as there are tokens")
    return x.with_cells(x.cells[(slice(None),) * x.own_dims(dim)[0] + (slice(start, end, step),)])


def _without(x: Row, dims: Sequence[int]) -> Row:
    return x.reshaped([size for dim, size in enumerate(x.shape) if dim not in dims])


def _squeezed(x: Row, dims: Any = None) -> Row:
    own = x.own_dims(range(x.cells.ndim) if dims is None else dims)  # a call may have one token, which would go too
    return _without(x, [dim for dim in own if x.shape[dim : dim + 1] == [1]])


def _unsqueezed(x: Row, dim: int) -> Row:
    dim %= x.cells.ndim + 1
    return x.reshaped([*x.shape[:dim], 1, *x.shape[dim:]])


def _selected(x: Row, dim: int, index: int) -> Row:
    (dim,) = x.own_dims(dim)
    return _without(x.with_cells(x.cells.take([index], dim)), [dim])


def _transposed(x: Row, first: int, second: int) -> Row:
    order = list(range(x.cells.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permuted(order)


def _split(x: Row, sizes: Any, dim: int = 0) -> list[Row]:
    (dim,) = x.own_dims(dim)
    starts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes[:-1], dtype=int)
    return [x.with_cells(part) for part in np.split(x.cells, starts, dim)]


def _joined(parts: Sequence[Row], dim: int = 0) -> Row:
    parts = [part for part in parts if part.cells.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if any(part.axes != common_axes(parts) for part in parts):
        raise NotRows("works across tokens")
    return parts[0].with_cells(np.concatenate([part.cells for part in parts], parts[0].own_dims(dim)[0]))


def _repeated(x: Row, counts: Sequence[int]) -> Row:
    x = x.expanded([count if primes_in(count) else -1 for count in counts])
    x.own_dims([dim for dim, count in enumerate(counts) if count > 1 and not primes_in(count)])
    return x.with_cells(np.tile(x.cells, [1 if primes_in(count) else count for count in counts]))


def _padded(x: Row, counts: Sequence[int], value: float = 0.0) -> Row:
    pairs = [*zip(counts[::2], counts[1::2], strict=True), *[(0, 0)] * x.cells.ndim][: x.cells.ndim][::-1]
    if min(counts) < 0 or any(map(primes_in, counts)):
        raise NotRows("crops, or pads by a length")
    x.own_dims([dim for dim, pair in enumerate(pairs) if any(pair)])
    return x.with_cells(np.pad(x.cells, pairs, constant_values=new_row("copy", (), {}, [value]).cells))


MOVES: dict[str, Callable[..., Any]] = {
    "view": Row.reshaped,
    "_unsafe_view": Row.reshaped,
    "permute": Row.permuted,
    "expand": lambda x, shape, implicit=False: x.expanded(shape),
    "alias": lambda x: x,
    "detach": lambda x: x,
    "clone": lambda x, memory_format=None: x,
    "t": lambda x: x.permuted(range(x.cells.ndim)[::-1]),
    "transpose": _transposed,
    "slice": _sliced,
    "select": _selected,
    "squeeze": _squeezed,
    "unsqueeze": _unsqueezed,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: [_selected(x, dim, index) for index in range(x.cells.shape[x.own_dims(dim)[0]])],
    "cat": _joined,
    "stack": lambda parts, dim=0: _joined([_unsqueezed(part, dim) for part in parts], dim),
    "flip": lambda x, dims: x.with_cells(np.flip(x.cells, x.own_dims(dims))),
    "repeat": _repeated,
    "constant_pad_nd": _padded,
}

# Element by element


def _add(x: Any, y: Any, alpha: float = 1) -> Row:
    """1 + tanh(z), as in GELU, is 2 sigmoid(2 z), which takes half the work."""
    graph = THREAD.recorder.graph
    if isinstance(x, Row) and isinstance(y, int | float) and y * alpha == 1:
        whole = graph.operand(x.cells)
        if (
            isinstance(whole, int)
            and graph.nodes[whole].op == "tanh"
            and isinstance(graph.nodes[whole].operands[0], int)
        ):
            z = x.with_cells(x.cells + ((graph.nodes[whole].operands[0] - whole) << 32))
            return apply("times_sigmoid", 2.0, z * 2.0)
    return x + y * alpha


def _power(x: Any, y: Any) -> Row:
    if isinstance(y, Row) or y not in (1, 2, 3, 0.5, -0.5):
        return apply("pow", x, y)
    return apply("sqrt", x) if y == 0.5 else 1 / apply("sqrt", x) if y < 0 else math.prod([x] * int(y - 1), start=x)


def _gelu(x: Row, approximate: str = "none") -> Row:
    if approximate == "none":
        return apply("gelu", x)
    slope = 2 * math.sqrt(2 / math.pi)
    return apply("times_sigmoid", x, x * (x * x * (0.044715 * slope) + slope))


def _clamped(x: Row, min: Any = None, max: Any = None) -> Row:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def _softplus(x: Row, beta: float = 1, threshold: float = 20) -> Row:
    z = x * beta
    return apply("where", apply("lt", threshold, z), x, apply("log1p", apply("exp", z)) * (1 / beta))


def _elu(x: Row, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Row:
    return apply("where", apply("lt", 0.0, x), x, apply("expm1", x * input_scale) * alpha) * scale


def _divided(x: Any, y: Any, rounding_mode: str | None = None) -> Row:
    if rounding_mode:
        raise NotRows("rounds a quotient")
    return x / y


_AS_THEY_ARE = "neg abs sqrt exp exp2 expm1 log log2 log1p tanh erf sin cos floor lt le eq"
POINTWISE: dict[str, Callable[..., Row]] = {name: functools.partial(apply, name) for name in _AS_THEY_ARE.split()} | {
    "add": _add,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": lambda x, y: x * y,
    "div": _divided,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: _power(x, -0.5),
    "pow": _power,
    "round": lambda x: apply("round", x),
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "ne": lambda x, y: 1 - apply("eq", x, y),
    "bitwise_not": lambda x: 1 - x,  # of truths, since no integer gets here
    "logical_not": lambda x: apply("eq", x, 0.0),
    "where": functools.partial(apply, "where"),
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "maximum": functools.partial(apply, "max"),
    "minimum": functools.partial(apply, "min"),
    "clamp": _clamped,
    "clamp_min": _clamped,
    "clamp_max": lambda x, limit: _clamped(x, None, limit),
    "hardtanh": lambda x, low=-1, high=1: _clamped(x, low, high),
    "relu": lambda x: _clamped(x, 0.0),
    "leaky_relu": lambda x, slope=0.01: apply("where", apply("lt", 0.0, x), x, x * slope),
    "threshold": lambda x, threshold, value: apply("where", apply("le", x, threshold), value, x),
    "sigmoid": lambda x: apply("times_sigmoid", 1.0, x),
    "silu": lambda x: apply("times_sigmoid", x, x),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "elu": _elu,
    "hardswish": lambda x: x * _clamped(x + 3.0, 0.0, 6.0) / 6.0,
}

# Over a token's features


def _mean(x: Row, dims: Any) -> Row:
    total = reduced("sum", x, dims)
    return total * (total.cells.size / x.cells.size)


def _variance(x: Row, dims: Any, correction: float | None = None) -> Row:
    centred = x - _mean(x, dims)
    total = reduced("sum", centred * centred, dims)
    return total / (x.cells.size // total.cells.size - (1 if correction is None else correction))


def _reduction(function: Callable[..., Row]) -> Callable[..., Row]:
    def reduce(x: Row, dim: Any = None, keepdim: bool = False, dtype: Any = None, **options: Any) -> Row:
        found = function(x, dim, **options)
        return found if keepdim else _without(found, x.own_dims(dim or range(x.cells.ndim)))

    return reduce


def _vector_norm(x: Row, order: float = 2, *arguments: Any, **options: Any) -> Row:
    if order != 2:
        raise NotRows("takes a norm other than the Euclidean")
    return apply("sqrt", _reduction(functools.partial(reduced, "sum"))(x * x, *arguments, **options))


def _layer_norm(x: Row, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Row, Row, Row]:
    """The variance is of the centred values, so a large mean cannot cancel it."""
    dims = list(range(-len(shape), 0))
    mean = _mean(x, dims)
    centred = x - mean
    inverse = _power(_mean(centred * centred, dims) + eps, -0.5)
    out = (x - mean) * inverse * (1 if weight is None else weight)  # subtracting again is cheaper than storing
    return out if bias is None else out + bias, mean, inverse


def _softmax(x: Row, dim: int, half_to_float: bool) -> Row:
    weights = apply("exp", x - reduced("largest", x, dim))
    return weights / reduced("sum", weights, dim)


OVER_FEATURES: dict[str, Callable[..., Any]] = {
    "sum": _reduction(functools.partial(reduced, "sum")),
    "amax": _reduction(functools.partial(reduced, "largest")),
    "mean": _reduction(_mean),
    "var": _reduction(_variance),
    "std": _reduction(lambda *arguments, **options: apply("sqrt", _variance(*arguments, **options))),
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
}
