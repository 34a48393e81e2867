"""Recording a function that is written in PyTorch's operations, through its `__torch_function__` protocol."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._core.functions.dtypes import HALVES
from heedful._core.functions.operations import Arithmetic, Rule
from heedful._core.functions.recorder import Recorder, Slice, Value
from heedful._core.functions.rows import call_on_rows, is_row
from heedful._core.functions.symbols import Symbol, first_symbol
from heedful._frameworks import numpy as numpy_front
from heedful._frameworks.torch import arrays

_CASTS = {"byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64", "bool": "bool"}
_CASTS |= {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_QUOTIENTS = "div", "divide", "true_divide"
_WITH_NUMBER = *_QUOTIENTS, "mul", "multiply", "floor_divide", "pow"
_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}
_FILL_PLACES = {"full_like": 1, "new_tensor": 1, "new_full": 2}


def _shortcut_for(exponent: float) -> str:
    """These differ from `pow` at -0 and -inf."""
    return "sqrt" if exponent == 0.5 else "rsqrt" if exponent == -0.5 else ""


class _Tensors(Arithmetic):
    def __init__(self, recorder: Recorder, device: Any) -> None:
        super().__init__(recorder)
        self.device, self.default_float = device, arrays.DTYPE_NAMES[torch.get_default_dtype()]

    def arrays_of(self, value: Any) -> Any:
        return arrays if isinstance(value, Tensor) else numpy_front if isinstance(value, np.ndarray) else None

    def contents(self, operand: Any) -> Any:
        return operand if isinstance(operand, (torch.SymInt, torch.SymFloat)) else super().contents(operand)

    def divide_integers(self, rule: Rule, left: Symbol, right: Symbol) -> Symbol:
        return rule(self, left, self.apply("divisor", right))

    def _dtype_among(self, arguments: Sequence[Any]) -> str:
        """The first that they name or have; or "" if there is none."""
        for argument in arguments:
            if isinstance(argument, (torch.dtype, Tensor, Symbol)):
                dtype = argument if isinstance(argument, torch.dtype) else argument.dtype
                return self.recorder.supported(arrays.DTYPE_NAMES[dtype])
            if isinstance(argument, type) and argument in (bool, int, float):
                return "bool" if argument is bool else "int64" if argument is int else "float64"
        return ""

    def _with_number(self, name: str, left: Any, right: Any) -> Symbol | None:
        """The operations that PyTorch computes in another way if one operand is a Python number."""
        is_reflected = isinstance(left, (int, float))
        symbol, number = (right, left) if is_reflected else (left, right)
        if not (isinstance(symbol, Symbol) and isinstance(number, (int, float))):
            return None
        if name == "pow":
            shortcut = "" if is_reflected or not symbol.is_float else _shortcut_for(number)
            return self.call(shortcut, [symbol], {}) if shortcut else None
        if is_reflected and name in _QUOTIENTS:
            return symbol.reciprocal() * number
        if symbol.dtype_name in HALVES and not (is_reflected and name == "floor_divide"):  # it is not rounded first
            return self.cast(self.call(name, [self.cast(symbol, "float32"), number], {}), symbol.dtype_name)
        return None

    def _embedding(self, index: Any, weight: Tensor) -> Symbol:
        """It takes no negative index."""
        index = self.cast(index, "int64")
        return self.index(weight, self.where(index < 0, weight.shape[0], index))

    def call_function(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        name = "method_where" if function is Tensor.where else f"{function.__name__}"
        return self.call(name.split(".")[0], arguments, keywords)  # an ATen operator's ends with its overload

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if name not in ("index", "getitem", "__getitem__") and any([is_row(x) for x in arguments]):  # noqa: C419
            return call_on_rows(self, name, arguments, keywords)
        if name == "unsqueeze":  # a scalar broadcasts as it is
            return arguments[0]
        if name in _CASTS:
            return self.cast(arguments[0], _CASTS[name])
        if name in ("to", "type", "type_as"):
            dtype = self._dtype_among([*arguments[1:], *keywords.values()])
            if not dtype and name == "type":
                raise self.unknown("type without a torch.dtype")
            return arguments[0] if dtype in ("", self._dtype_among(arguments[:1])) else self.cast(arguments[0], dtype)
        if name in _WITH_NUMBER and len(arguments) == 2 and not keywords:
            result = self._with_number(name, *arguments)
            if result is not None:
                return result
        if name in _FILLS or name in _FILL_PLACES:
            given = [*arguments, *[value for key, value in keywords.items() if key in ("size", "fill_value", "data")]]
            fill = _FILLS[name] if name in _FILLS else given[_FILL_PLACES[name]]
            return self.cast(fill, self._dtype_among([keywords.get("dtype"), arguments[0]]))
        if name == "method_where":
            rest = [*arguments[1:], *[keywords[key] for key in ("condition", "other") if key in keywords]]
            return self.where(rest[0], arguments[0], rest[1])
        if name == "embedding" and keywords.get("padding_idx") is None and keywords.get("max_norm") is None:
            return self._embedding(arguments[0], arguments[1])
        if name == "index":
            return self.index(arguments[0], tuple(arguments[1]))
        if name in ("min", "max") and not isinstance([*arguments, keywords.get("other")][1], (Tensor, Symbol)):
            raise self.unknown(f"{name} as a reduction")
        return super().call(name, arguments, keywords)

    def attribute(self, symbol: Symbol, name: str) -> Any:
        if name == "dtype":
            return getattr(torch, symbol.dtype_name)
        if name == "device":
            return self.device
        if name == "shape":
            return symbol.contents.shape if isinstance(symbol.contents, Slice) else ()
        return super().attribute(symbol, "method_where" if name == "where" else name)


class _Intercepting(TorchFunctionMode):
    """torch.compile would not look for a symbol inside a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        symbol = first_symbol([*arguments, *keywords.values()])
        if symbol is None:
            return function(*arguments, **keywords)
        return symbol.dialect.call_function(function, arguments, keywords)


def record(function: Callable[..., Any], recorder: Recorder, arguments: Sequence[Value], device: Any) -> Value:
    dialect = _Tensors(recorder, device)
    if not arrays.is_compiling():
        return dialect.result_of(function, arguments)
    with _Intercepting():
        return dialect.result_of(function, arguments)
