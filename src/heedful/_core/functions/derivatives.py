"""Differentiating a function, into more nodes of the same language."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from heedful._core.functions.dtypes import OF_KINDS
from heedful._core.functions.language import FLOAT_KINDS, Node, needed_for
from heedful._core.functions.operations import Arithmetic
from heedful._core.functions.recorder import Recorder, Value
from heedful._core.functions.symbols import Symbol


def _slopes_of_angle(y: Symbol, x: Symbol, z: Symbol) -> tuple[Symbol, Symbol]:
    square = x * x + z * z
    inverse = (1.0 / square).masked_fill(square == 0, 0.0)
    return z * inverse, -x * inverse


# From the result y and the operands to the slope along each operand. An operation that is not here is flat.
_SLOPES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (x.sign(),),
    "add": lambda y, x, z: (1.0, 1.0),
    "sub": lambda y, x, z: (1.0, -1.0),
    "mul": lambda y, x, z: (z, x),
    "div": lambda y, x, z: (1.0 / z, -y / z),
    "rem": lambda y, x, z: (1.0, -(x / z).trunc()),
    "min": lambda y, x, z: (0.5 + 0.5 * (z - x).sign(), 0.5 + 0.5 * (x - z).sign()),
    "max": lambda y, x, z: (0.5 + 0.5 * (x - z).sign(), 0.5 + 0.5 * (z - x).sign()),
    "pow": lambda y, x, z: (
        (z * x ** (z - 1.0)).masked_fill(z == 0, 0.0),
        (y * x.log()).masked_fill((x == 0) & (z >= 0), 0.0),
    ),
    "atan2": _slopes_of_angle,
    "hypot": lambda y, x, z: (x / y, z / y),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (y + 1.0,),
    "log": lambda y, x: (1.0 / x,),
    "log2": lambda y, x: (1 / math.log(2) / x,),
    "log10": lambda y, x: (1 / math.log(10) / x,),
    "log1p": lambda y, x: (1.0 / (1.0 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "tanh": lambda y, x: (1.0 - y * y,),
    "sigmoid": lambda y, x: (y * (1.0 - y),),
    "sin": lambda y, x: (x.cos(),),
    "cos": lambda y, x: (-x.sin(),),
    "tan": lambda y, x: (1.0 + y * y,),
    "asin": lambda y, x: ((1.0 - x * x).rsqrt(),),
    "acos": lambda y, x: (-(1.0 - x * x).rsqrt(),),
    "atan": lambda y, x: (1.0 / (1.0 + x * x),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * (-x * x).exp(),),
    "erfc": lambda y, x: (-2 / math.sqrt(math.pi) * (-x * x).exp(),),
    "sinh": lambda y, x: (x.cosh(),),
    "cosh": lambda y, x: (x.sinh(),),
}


class _WithLiterals(Recorder):
    """A derivative's own numbers are the same at every call, so they are part of it."""

    def number(self, number: Any, dtype: str) -> Value:
        return self.add("literal", dtype, detail=number)


class Extension(Arithmetic):
    """Adds nodes to a finished function."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(_WithLiterals("a derivative"))
        self.nodes = self.recorder.nodes = list(nodes)

    def at(self, index: int) -> Symbol:
        return self.symbol(Value(index, OF_KINDS[self.nodes[index].kind]))

    def _tangent_of(self, index: int, known: Mapping[int, Symbol]) -> Symbol | None:
        op, kind, operands, _ = self.nodes[index]
        if op in ("convert", "exact", "float16", "bfloat16"):
            return self.cast(known[operands[0]], OF_KINDS[kind])
        if op == "where":  # not a product with 0, so that a NaN on the side that is not taken stays there
            return self.where(self.at(operands[0]), known.get(operands[1], 0.0), known.get(operands[2], 0.0))
        if op not in _SLOPES:
            return None
        slopes = _SLOPES[op](self.at(index), *map(self.at, operands))
        first, *rest = [known[x] * slope for x, slope in zip(operands, slopes, strict=True) if x in known]
        return first + rest[0] if rest else first

    def tangent(self, result: Symbol, seeds: Mapping[int, Symbol]) -> Symbol:
        """How the result changes if these nodes change by their seeds."""
        known = dict(seeds)
        for index in needed_for(self.nodes, [result.value.node]):
            node = self.nodes[index]
            if index not in known and node.kind in FLOAT_KINDS and not known.keys().isdisjoint(node.operands):
                tangent = self._tangent_of(index, known)
                if tangent is not None:
                    known[index] = tangent
        return known[result.value.node] if result.value.node in known else self.cast(0.0, result.dtype_name)
