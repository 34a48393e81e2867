"""Recording a function that is written in PyTorch's operations, through its `__torch_function__` protocol."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._core.functions.operations import Arithmetic
from heedful._core.functions.recorder import Recorder, Slice, Value
from heedful._core.functions.symbols import Symbol, first_symbol
from heedful._frameworks import numpy as numpy_front
from heedful._frameworks.torch import arrays

_DTYPES = {
    "bool": torch.bool,
    "narrow": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "float": torch.float32,
}
_CASTS = {"bool": "bool", "int": "int32", "long": "int64"}
_CASTS |= dict.fromkeys(("float", "double", "half", "bfloat16"), "float")
_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}
_FILL_PLACES = {"full_like": 1, "new_tensor": 1, "new_full": 2}


class _Tensors(Arithmetic):
    def __init__(self, recorder: Recorder, device: Any) -> None:
        super().__init__(recorder)
        self.device = device

    def arrays_of(self, value: Any) -> Any:
        return arrays if isinstance(value, Tensor) else numpy_front if isinstance(value, np.ndarray) else None

    def contents(self, operand: Any) -> Any:
        return operand if isinstance(operand, (torch.SymInt, torch.SymFloat)) else super().contents(operand)

    def _kind_among(self, arguments: Sequence[Any], default: str) -> str:
        for argument in arguments:
            if isinstance(argument, (torch.dtype, Tensor, Symbol)):
                dtype = argument if isinstance(argument, torch.dtype) else argument.dtype
                return self.recorder.kind_of(arrays.DTYPE_NAMES[dtype])
        return default

    def call_function(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        name = "method_where" if function is Tensor.where else f"{function.__name__}"
        return self.call(name.split(".")[0], arguments, keywords)  # an ATen operator's ends with its overload

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if name in _CASTS:
            return self.cast(arguments[0], _CASTS[name])
        if name in ("to", "type", "type_as"):
            own = self._kind_among(arguments[:1], "float")
            kind = self._kind_among([*arguments[1:], *keywords.values()], own)
            return arguments[0] if kind == own else self.cast(arguments[0], kind)
        if name in _FILLS or name in _FILL_PLACES:
            given = [*arguments, *[value for key, value in keywords.items() if key in ("size", "fill_value", "data")]]
            fill = _FILLS[name] if name in _FILLS else given[_FILL_PLACES[name]]
            return self.cast(fill, self._kind_among([keywords.get("dtype"), arguments[0]], "float"))
        if name == "method_where":
            rest = [*arguments[1:], *[keywords[key] for key in ("condition", "other") if key in keywords]]
            return self.where(rest[0], arguments[0], rest[1])
        if name == "embedding" and keywords.get("padding_idx") is None and keywords.get("max_norm") is None:
            return self.index(arguments[1], arguments[0])
        if name == "index":
            return self.index(arguments[0], tuple(arguments[1]))
        if name in ("min", "max") and not isinstance([*arguments, keywords.get("other")][1], (Tensor, Symbol)):
            raise self.unknown(f"{name} as a reduction")
        return super().call(name, arguments, keywords)

    def attribute(self, symbol: Symbol, name: str) -> Any:
        if name == "dtype":
            return _DTYPES[symbol.kind]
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
