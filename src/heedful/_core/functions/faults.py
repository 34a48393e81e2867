"""*Faults*: pairs at which a function's result depends on an index that is out of range, or on an integer's division
by zero. A call raises if such a pair is visible.
"""

from typing import Any

import numpy as np

from heedful._core.functions.language import FLOAT_KINDS, Node, has_checks, needed_for, parse


class DivisionByZero(ZeroDivisionError, RuntimeError):
    """PyTorch raises a RuntimeError for it."""


ERRORS = {error.__name__: error for error in (IndexError, DivisionByZero, ValueError)}


def report_of(name: str, text: str) -> tuple[str, str]:
    """The name of a fault's error, and its message, with places for the query and the key."""
    indexes, divides = "index " in text, "divisor " in text
    causes = ["indexes an array out of range"] * indexes + ["divides an integer by zero"] * divides
    cure = f"clamp the {'index' if indexes else 'divisor'}, or hide such pairs"
    message = f"{name} {' or '.join(causes)} at query {{}} and key {{}}, a pair that nothing hides; {cure}"
    return "IndexError" if indexes else "DivisionByZero", message


def raise_where(flags: Any, error: str, message: str) -> None:
    """If any of these NumPy bools is True. The message is given the first one's last two indices."""
    if flags.any():
        raise ERRORS[error](message.format(*np.unravel_index(flags.argmax(), flags.shape)[-2:]))


class _Writer:
    """A node's fault is a bool node, or None if it can have none."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    def add(self, op: str, *operands: int, kind: str = "bool") -> int:
        self.nodes.append(Node(op, kind, operands))
        return len(self.nodes) - 1

    def either(self, first: int | None, second: int | None) -> int | None:
        return second if first is None else first if second is None else self.add("or", first, second)

    def own_fault(self, node: Node) -> int | None:
        if node.op == "index":
            index, length = node.operands
            lowest = self.add("neg", length, kind=self.nodes[length].kind)
            return self.either(self.add("lt", index, lowest), self.add("le", length, index))
        return self.add("not", self.add("convert", node.operands[0])) if node.op == "divisor" else None

    def leaves_open(self, op: str, operand: int) -> int:
        """Whether the result still depends on the other operand."""
        return operand if op == "and" else self.add("not", operand if op == "or" else self.add("hides", operand))

    def fault_of(self, node: Node, given: list[int | None]) -> int | None:
        op, kind, operands, _ = node
        if op == "where" and given[1:] != [None, None]:
            if_true = None if given[1] is None else self.add("and", operands[0], given[1])
            if_false = None if given[2] is None else self.add("and", self.add("not", operands[0]), given[2])
            return self.either(given[0], self.either(if_true, if_false))
        if (op in ("and", "or") and kind == "bool") or (op == "add" and kind in FLOAT_KINDS):
            first, second = given
            both = None if first is None or second is None else self.add("and", first, second)
            first = None if first is None else self.add("and", first, self.leaves_open(op, operands[1]))
            second = None if second is None else self.add("and", second, self.leaves_open(op, operands[0]))
            return self.either(both, self.either(first, second))
        fault = self.own_fault(node)
        for inherited in given:
            fault = self.either(fault, inherited)
        return fault


def add_fault(nodes: list[Node], result: int) -> int | None:
    """Append the nodes that tell whether `result` has a fault, and give the one that does; or None if it can have none.

    A value that changes nothing has none: that on the other side of a `where`, one that meets False in an `and` or True
    in an `or`, and one that is added to -inf. A new node may be `hides`, which tells whether a float is -inf.
    """
    writer = _Writer(nodes)
    faults: dict[int, int | None] = {}
    for index in needed_for(nodes, [result]):
        faults[index] = writer.fault_of(nodes[index], [faults[operand] for operand in nodes[index].operands])
    return faults[result]


def fault_function(text: str) -> list[Node] | None:
    """One of the same arguments and tables, whose result tells the faults; or None if there can be none."""
    if not has_checks(text):
        return None
    nodes = parse(text)
    fault = add_fault(nodes, len(nodes) - 1)
    return None if fault is None else nodes[: fault + 1]
