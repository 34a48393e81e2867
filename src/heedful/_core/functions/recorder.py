"""Recording a function: its nodes, and the values that it captures.

torch.compile traces through this file, `symbols.py` and `operations.py`, so they keep to plain Python.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from heedful._core.arrays import Array, Arrays, index_dtype
from heedful._core.checks import FLOATS
from heedful._core.functions.language import LONGEST_TABLE, SMALL_NUMBER, Function, Node, table_of, text_of

# In the order of promotion. Integers of under 32 bits are "narrow": held as int32, and barred from what could wrap.
RANKED_KINDS = "bool", "narrow", "int32", "int64", "float"
_KINDS_OF_DTYPES = {
    **dict.fromkeys(FLOATS, "float"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "narrow"),
    **{name: name for name in ("bool", "int32", "int64")},
}


class UnsupportedFunction(TypeError):
    """A score or mask function does what cannot be compiled."""


class ConcreteUse(UnsupportedFunction):
    """It asked for a symbol's value, as code that is written for another framework also does."""


class Value(NamedTuple):
    node: int
    kind: str


class Slice(NamedTuple):
    """What is left of a captured array after some of its axes have been indexed."""

    start: Value  # in its table
    kind: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Recorder:
    def __init__(self, name: str) -> None:
        self.name = name  # for messages
        self.nodes: list[Node] = []
        self._numbers: dict[str, list[Any]] = {"floats": [], "integers": []}
        self._captured: dict[str, list[Array]] = {"floats": [], "integers": []}

    def refusal(
        self, what: str, cure: str, kind: type[UnsupportedFunction] = UnsupportedFunction
    ) -> UnsupportedFunction:
        return kind(f"{self.name} cannot be compiled, because it {what}; {cure}")

    def refusal_of_branching(self) -> UnsupportedFunction:
        what = "branches in Python on a score or an index (if, and, or, not, min, max, or a < b < c)"
        return self.refusal(what, "use where, &, |, ~, minimum and maximum")

    def refusal_of_concrete_use(self) -> UnsupportedFunction:
        what = "turns a score or an index into a Python number, as item(), math's functions and a list's index do"
        return self.refusal(what, "use the framework's functions, and index PyTorch's or JAX's arrays", ConcreteUse)

    def refusal_of_array(self, shape: tuple[int, ...]) -> UnsupportedFunction:
        return self.refusal(f"computes with a whole array, of shape {shape}", "index each axis, as in table[h, i]")

    def add(self, op: str, kind: str, *operands: Value, detail: float | str = 0) -> Value:
        stored = "int32" if kind == "narrow" else kind
        self.nodes.append(Node(op, stored, tuple([operand.node for operand in operands]), detail))
        return Value(len(self.nodes) - 1, kind)

    def kind_of(self, dtype_name: str) -> str:
        if dtype_name not in _KINDS_OF_DTYPES:
            raise self.refusal(f"computes in {dtype_name}", "use bool, a signed integer or a floating-point dtype")
        return _KINDS_OF_DTYPES[dtype_name]

    def converted(self, value: Value, kind: str) -> Value:
        if value.kind == kind or (value.kind, kind) == ("narrow", "int32"):
            return Value(value.node, kind)
        return self.add("convert", kind, value)

    def number(self, number: Any, kind: str) -> Value:
        if kind == "float":
            self._numbers["floats"].append(number * 1.0)
            return self.add("number", kind)
        if not -(2**63) <= number < 2**63:
            raise self.refusal(f"uses the integer {number}", "keep within 64 bits, or write it as a float")
        self._numbers["integers"].append(int(number))
        value = self.add("number", "int32" if -SMALL_NUMBER < number < SMALL_NUMBER else "int64")
        return value if kind == "narrow" else self.converted(value, kind)

    def capture(self, arrays: Arrays, array: Array) -> Slice:
        kind, shape = self.kind_of(arrays.dtype_name(array)), tuple(array.shape)
        if math.prod(shape) == 0:
            raise self.refusal(f"reads an empty array, of shape {shape}", "give it at least one entry")
        table, start = self._captured["floats" if kind == "bool" else table_of(kind)], 0
        for earlier in table:
            if earlier is array:
                break
            start += math.prod(earlier.shape)
        else:
            table.append(arrays.adopt(f"an array that {self.name} captures", array))
        if start + math.prod(shape) > LONGEST_TABLE - 2**16:  # the numbers follow
            raise self.refusal("captures over two billion values", "pass a dense array as bias or mask")
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return Slice(self.number(start, "int32"), kind, shape, strides)

    def moved(self, whole: Slice, axis: int, index: Value, size: int = 1) -> Slice:
        """With `size` entries along this axis, from an index that is clamped so that they all exist."""
        kind = "int64" if index.kind == "int64" else "int32"
        index = self.add("max", kind, self.converted(index, kind), self.number(0, kind))
        index = self.converted(self.add("min", kind, index, self.number(whole.shape[axis] - size, kind)), "int32")
        if axis < len(whole.shape) - 1 or whole.strides[axis] != 1:
            index = self.add("mul", "int32", index, self.number(whole.strides[axis], "int32"))
        shape = *whole.shape[:axis], size, *whole.shape[axis + 1 :]
        return Slice(self.add("add", "int32", whole.start, index), whole.kind, shape, whole.strides)

    def first_entry(self, source: Slice) -> Value:
        if math.prod(source.shape) != 1:
            raise self.refusal_of_array(source.shape)
        value = self.add("read", "float" if source.kind in ("float", "bool") else "int64", source.start)
        return self.converted(value, source.kind)

    def first_captured(self) -> Array:
        """Of those that belong to a framework; or None."""
        captured = [x for x in self._captured["floats"] + self._captured["integers"] if not isinstance(x, np.ndarray)]
        return captured[0] if captured else None

    def _table(self, arrays: Arrays, name: str, dtype: Any, device: Any) -> Array:
        xp, parts = arrays.xp, []
        for array in self._captured[name]:
            if isinstance(array, np.ndarray):
                array = arrays.from_numpy(array, xp.zeros((), device=device))
            elif arrays.device_of(array) != device:
                if math.prod(array.shape) > 1:
                    raise ValueError(f"{self.name} must capture arrays on {device}, got one on {array.device}; move it")
                array = array.to(device)
            parts.append(xp.astype(array, dtype, copy=False).reshape((-1,)))
        numbers = arrays.from_numbers([0, *self._numbers[name][::-1]], dtype, device)
        return xp.concat([*parts, numbers]) if parts else numbers

    def finish(self, result: Value, arrays: Arrays, float_dtype: Any, device: Any) -> Function:
        if result.node != len(self.nodes) - 1:
            self.add("where", result.kind, self.number(True, "bool"), result, result)
        floats = self._table(arrays, "floats", float_dtype, device)
        return Function(text_of(self.nodes), floats, self._table(arrays, "integers", index_dtype(arrays), device))
