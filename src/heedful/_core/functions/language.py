"""The language of score and mask functions. A function is a list of nodes, of which the last is its result.

It holds no value. What the user's code captured lies in two flat *tables*, one of floats and one of integers: first the
arrays, which `read` indexes, and from the end backwards the Python numbers. Other values thus give the same function.

A float64 value lies in both tables. `exact` takes its bits from the integers, and its gradient goes to the floats.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from heedful._core.arrays import Array

KINDS = "bool", "int32", "int64", "float", "double"
FLOAT_KINDS = "float", "double"
INDICES = "sample", "head", "query", "key"
SMALL_NUMBER = 2**29  # a `number` of kind int32 is smaller in size, so that adding it to an index cannot overflow
LONGEST_TABLE = 2**31 - 1
# Operations that have no result for some operands (see `faults.py`), and the same ones for operands that are known to
# be valid. `index` and `place` take an index and an axis's length, and count a negative index from the end.
CHECKS = {"index": "place", "divisor": "convert"}

_INTEGERS, _NUMBERS = ("int32", "int64"), KINDS[1:]
_OF_ONE_FLOAT = "exp exp2 expm1 log log2 log10 log1p sqrt tanh sigmoid sin cos tan asin acos atan sinh cosh erf erfc"
FUNCTIONS_OF_A_FLOAT = _OF_ONE_FLOAT.split()
# Operations whose operands have the result's kind: how many they take, and in which kinds. Division truncates.
_UNIFORM: dict[str, tuple[int, Sequence[str]]] = {
    "score": (0, FLOAT_KINDS),
    "number": (0, (*_INTEGERS, "float")),
    "not": (1, ("bool",)),
    "divisor": (1, _INTEGERS),
    **dict.fromkeys(INDICES, (0, ("int32",))),
    **dict.fromkeys((*FUNCTIONS_OF_A_FLOAT, "floor", "round", "detach"), (1, FLOAT_KINDS)),
    **dict.fromkeys(("float16", "bfloat16"), (1, ("float",))),  # they round to these
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS)),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "min", "max", "pow"), (2, _NUMBERS)),
    **dict.fromkeys(("atan2", "hypot"), (2, FLOAT_KINDS)),
    **dict.fromkeys(("and", "or", "xor"), (2, KINDS[:3])),
    **dict.fromkeys(("shift_left", "shift_right"), (2, _INTEGERS)),
}


class Node(NamedTuple):
    op: str
    kind: str
    operands: tuple[int, ...] = ()  # earlier nodes
    detail: float | str = 0  # for a `number`, how many come before it in its table


class Function(NamedTuple):
    """A user's function as it was at one call. The tables have one axis, and at least one entry."""

    text: str
    floats: Array
    integers: Array


def text_of(nodes: Sequence[Node]) -> str:
    """The form in which a function passes through operators, is saved, and names its kernels."""
    return ";".join([" ".join([node.op, node.kind, *[str(index) for index in node.operands]]) for node in nodes])


def has_checks(text: str) -> bool:
    return "index " in text or "divisor " in text


def without_checks(text: str) -> str:
    for checked, unchecked in CHECKS.items():
        text = text.replace(f"{checked} ", f"{unchecked} ")
    return text


def in_single_precision(text: str) -> str:
    return text.replace(" double", " float")


def _is_well_typed(op: str, kind: str, given: list[str]) -> bool:
    if op in _UNIFORM:
        return kind in _UNIFORM[op][1] and given == [kind] * _UNIFORM[op][0]
    if op in ("lt", "le", "eq"):
        return kind == "bool" and len(given) == 2 and given[0] == given[1] != "bool"
    if op == "where":
        return given == ["bool", kind, kind]
    if op == "read":
        return kind in (*FLOAT_KINDS, "int64") and given == ["int32"]
    if op == "exact":
        return kind in FLOAT_KINDS and given == [kind, "int64"]
    if op in ("index", "place"):
        return kind == "int32" and given in (["int32"] * 2, ["int64"] * 2)
    return op == "convert" and kind in KINDS and len(given) == 1


def parse(text: str) -> list[Node]:
    """Raises ValueError unless it is a function. An operator may be given any text."""
    nodes: list[Node] = []
    numbers = {"floats": 0, "integers": 0}
    for line in text.split(";"):
        op, kind, *words = line.split(" ")
        operands = tuple([int(word) for word in words])
        are_earlier = all([0 <= index < len(nodes) for index in operands])  # noqa: C419
        if not (are_earlier and _is_well_typed(op, kind, [nodes[index].kind for index in operands])):
            raise ValueError(f"{line!r} is no step of a function")
        nodes.append(Node(op, kind, operands, numbers[table_of(kind)] if op == "number" else 0))
        numbers[table_of(kind)] += op == "number"
    return nodes


def table_of(kind: str) -> str:
    return "floats" if kind in FLOAT_KINDS else "integers"


def needed_for(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    """These nodes and all that they depend on, in order."""
    needed = set(results)
    for index in range(len(nodes) - 1, -1, -1):
        if index in needed:
            needed.update(nodes[index].operands)
    return sorted(needed)
