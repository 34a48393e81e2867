"""Symbols: the scalars that a function is given while it is recorded. What is done to them adds nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import type_name
from heedful._core.functions import dtypes
from heedful._core.functions.dtypes import FLOATING
from heedful._core.functions.recorder import Recorder, Slice, Value

_OF_INTEGERS = "and", "or", "xor", "shift_left", "shift_right"
_OF_BOOLS = "and", "or", "xor", "not"
_NEEDS_NO_ROUNDING = *_OF_BOOLS, "min", "max", "shift_right", "divisor"


class Dialect:
    """What a framework adds to the symbols' own arithmetic. The rules of promotion here are PyTorch's."""

    default_float = "float32"
    nan_has_sign_zero = True

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def arrays_of(self, value: Any) -> Arrays | None:
        """The front end, if this is an array."""
        return None

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def call_function(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self.call(function.__name__, arguments, keywords)

    def attribute(self, symbol: "Symbol", name: str) -> Any:
        raise AttributeError(name)

    def symbol(self, value: Value | Slice) -> "Symbol":
        return Symbol(self, value)

    def result_of(self, function: Callable[..., Any], arguments: Sequence[Value]) -> Value:
        result = function(*[self.symbol(argument) for argument in arguments])
        if result is None or isinstance(result, (tuple, list)):
            raise self.recorder.refusal(f"returns {type_name(result)}", "return one scalar")
        return self.promoted([result])[0]

    def contents(self, operand: Any) -> Any:
        """A Value, a Slice or a Python number."""
        if isinstance(operand, Symbol):
            return operand.contents
        if isinstance(operand, (bool, int, float)):
            return operand
        if isinstance(operand, (np.number, np.bool_)):
            return operand.item()
        arrays = self.arrays_of(operand)
        if arrays is None:
            raise self.recorder.refusal(f"computes with {type_name(operand)}", "use numbers and the framework's arrays")
        return self.recorder.capture(arrays, operand)

    def scalar(self, operand: Any) -> Any:
        """A Value or a Python number."""
        found = self.contents(operand)
        return self.recorder.first_entry(found) if isinstance(found, Slice) else found

    def promote(self, first: str, second: str) -> str:
        return dtypes.promoted(first, second)

    def float_for(self, dtype: str) -> str:
        """The dtype in which a function like exp takes this integer dtype."""
        return self.default_float

    def promoted(self, operands: Sequence[Any], to_float: bool = False) -> list[Value]:
        """In one dtype. A Python number takes that of the other operands, if that is of its own sort or above."""
        found, dtype = [self.scalar(operand) for operand in operands], "bool"
        for x in found:
            if isinstance(x, Value):
                dtype = x.dtype if dtype == "bool" or dtype == x.dtype else self.promote(dtype, x.dtype)
        for x in found:
            if isinstance(x, float) and dtype not in FLOATING:
                dtype = self.default_float
            elif dtype == "bool" and not isinstance(x, (Value, bool)):
                dtype = "int64"
        if to_float and dtype not in FLOATING:
            dtype = self.float_for(dtype)
        return [self._in_dtype(x, dtype) for x in found]

    def _in_dtype(self, scalar: Any, dtype: str) -> Value:
        recorder = self.recorder
        return recorder.converted(scalar, dtype) if isinstance(scalar, Value) else recorder.number(scalar, dtype)

    def apply(self, op: str, *operands: Any, to_float: bool = False) -> "Symbol":
        """An operation whose result has the dtype of its promoted operands."""
        values = self.promoted(operands, to_float)
        dtype = values[0].dtype
        if dtype == "bool" and op not in _OF_BOOLS:
            raise self.recorder.refusal(f"applies {op} to bools", "cast them to integers")
        if dtype in FLOATING and op in _OF_INTEGERS:
            raise self.recorder.refusal(f"applies {op} to floats", "put each comparison in parentheses")
        value = self.recorder.add(op, dtype, *values)
        return self.symbol(value if op in _NEEDS_NO_ROUNDING else self.recorder.rounded(value))

    def compare(self, op: str, left: Any, right: Any) -> "Symbol":
        values = self.promoted((left, right))
        if values[0].dtype == "bool":
            values = [self.recorder.converted(value, "int32") for value in values]
        return self.symbol(self.recorder.add(op, "bool", *values))

    def cast(self, operand: Any, dtype: str) -> "Symbol":
        return self.symbol(self._in_dtype(self.scalar(operand), dtype))

    def where(self, condition: Any, if_true: Any, if_false: Any) -> "Symbol":
        chooser, (first, second) = self._in_dtype(self.scalar(condition), "bool"), self.promoted((if_true, if_false))
        return self.symbol(self.recorder.add("where", first.dtype, chooser, first, second))

    def _place(self, key: Any, length: int) -> Value:
        recorder, index = self.recorder, self.promoted([key])[0]
        if index.dtype == "bool" or index.dtype in FLOATING:
            sort = "bool" if index.dtype == "bool" else "float"
            raise recorder.refusal(f"indexes an array with a {sort}", "cast the index to an integer")
        return recorder.add("index", "int32", index, recorder.number(length, self.promote(index.dtype, "int32")))

    def index(self, array: Array, key: Any) -> "Symbol":
        """As in Python, a negative index counts from the end."""
        source, keys, axis = self.contents(array), key if isinstance(key, tuple) else (key,), 0
        if not isinstance(source, Slice) or len([x for x in keys if x is not ...]) > len(source.shape):
            raise self.recorder.refusal("indexes more axes than an array has", "its arguments are scalars")
        skipped = len(source.shape) - len(keys) + 1  # by an ellipsis
        for each in keys:
            if each is ... or (isinstance(each, slice) and (each.start, each.stop, each.step) == (None, None, None)):
                axis += skipped if each is ... else 1
                continue
            start = self.recorder.moved(source, axis, self._place(each, source.shape[axis])).start
            shape, strides = [x[:axis] + x[axis + 1 :] for x in (source.shape, source.strides)]
            source = Slice(start, source.dtype, shape, strides, source.to_bits, source.gaps)
        return self.symbol(source if source.shape else self.recorder.first_entry(source))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(symbol: "Symbol", *others: Any) -> Any:
        return symbol.dialect.call(name, (*others, symbol) if reflected else (symbol, *others), {})

    return method


class Symbol:
    __array_priority__ = 1000

    def __init__(self, dialect: Dialect, contents: Value | Slice) -> None:
        self.dialect, self.contents, self.dtype_name = dialect, contents, contents.dtype

    @property
    def value(self) -> Value:
        return self.dialect.promoted([self])[0]

    @property
    def is_float(self) -> bool:
        return self.dtype_name in FLOATING

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __matmul__ = __rmatmul__ = _operator("matmul")
    __neg__, __pos__, __abs__ = _operator("neg"), _operator("positive"), _operator("abs")
    __invert__ = _operator("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> "Symbol":
        return self.dialect.index(self, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.dialect.attribute(self, name)

    def __bool__(self) -> NoReturn:
        raise self.dialect.recorder.refusal_of_branching()

    def __float__(self) -> NoReturn:
        raise self.dialect.recorder.refusal_of_concrete_use()

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self.dialect.recorder.refusal_of_concrete_use()

    __int__ = __index__ = item = __float__

    def __iter__(self) -> NoReturn:
        raise self.dialect.recorder.refusal("iterates over a score, an index or a row", "index each entry")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        return first_symbol([*arguments, *keywords.values()]).dialect.call_function(function, arguments, keywords)

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        self.dialect.recorder.uses_numpy = True
        return self.dialect.call(function.__name__ if method == "__call__" else method, arguments, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        self.dialect.recorder.uses_numpy = True
        return self.dialect.call(function.__name__, arguments, keywords)


def first_symbol(arguments: Sequence[Any]) -> Any:
    """Among these, or in a list or tuple among them; or None."""
    for argument in arguments:
        found = first_symbol(argument) if isinstance(argument, (list, tuple)) else argument
        if isinstance(found, Symbol):
            return found
    return None
