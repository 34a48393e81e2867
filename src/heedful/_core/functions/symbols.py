"""Symbols: the scalars that a function is given while it is recorded. What is done to them adds nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import type_name
from heedful._core.functions.recorder import RANKED_KINDS, Recorder, Slice, Value

_CAN_WRAP = "add", "sub", "mul", "neg", "abs", "shift_left"


class Dialect:
    """What a framework adds to the symbols' own arithmetic."""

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

    def promoted(self, operands: Sequence[Any], least: str = "bool") -> list[Value]:
        """In one kind. A Python integer takes that of any other integer."""
        found = [self.contents(operand) for operand in operands]
        found = [self.recorder.first_entry(x) if isinstance(x, Slice) else x for x in found]
        kinds = [least] + [x.kind if isinstance(x, Value) else "float" for x in found if isinstance(x, (Value, float))]
        kind = RANKED_KINDS[max([RANKED_KINDS.index(each) for each in kinds])]
        if kind == "bool" and any([not isinstance(x, (Value, bool)) for x in found]):  # noqa: C419
            kind = "int64"
        return [
            self.recorder.converted(x, kind) if isinstance(x, Value) else self.recorder.number(x, kind) for x in found
        ]

    def apply(self, op: str, *operands: Any, least: str = "narrow") -> "Symbol":
        """An operation whose result has the kind of its promoted operands."""
        values = self.promoted(operands, least)
        kind = values[0].kind
        if kind == "narrow" and op in _CAN_WRAP:
            raise self.recorder.refusal(f"applies {op} to bools or to integers of under 32 bits", "cast them to int32")
        if kind == "float" and op in ("and", "or", "xor", "shift_left", "shift_right"):
            raise self.recorder.refusal(f"applies {op} to floats", "put each comparison in parentheses")
        return self.symbol(self.recorder.add(op, kind, *values))

    def compare(self, op: str, left: Any, right: Any) -> "Symbol":
        return self.symbol(self.recorder.add(op, "bool", *self.promoted((left, right), "int32")))

    def cast(self, operand: Any, kind: str) -> "Symbol":
        contents = self.contents(operand)
        if isinstance(contents, Slice):
            contents = self.recorder.first_entry(contents)
        if not isinstance(contents, Value):
            return self.symbol(self.recorder.number(contents, kind))
        if kind == "narrow" and contents.kind not in ("bool", "narrow"):
            raise self.recorder.refusal("casts to an integer of under 32 bits", "cast to int32")
        return self.symbol(self.recorder.converted(contents, kind))

    def where(self, condition: Any, if_true: Any, if_false: Any) -> "Symbol":
        chooser, (first, second) = self.cast(condition, "bool").value, self.promoted((if_true, if_false))
        return self.symbol(self.recorder.add("where", first.kind, chooser, first, second))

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
            index = self.symbol(self.promoted([each])[0])
            if index.kind in ("bool", "float"):
                raise self.recorder.refusal(f"indexes an array with a {index.kind}", "cast the index to an integer")
            index = self.cast(index, "int32") if index.kind == "narrow" else index
            source = self.recorder.moved(source, axis, self.where(index < 0, index + source.shape[axis], index).value)
            shape, strides = source.shape, source.strides
            source = Slice(
                source.start, source.kind, shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :]
            )
        return self.symbol(source if source.shape else self.recorder.first_entry(source))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(symbol: "Symbol", *others: Any) -> Any:
        return symbol.dialect.call(name, (*others, symbol) if reflected else (symbol, *others), {})

    return method


class Symbol:
    __array_priority__ = 1000

    def __init__(self, dialect: Dialect, contents: Value | Slice) -> None:
        self.dialect, self.contents, self.kind = dialect, contents, contents.kind

    @property
    def value(self) -> Value:
        return self.dialect.promoted([self])[0]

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
        return self.dialect.call(function.__name__ if method == "__call__" else method, arguments, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self.dialect.call(function.__name__, arguments, keywords)


def first_symbol(arguments: Sequence[Any]) -> Any:
    """Among these, or in a list or tuple among them; or None."""
    for argument in arguments:
        found = first_symbol(argument) if isinstance(argument, (list, tuple)) else argument
        if isinstance(found, Symbol):
            return found
    return None
