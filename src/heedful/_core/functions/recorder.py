"""Recording a function: its nodes, and the values that it captures.

torch.compile traces through this file, `symbols.py` and `operations.py`, so they keep to plain Python.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from heedful._core.arrays import Array, Arrays, index_dtype
from heedful._core.functions.dtypes import FLOATING, HALVES, LIMITS, STORED_AS, holds
from heedful._core.functions.language import LONGEST_TABLE, SMALL_NUMBER, Function, Node, has_checks, text_of
from heedful._core.functions.ranges import without_idle_checks


class UnsupportedFunction(TypeError):
    """A score or mask function does what cannot be compiled."""


class ConcreteUse(UnsupportedFunction):
    """It asked for a symbol's value, as code that is written for another framework also does."""


class Value(NamedTuple):
    node: int
    dtype: str


class Slice(NamedTuple):
    """What is left of a captured array after some of its axes have been indexed."""

    start: Value  # in its table
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    to_bits: Value | None = None  # for float64: from an entry's offset among the floats to that among the integers
    gaps: tuple[tuple[Value, Value], ...] = ()  # (is_missing, filler), for each index that JAX fills in and not clamps


class _Captured(NamedTuple):
    source: Any  # an array, or a Python float that is needed in float64
    start: int
    end: int


def _is_array(source: Any) -> bool:
    return hasattr(source, "shape")


