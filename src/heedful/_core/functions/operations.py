"""The operations that a function may use, by their names in PyTorch and NumPy, in terms of the language's own.

Each takes the dialect first. Signs, and derivatives at a kink, are PyTorch's.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from heedful._core.functions.dtypes import HALVES
from heedful._core.functions.language import FUNCTIONS_OF_A_FLOAT
from heedful._core.functions.symbols import Dialect, Symbol

Rule = Callable[..., Symbol]
_LARGEST_UNROLLED_POWER = 16


def _direct(op: str, to_float: bool = False) -> Rule:
    return lambda d, input, other: d.apply(op, input, other, to_float=to_float)


def _of_one(op: str, to_float: bool = False) -> Rule:
    return lambda d, input: d.apply(op, input, to_float=to_float)


def _logical(op: str) -> Rule:
    return lambda d, input, other: d.apply(op, d.cast(input, "bool"), d.cast(other, "bool"))


def _promoted(d: Dialect, *operands: Any, to_float: bool = False) -> list[Symbol]:
    return [d.symbol(value) for value in d.promoted(operands, to_float)]


def _rounded_once(d: Dialect, formula: Rule, *operands: Any) -> Symbol:
    """A formula of floats that is one operation to the framework: half precision is rounded only at its end."""
    given = _promoted(d, *operands, to_float=True)
    dtype = given[0].dtype_name
    return d.cast(formula(*[d.cast(x, "float32") for x in given]), dtype) if dtype in HALVES else formula(*given)


def _activation(rule: Rule) -> Rule:
    return lambda d, input, *settings, **named: _rounded_once(d, lambda x: rule(d, x, *settings, **named), input)


def _or_logical(op: str, logical: str) -> Rule:
    """For an operation that on two bools is a logical one."""

    def rule(d: Dialect, input: Any, other: Any) -> Symbol:
        left, right = _promoted(d, input, other)
        return d.apply(logical if left.dtype_name == "bool" else op, left, right)

    return rule


def _with_alpha(rule: Rule) -> Rule:
    def scaled(d: Dialect, input: Any, other: Any, *, alpha: Any = None) -> Symbol:
        if alpha is None:
            return rule(d, input, other)
        left, right = _promoted(d, input, other)
        if left.is_float:
            return _rounded_once(d, lambda x, y, factor: rule(d, x, y * factor), left, right, alpha)
        return rule(d, left, right * alpha)

    return scaled


def _not(d: Dialect, input: Any) -> Symbol:
    return d.apply("not", d.cast(input, "bool"))


def _whole(rounding: Rule) -> Rule:
    return lambda d, input: rounding(d, input) if input.is_float else input


def _ceil(d: Dialect, input: Symbol) -> Symbol:
    return -d.apply("floor", -input)


def _trunc(d: Dialect, input: Symbol) -> Symbol:
    return d.where(input < 0, _ceil(d, input), d.apply("floor", input))


def _sign(d: Dialect, input: Symbol) -> Symbol:
    sign = d.cast(d.cast(input > 0, "int32") - d.cast(input < 0, "int32"), input.dtype_name)
    return sign if d.nan_has_sign_zero or not input.is_float else d.where(input == input, sign, math.nan)


def _truncated_and_is_off(d: Dialect, left: Symbol, right: Symbol) -> tuple[Symbol, Symbol]:
    """The remainder of truncating division, and whether flooring division differs."""
    rest = d.apply("rem", left, right)
    return rest, (rest != 0) & ((rest < 0) ^ (right < 0))


def _remainder(d: Dialect, left: Symbol, right: Symbol) -> Symbol:
    rest, is_off = _truncated_and_is_off(d, left, right)
    return d.where(is_off, rest + right, rest)


def _floor_quotient(d: Dialect, left: Symbol, right: Symbol) -> Symbol:
    rest, is_off = _truncated_and_is_off(d, left, right)
    if not left.is_float:
        return d.apply("div", left, right) - d.cast(is_off, left.dtype_name)
    nearly_whole = d.where(right == 0, left, left - rest) / right - d.cast(is_off, left.dtype_name)
    whole = d.apply("floor", nearly_whole)
    return d.apply("detach", d.where(nearly_whole - whole > 0.5, whole + 1, whole))


def _truncated_quotient(d: Dialect, left: Symbol, right: Symbol) -> Symbol:
    return _trunc(d, left / right) if left.is_float else d.apply("div", left, right)


def _division(rule: Rule) -> Rule:
    """One that keeps integers as they are."""

    def divide(d: "Arithmetic", input: Any, other: Any) -> Symbol:
        left, right = _promoted(d, input, other)
        if left.is_float:
            return rule(d, left, right)
        is_safe = isinstance(other, int) and other != 0 and left.dtype_name == "int64"
        return rule(d, left, right) if is_safe else d.divide_integers(rule, left, right)

    return divide


def _divide(d: Dialect, input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is not None:
        return _division(_floor_quotient if rounding_mode == "floor" else _truncated_quotient)(d, input, other)
    return d.apply("div", input, other, to_float=True)


def _repeated_product(base: Symbol, count: int) -> Symbol:
    product = base
    for _ in range(count - 1):
        product = product * base
    return product


def _integer_power(d: Dialect, base: Symbol, power: Symbol) -> Symbol:
    """A negative exponent gives 0, unless the base is 1 or -1."""
    product = d.apply("pow", base, d.where(power < 0, power & 1, power))
    return d.where((power < 0) & (abs(base) != 1), 0, product)


def _power(d: Dialect, input: Any, exponent: Any) -> Symbol:
    base, power = _promoted(d, input, exponent)
    if isinstance(exponent, (int, float)) and 1 <= exponent <= _LARGEST_UNROLLED_POWER and exponent % 1 == 0:
        product = functools.partial(_repeated_product, count=int(exponent))
        return _rounded_once(d, product, base) if base.is_float else product(base)
    if base.is_float:
        return d.apply("pow", base, power)
    if isinstance(exponent, int) and exponent < 0:
        raise d.recorder.refusal("raises an integer to a negative power", "cast it to a float")
    return _integer_power(d, base, power)


def _clamp(d: Dialect, input: Any, min: Any = None, max: Any = None) -> Symbol:
    for op, bound in ("max", min), ("min", max):
        if bound is None:
            continue
        input, limit = _promoted(d, input, bound)
        if input.is_float:  # at the bound, the whole gradient goes to the input
            is_beyond = input < limit if op == "max" else limit < input
            input = d.where(
                is_beyond if isinstance(bound, (int, float)) else is_beyond | (limit != limit), limit, input
            )
        else:
            input = _or_logical(op, "or" if op == "max" else "and")(d, input, limit)
    return input


def _hardtanh(d: Dialect, input: Symbol, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Symbol:
    return d.where(input <= min_val, min_val, d.where(input >= max_val, max_val, input))


def _lerp(d: Dialect, input: Any, end: Any, weight: Any) -> Symbol:
    def from_nearer_end(start: Symbol, stop: Symbol, share: Symbol) -> Symbol:
        return d.where(abs(share) < 0.5, start + share * (stop - start), stop - (1 - share) * (stop - start))

    return _rounded_once(d, from_nearer_end, input, end, weight)


def _softplus(d: Dialect, x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    is_linear = x * beta > threshold
    return d.where(is_linear, x, d.apply("log1p", d.apply("exp", d.where(is_linear, 0.0, x * beta))) / beta)


def _log_add_exp(d: Dialect, left: Symbol, right: Symbol) -> Symbol:
    high, low = d.where(left < right, right, left), d.where(left < right, left, right)
    gap = d.where((high == low) & (abs(high) == math.inf), 0.0, low - high)
    return high + d.apply("log1p", d.apply("exp", gap))


def _gelu(d: Dialect, x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        near = _clamp(d, x, -100.0, 100.0)  # where the cube cannot overflow, and tanh is as far as it gets
        return 0.5 * x * (1.0 + d.apply("tanh", math.sqrt(2 / math.pi) * (near + 0.044715 * near * near * near)))
    return 0.5 * x * d.apply("erfc", x * -math.sqrt(0.5))


def _elu(d: Dialect, x: Symbol, alpha: float = 1.0, inplace: bool = False) -> Symbol:
    return d.where(x > 0, x, alpha * d.apply("expm1", d.where(x > 0, 0.0, x)))


def _size(d: Dialect, input: Any) -> Symbol:
    return abs(input if input.is_float else d.cast(input, "float32"))


_NAMED: dict[str, Rule] = {
    **{op: _of_one(op, to_float=True) for op in FUNCTIONS_OF_A_FLOAT},
    "floor": _whole(_of_one("floor")),
    "round rint": _whole(_of_one("round")),
    "detach": _whole(_of_one("detach")),
    "ceil": _whole(_ceil),
    "trunc fix": _whole(_trunc),
    "frac": _activation(lambda d, x: x - _trunc(d, x)),
    "expit special_expit": _of_one("sigmoid", to_float=True),
    "arcsin": _of_one("asin", to_float=True),
    "arccos": _of_one("acos", to_float=True),
    "arctan": _of_one("atan", to_float=True),
    "special_erf": _of_one("erf", to_float=True),
    "special_erfc": _of_one("erfc", to_float=True),
    "atan2 arctan2": _direct("atan2", to_float=True),
    "hypot": _direct("hypot", to_float=True),
    "rsqrt": _activation(lambda d, x: d.apply("div", 1.0, d.apply("sqrt", x))),
    "reciprocal": lambda d, input: d.apply("div", 1, input, to_float=True),
    "square": lambda d, input: _power(d, input, 2),
    "logaddexp": lambda d, input, other: _rounded_once(d, lambda x, y: _log_add_exp(d, x, y), input, other),
    "neg negative": _of_one("neg"),
    "abs absolute": _of_one("abs"),
    "sign sgn": _sign,
    "positive clone contiguous": lambda d, input: input,
    "add": _with_alpha(_or_logical("add", "or")),
    "sub subtract": _with_alpha(_direct("sub")),
    "mul multiply": _or_logical("mul", "and"),
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": _division(_floor_quotient),
    "remainder mod": _division(_remainder),
    "fmod": _division(_direct("rem")),
    "pow power": _power,
    "minimum min": _or_logical("min", "and"),
    "maximum max": _or_logical("max", "or"),
    "clamp clip": _clamp,
    "clamp_min": lambda d, input, min: _clamp(d, input, min),
    "clamp_max": lambda d, input, max: _clamp(d, input, None, max),
    "lerp": _lerp,
    "lt less": lambda d, input, other: d.compare("lt", input, other),
    "le less_equal": lambda d, input, other: d.compare("le", input, other),
    "gt greater": lambda d, input, other: d.compare("lt", other, input),
    "ge greater_equal": lambda d, input, other: d.compare("le", other, input),
    "eq equal": lambda d, input, other: d.compare("eq", input, other),
    "ne not_equal": lambda d, input, other: _not(d, d.compare("eq", input, other)),
    "isnan": lambda d, input: input != input,
    "isinf": lambda d, input: _size(d, input) == math.inf,
    "isfinite": lambda d, input: _size(d, input) < math.inf,
    "bitwise_and and": _direct("and"),
    "bitwise_or or": _direct("or"),
    "bitwise_xor xor": _direct("xor"),
    "bitwise_not invert": lambda d, input: _not(d, input) if input.dtype_name == "bool" else d.apply("xor", input, -1),
    "bitwise_left_shift left_shift lshift": _direct("shift_left"),
    "bitwise_right_shift right_shift rshift": _direct("shift_right"),
    "logical_and": _logical("and"),
    "logical_or": _logical("or"),
    "logical_xor": _logical("xor"),
    "logical_not": _not,
    "where": lambda d, condition, input, other: d.where(condition, input, other),
    "masked_fill": lambda d, input, mask, value: d.where(mask, d.cast(value, _promoted(d, input)[0].dtype_name), input),
    "astype": lambda d, input, dtype: d.cast(input, d.recorder.supported(np.dtype(dtype).name)),
    "getitem": lambda d, input, key: d.index(input, key),
    "take": lambda d, input, index: d.index(input.reshape(-1), index),
    "relu": lambda d, input, inplace=False: d.where(input <= 0, 0, input),
    "leaky_relu": _activation(lambda d, x, negative_slope=0.01, inplace=False: d.where(x > 0, x, x * negative_slope)),
    "hardtanh": _hardtanh,
    "silu": _activation(lambda d, x, inplace=False: x * d.apply("sigmoid", x)),
    "softplus": _activation(_softplus),
    "log_sigmoid": _activation(lambda d, x: -_log_add_exp(d, d.cast(0.0, x.dtype_name), -x)),
    "gelu": _activation(_gelu),
    "elu": _activation(_elu),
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

    def divide_integers(self, rule: Rule, left: Symbol, right: Symbol) -> Symbol:
        """The frameworks differ in what they make of a zero."""
        return rule(self, left, right)

    def unknown(self, name: str) -> TypeError:
        cure = "write it with arithmetic, comparisons, where and elementwise functions, or precompute a table to index"
        return self.recorder.refusal(f"uses {name}", cure)

    def attribute(self, symbol: Symbol, name: str) -> Any:
        return lambda *arguments, **keywords: self.call(name, (symbol, *arguments), keywords)
