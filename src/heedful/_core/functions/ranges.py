"""Bounds on a function's integers. They let a kernel compute in 32 bits, and show which checks cannot fail."""

from collections.abc import Callable, Mapping, Sequence

from heedful._core.functions.dtypes import LIMITS
from heedful._core.functions.language import CHECKS, FLOAT_KINDS, INDICES, Node

Range = tuple[int, int]
_ANY = LIMITS["int64"]


def _range_of(op: str, given: Sequence[Range]) -> Range:
    if op in ("convert", "divisor"):
        return given[0]
    if op in ("index", "place"):
        return 0, LIMITS["int32"][1]
    if op in ("add", "sub", "mul"):
        ends = [x + y if op == "add" else x - y if op == "sub" else x * y for x in given[0] for y in given[1]]
        return min(ends), max(ends)
    if op in ("min", "max"):
        choose = min if op == "min" else max
        return choose(given[0][0], given[1][0]), choose(given[0][1], given[1][1])
    if op == "where":
        return min(given[1][0], given[2][0]), max(given[1][1], given[2][1])
    sizes = [max(-low, high) for low, high in given]
    if op in ("neg", "abs", "div", "rem", "shift_right"):
        size = min(sizes) if op == "rem" else sizes[0] // max(given[1][0], 1) if op == "div" else sizes[0]
        return 0 if op == "abs" else -size, size
    return LIMITS["int32"] if op in ("and", "or", "xor") and max(sizes) < 2**31 else _ANY


def ranges_of(nodes: Sequence[Node], of_leaf: Callable[[Node], Range]) -> list[Range]:
    """For each node. `of_leaf` bounds the integers that have no operands."""
    ranges: list[Range] = []
    for node in nodes:
        if node.kind == "bool" or node.kind in FLOAT_KINDS:
            ranges.append(LIMITS.get(node.kind, _ANY))
            continue
        low, high = _range_of(node.op, [ranges[x] for x in node.operands]) if node.operands else of_leaf(node)
        limits = LIMITS[node.kind]
        ranges.append((low, high) if limits[0] <= low and high <= limits[1] else limits)  # or else it may wrap around
    return ranges


def without_idle_checks(nodes: Sequence[Node], integers: Sequence[int], sizes: Mapping[str, int]) -> list[Node]:
    """For a call with these Python integers, and this many of each index."""
    numbers = iter(integers)

    def of_leaf(node: Node) -> Range:
        return (0, max(sizes[node.op] - 1, 0)) if node.op in INDICES else (number := next(numbers), number)

    def is_idle(node: Node) -> bool:
        (low, high), length = ranges[node.operands[0]], ranges[node.operands[-1]][0]
        return -length <= low and high < length if node.op == "index" else low > 0 or high < 0

    ranges = ranges_of(nodes, of_leaf)
    return [node._replace(op=CHECKS[node.op]) if node.op in CHECKS and is_idle(node) else node for node in nodes]
