"""The operations that a function may use, by their names in PyTorch and NumPy, in terms of the language's own.

Each takes the dialect first. Signs, and derivatives at a kink, are PyTorch's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from heedful._core.functions.language import FUNCTIONS_OF_A_FLOAT
from heedful._core.functions.symbols import Dialect, Symbol

Rule = Callable[..., Symbol]
_LARGEST_UNROLLED_POWER = 16


def _direct(op: str, least: str = "narrow") -> Rule:
    return lambda d, input, other: d.apply(op, input, other, least=least)


def _of_one(op: str, least: str) -> Rule:
    return lambda d, input: d.apply(op, input, least=least)


def _logical(op: str) -> Rule:
    return lambda d, input, other: d.apply(op, d.cast(input, "bool"), d.cast(other, "bool"), least="bool")


def _both(d: Dialect, left: Any, right: Any, least: str = "bool") -> list[Symbol]:
    return [d.symbol(value) for value in d.promoted((left, right), least)]


def _float(d: Dialect, operand: Any) -> Symbol:
    return d.cast(operand, "float")


def _or_logical(op: str, logical: str) -> Rule:
    """For an operation that on two bools is a logical one."""

    def rule(d: Dialect, input: Any, other: Any) -> Symbol:
        left, right = _both(d, input, other)
        return d.apply(logical, left, right, least="bool") if left.kind == "bool" else d.apply(op, left, right)

    return rule


def _with_alpha(rule: Rule) -> Rule:
    return lambda d, input, other, *, alpha=None: rule(d, input, other if alpha is None else other * alpha)


def _not(d: Dialect, input: Any) -> Symbol:
    return d.apply("not", d.cast(input, "bool"), least="bool")


def _whole(rounding: Rule) -> Rule:
    return lambda d, input: rounding(d, input) if input.kind == "float" else input


def _ceil(d: Dialect, input: Symbol) -> Symbol:
    return -d.apply("floor", -input)


def _trunc(d: Dialect, input: Symbol) -> Symbol:
    return d.where(input < 0, _ceil(d, input), d.apply("floor", input))


def _sign(d: Dialect, input: Symbol) -> Symbol:
    kind = "int32" if input.kind in ("bool", "narrow") else input.kind
    return d.cast(input > 0, kind) - d.cast(input < 0, kind)


def _truncated_and_is_off(d: Dialect, left: Symbol, right: Symbol) -> tuple[Symbol, Symbol]:
    """The remainder of truncating division, and whether flooring division differs."""
    rest = d.apply("rem", left, right)
    return rest, (rest != 0) & ((rest < 0) ^ (right < 0))


def _remainder(d: Dialect, input: Any, other: Any) -> Symbol:
    left, right = _both(d, input, other, "int32")
    rest, is_off = _truncated_and_is_off(d, left, right)
    return d.where(is_off, rest + right, rest)


def _floor_divide(d: Dialect, input: Any, other: Any) -> Symbol:
    left, right = _both(d, input, other, "int32")
    rest, is_off = _truncated_and_is_off(d, left, right)
    whole = d.apply("round", (left - rest) / right) if left.kind == "float" else d.apply("div", left, right)
    return whole - d.cast(is_off, left.kind)


def _divide(d: Dialect, input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode == "floor":
        return _floor_divide(d, input, other)
    quotient = d.apply("div", input, other, least="float" if rounding_mode is None else "int32")
    return _trunc(d, quotient) if rounding_mode is not None and quotient.kind == "float" else quotient


def _power(d: Dialect, input: Any, exponent: Any) -> Symbol:
    if isinstance(exponent, (int, float)) and 1 <= exponent <= _LARGEST_UNROLLED_POWER and exponent % 1 == 0:
        base = _float(d, input) if isinstance(exponent, float) else input
        product = base
        for _ in range(int(exponent) - 1):
            product = product * base
        return product
    base, power = _both(d, input, exponent, "int32")
    if base.kind == "float":
        return d.apply("pow", base, power)
    product = d.cast(1, base.kind)
    for bit in range(6):  # a larger exponent overflows, unless the base is 0, 1 or -1
        product, base = d.where((power & (1 << bit)) != 0, product * base, product), base * base
    return d.where((power & -64) != 0, d.where(base == 1, product, 0), product)


def _clamp(d: Dialect, input: Any, min: Any = None, max: Any = None) -> Symbol:
    if min is not None:
        input = d.where(d.compare("lt", input, min), min, input)
    return input if max is None else d.where(d.compare("lt", max, input), max, input)


def _softplus(d: Dialect, input: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    is_linear = input * beta > threshold
    return d.where(is_linear, input, d.apply("log1p", d.apply("exp", d.where(is_linear, 0.0, input * beta))) / beta)


def _log_add_exp(d: Dialect, input: Any, other: Any) -> Symbol:
    left, right = _both(d, input, other, "float")
    high, low = d.where(left < right, right, left), d.where(left < right, left, right)
    return high + d.apply("log1p", d.apply("exp", d.where(abs(high) == math.inf, 0.0, low - high)))


def _gelu(d: Dialect, input: Symbol, approximate: str = "none") -> Symbol:
    x = _float(d, input)
    if approximate == "tanh":
        return 0.5 * x * (1.0 + d.apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + d.apply("erf", x * math.sqrt(0.5)))


def _elu(d: Dialect, input: Symbol, alpha: float = 1.0, inplace: bool = False) -> Symbol:
    return d.where(input > 0, input, alpha * d.apply("expm1", d.where(input > 0, 0.0, input)))


_NAMED: dict[str, Rule] = {
    **{op: _of_one(op, "float") for op in FUNCTIONS_OF_A_FLOAT if op not in ("floor", "round", "detach")},
    "floor": _whole(_of_one("floor", "float")),
    "round rint": _whole(_of_one("round", "float")),
    "detach": _whole(_of_one("detach", "float")),
    "ceil": _whole(_ceil),
    "trunc fix": _whole(_trunc),
    "frac": lambda d, input: input - _trunc(d, _float(d, input)),
    "expit special_expit": _of_one("sigmoid", "float"),
    "arcsin": _of_one("asin", "float"),
    "arccos": _of_one("acos", "float"),
    "arctan": _of_one("atan", "float"),
    "special_erf": _of_one("erf", "float"),
    "atan2 arctan2": _direct("atan2", "float"),
    "erfc": lambda d, input: 1.0 - d.apply("erf", input, least="float"),
    "sinh": lambda d, input: 0.5 * (d.apply("expm1", _float(d, input)) - d.apply("expm1", -_float(d, input))),
    "cosh": lambda d, input: 0.5 * (d.apply("exp", _float(d, input)) + d.apply("exp", -_float(d, input))),
    "rsqrt": lambda d, input: 1.0 / d.apply("sqrt", input, least="float"),
    "reciprocal": lambda d, input: 1.0 / input,
    "square": lambda d, input: input * input,
    "hypot": lambda d, input, other: d.apply("sqrt", input * input + other * other, least="float"),
    "logaddexp": _log_add_exp,
    "neg negative": _of_one("neg", "narrow"),
    "abs absolute": _of_one("abs", "narrow"),
    "sign sgn": _sign,
    "positive clone contiguous": lambda d, input: input,
    "add": _with_alpha(_or_logical("add", "or")),
    "sub subtract": _with_alpha(_direct("sub")),
    "mul multiply": _or_logical("mul", "and"),
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": _floor_divide,
    "remainder mod": _remainder,
    "fmod": _direct("rem", "int32"),
    "pow power": _power,
    "minimum min": _or_logical("min", "and"),
    "maximum max": _or_logical("max", "or"),
    "clamp clip": _clamp,
    "clamp_min": lambda d, input, min: _clamp(d, input, min),
    "clamp_max": lambda d, input, max: _clamp(d, input, None, max),
    "lerp": lambda d, input, end, weight: input + weight * (end - input),
    "lt less": lambda d, input, other: d.compare("lt", input, other),
    "le less_equal": lambda d, input, other: d.compare("le", input, other),
    "gt greater": lambda d, input, other: d.compare("lt", other, input),
    "ge greater_equal": lambda d, input, other: d.compare("le", other, input),
    "eq equal": lambda d, input, other: d.compare("eq", input, other),
    "ne not_equal": lambda d, input, other: _not(d, d.compare("eq", input, other)),
    "isnan": lambda d, input: input != input,
    "isinf": lambda d, input: abs(_float(d, input)) == math.inf,
    "isfinite": lambda d, input: abs(_float(d, input)) < math.inf,
    "bitwise_and and": _direct("and", "bool"),
    "bitwise_or or": _direct("or", "bool"),
    "bitwise_xor xor": _direct("xor", "bool"),
    "bitwise_not invert": lambda d, input: _not(d, input) if input.kind == "bool" else -1 - input,
    "bitwise_left_shift left_shift lshift": _direct("shift_left"),
    "bitwise_right_shift right_shift rshift": _direct("shift_right"),
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("xor"),
    "logical_not": _not,
    "where": lambda d, condition, input, other: d.where(condition, input, other),
    "masked_fill": lambda d, input, mask, value: d.where(mask, value, input),
    "astype": lambda d, input, dtype: d.cast(input, d.recorder.kind_of(np.dtype(dtype).name)),
    "getitem": lambda d, input, key: d.index(input, key),
    "take": lambda d, input, index: d.index(input.reshape(-1), index),
    "relu": lambda d, input, inplace=False: d.where(input <= 0, 0, input),
    "leaky_relu": lambda d, input, negative_slope=0.01, inplace=False: d.where(
        input > 0, input, input * negative_slope
    ),
    "hardtanh": lambda d, input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(d, input, min_val, max_val),
    "silu": lambda d, input, inplace=False: input * d.apply("sigmoid", input, least="float"),
    "softplus": _softplus,
    "log_sigmoid": lambda d, input: -_log_add_exp(d, 0.0, -input),
    "gelu": _gelu,
    "elu": _elu,
}
OPERATIONS = {name: rule for names, rule in _NAMED.items() for name in names.split()}


class Arithmetic(Dialect):
    """The dialect of these operations."""

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        name = name.strip("_") if name.startswith("__") else name
        if name not in OPERATIONS and name[:1] == "r" and name[1:] in OPERATIONS:  # a tensor's reflected operator
            name, arguments = name[1:], arguments[::-1]
        if name not in OPERATIONS or keywords.get("inplace"):
            raise self.unknown(name)
        try:
            return OPERATIONS[name](self, *arguments, **keywords)
        except TypeError as error:
            if type(error) is not TypeError:
                raise
            raise self.unknown(f"{name} with these arguments") from error

    def unknown(self, name: str) -> TypeError:
        cure = "write it with arithmetic, comparisons, where and elementwise functions, or precompute a table to index"
        return self.recorder.refusal(f"uses {name}", cure)

    def attribute(self, symbol: Symbol, name: str) -> Any:
        return lambda *arguments, **keywords: self.call(name, (symbol, *arguments), keywords)