class Recorder:
    def __init__(self, name: str) -> None:
        self.name = name  # for messages
        self.nodes: list[Node] = []
        self.uses_numpy = False  # its functions, on a symbol
        self._numbers: dict[str, list[Any]] = {"floats": [], "integers": []}
        self._captured: dict[str, list[_Captured]] = {"floats": [], "integers": []}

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

    def add(self, op: str, dtype: str, *operands: Value, detail: float | str = 0) -> Value:
        self.nodes.append(Node(op, STORED_AS[dtype], tuple([operand.node for operand in operands]), detail))
        return Value(len(self.nodes) - 1, dtype)

    def supported(self, dtype: str) -> str:
        if dtype not in STORED_AS:
            raise self.refusal(f"computes in {dtype}", "use bool, a signed integer or a floating-point dtype")
        return dtype

    def rounded(self, value: Value) -> Value:
        """From all that its kind can hold to what its dtype can."""
        dtype = value.dtype
        if dtype in HALVES:
            return self.add(dtype, dtype, value)
        if dtype in ("uint8", "uint16"):
            return self.add("and", dtype, value, self.number(LIMITS[dtype][1], "int32"))
        if dtype in ("int8", "int16"):
            spare_bits = self.number(24 if dtype == "int8" else 16, "int32")
            return self.add("shift_right", dtype, self.add("shift_left", dtype, value, spare_bits), spare_bits)
        return value

    def converted(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        if value.dtype in FLOATING and dtype in ("uint8", "int8", "uint16", "int16"):
            value = self.add("convert", "int64", value)
        is_stored_alike = STORED_AS[value.dtype] == STORED_AS[dtype]
        stored = Value(value.node, dtype) if is_stored_alike else self.add("convert", dtype, value)
        return stored if holds(dtype, value.dtype) else self.rounded(stored)

    def number(self, number: Any, dtype: str) -> Value:
        if dtype == "float64":
            return self.first_entry(self._slice(number * 1.0, dtype, ()))
        if dtype in FLOATING:
            self._numbers["floats"].append(number * 1.0)
            return self.rounded(self.add("number", dtype))
        if dtype == "bool" and isinstance(number, float):
            number = number != 0
        if not isinstance(number, float):
            number = int(number)  # to jit.trace, a length is a tensor
        if not -(2**63) <= number < 2**63:
            raise self.refusal(f"uses the integer {number}", "keep within 64 bits, or write it as a float")
        self._numbers["integers"].append(int(number))
        return self.converted(self.add("number", "int32" if -SMALL_NUMBER < number < SMALL_NUMBER else "int64"), dtype)

    def _start_in(self, name: str, source: Any, size: int) -> int:
        table = self._captured[name]
        for earlier in table:
            if _is_array(source) and earlier.source is source:
                return earlier.start
        start = table[-1].end if table else 0
        if start + size > LONGEST_TABLE - 2**16:  # the numbers follow
            raise self.refusal("captures over two billion values", "pass a dense array as bias or mask")
        table.append(_Captured(source, start, start + size))
        return start

    def _slice(self, source: Any, dtype: str, shape: tuple[int, ...]) -> Slice:
        size, strides = math.prod(shape), tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        start = self._start_in("floats" if dtype == "bool" or dtype in FLOATING else "integers", source, size)
        to_bits = self.number(self._start_in("integers", source, size) - start, "int32") if dtype == "float64" else None
        return Slice(self.number(start, "int32"), dtype, shape, strides, to_bits)

    def capture(self, arrays: Arrays, array: Array) -> Slice:
        dtype, shape = self.supported(arrays.dtype_name(array)), tuple(array.shape)
        if math.prod(shape) == 0:
            raise self.refusal(f"reads an empty array, of shape {shape}", "give it at least one entry")
        return self._slice(arrays.adopt(f"an array that {self.name} captures", array), dtype, shape)

    def moved(self, whole: Slice, axis: int, place: Value, size: int = 1) -> Slice:
        """With `size` entries along this axis, from an int32 at which they all exist."""
        if axis < len(whole.shape) - 1 or whole.strides[axis] != 1:
            place = self.add("mul", "int32", place, self.number(whole.strides[axis], "int32"))
        start, shape = (
            self.add("add", "int32", whole.start, place),
            (*whole.shape[:axis], size, *whole.shape[axis + 1 :]),
        )
        return Slice(start, whole.dtype, shape, whole.strides, whole.to_bits, whole.gaps)

    def first_entry(self, source: Slice) -> Value:
        if math.prod(source.shape) != 1:
            raise self.refusal_of_array(source.shape)
        dtype = source.dtype
        value = self.add(
            "read", dtype if dtype in FLOATING else "float32" if dtype == "bool" else "int64", source.start
        )
        if source.to_bits is not None:
            bits = self.add("read", "int64", self.add("add", "int32", source.start, source.to_bits))
            value = self.add("exact", dtype, value, bits)
        elif value.dtype != dtype:
            value = self.add("convert", dtype, value)
        for is_missing, filler in source.gaps:
            value = self.add("where", dtype, is_missing, filler, value)
        return value

    def first_captured(self) -> Array:
        """Of those that belong to a framework; or None."""
        sources = [x.source for x in self._captured["floats"] + self._captured["integers"]]
        captured = [x for x in sources if _is_array(x) and not isinstance(x, np.ndarray)]
        return captured[0] if captured else None

    def python_numbers(self) -> tuple[Any, ...]:
        return *self._numbers["floats"], *self._numbers["integers"]

    def _flat(self, arrays: Arrays, source: Any, device: Any) -> Array:
        xp = arrays.xp
        if not _is_array(source):
            return arrays.from_numbers([source], xp.float64, device)
        if isinstance(source, np.ndarray):
            if source.size == 1 and arrays.NAME == "torch":  # without a copy to the device
                return arrays.from_numbers([source.item()], getattr(xp, source.dtype.name), device)
            source = arrays.from_numpy(source, xp.zeros((), device=device))
        elif arrays.device_of(source) != device:
            if math.prod(source.shape) > 1:
                raise ValueError(f"{self.name} must capture arrays on {device}, got one on {source.device}; move it")
            if source.is_cpu:  # as a factor, a scalar needs no copy to the device
                return xp.ones((1,), dtype=source.dtype, device=device) * source.reshape(())
            source = source.to(device)
        return source.reshape((-1,))

    def _table(self, arrays: Arrays, name: str, dtype: Any, device: Any) -> Array:
        xp, parts = arrays.xp, []
        for captured in self._captured[name]:
            flat = self._flat(arrays, captured.source, device)
            if name == "integers" and arrays.dtype_name(flat) == "float64":
                parts.append(arrays.stop_gradient(flat).view(dtype))
            elif arrays.NAME == "numpy":
                parts.append(arrays.from_numbers(flat, dtype, device))  # which does not warn of an overflow
            else:
                parts.append(xp.astype(flat, dtype, copy=False))
        numbers = arrays.from_numbers([0, *self._numbers[name][::-1]], dtype, device)
        return xp.concat([*parts, numbers]) if parts else numbers

    def finish(
        self, result: Value, arrays: Arrays, float_dtype: Any, device: Any, sizes: Mapping[str, int] | None = None
    ) -> Function:
        """With the `sizes` of a call, it leaves out the checks that cannot fail there."""
        assert result.node == len(self.nodes) - 1
        text, integers = text_of(self.nodes), self._numbers["integers"]
        # A tracer's sizes and numbers may change without another recording.
        if sizes and not arrays.is_compiling() and has_checks(text) and set(map(type, sizes.values())) == {int}:
            text = text_of(without_idle_checks(self.nodes, integers, sizes))
        floats = self._table(arrays, "floats", float_dtype, device)
        return Function(text, floats, self._table(arrays, "integers", index_dtype(arrays), device))
