"""From nodes that work on one token's row to nests of loops. Operations that go element for element share a loop."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from heedful._ops.transformer.spec import REDUCTIONS, Node, cells_of, indices_of

_MOST_NESTS = 64


class Irregular(Exception):
    """The order of some elements follows no pattern that a few loops can walk."""


class Access(NamedTuple):
    """The element at `start + unit * shift + the sum of each counter times its stride`."""

    node: int
    start: int
    shift: int
    strides: tuple[int, ...]


class Nest(NamedTuple):
    """Loops inside the one over units, the outermost first. A reduction is over the last."""

    counts: tuple[int, ...]
    reduction: str | None
    body: tuple[tuple[Any, ...], ...]  # (op, *earlier lines), ("read", an access's number) or ("number", its text)
    accesses: tuple[Access, ...]  # the first is written, with the last line's value


def _is_regular(node: Node, run: int) -> bool:
    """Each of its operands goes straight through a node, or stays at one element for each run."""
    return all(
        not isinstance(cells, np.ndarray) or np.array_equal(cells, cells[0] + np.arange(node.size) // run)
        for cells in node.operands
    )


def stored_among(nodes: Sequence[Node], members: Sequence[int], wanted: set[int]) -> list[int]:
    """The members that are written to memory. Each other one is computed inside the one loop that reads it."""
    loops: dict[int, set[int | None]] = {index: set() for index in members}  # None is a read that is out of step
    stored = []
    for index in reversed(members):
        node, readers = nodes[index], loops[index]
        loop = next(iter(readers)) if len(readers) == 1 else None
        if loop is not None and nodes[loop].op in REDUCTIONS and not _is_regular(node, node.size // nodes[loop].size):
            loop = None
        if loop is None or index in wanted or node.op in REDUCTIONS:
            stored.append(loop := index)
        for operand in node.operands:
            for source in node._replace(operands=(operand,)).sources():
                loops.get(source, set()).add(loop if isinstance(operand, int) else None)
    return stored[::-1]


def _patterns(table: Any, inner: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """`table` is (accesses, elements). For each nest: where the accesses start, and each loop's count and strides."""
    while (length := table.shape[1]) > 1:
        steps = np.diff(table)
        breaks = np.flatnonzero((steps != steps[:, :1]).any(0))
        run = int(breaks[0]) + 1 if len(breaks) else length
        if length % run == 0 and (np.diff(table.reshape(len(table), -1, run)) == steps[:, :1, None]).all():
            table, inner = table[:, ::run], ((run, steps[:, 0]), *inner)
        else:
            yield table[:, 0], ((run, steps[:, 0]), *inner)
            table = table[:, run:]
    yield table[:, 0], inner


def _body(nodes: Sequence[Node], root: int, stored: set[int]) -> tuple[list[tuple[Any, ...]], list[Any]]:
    """Its lines, and the cells that they read."""
    lines: list[tuple[Any, ...]] = []
    reads: list[Any] = []
    known: dict[int, int] = {}

    def line_for(operand: Any) -> int:
        if isinstance(operand, int) and operand in known:
            return known[operand]
        if isinstance(operand, float):
            lines.append(("number", repr(operand)))
        elif isinstance(operand, int) and operand not in stored:
            lines.append((nodes[operand].op, *map(line_for, nodes[operand].operands)))
        else:
            reads.append(cells_of(operand, nodes[operand].size) if isinstance(operand, int) else operand)
            lines.append(("read", len(reads)))
        if isinstance(operand, int):
            known[operand] = len(lines) - 1
        return len(lines) - 1

    operands = list(map(line_for, nodes[root].operands))
    return [*lines, ("copy" if nodes[root].op in REDUCTIONS else nodes[root].op, *operands)], reads


def nests_for(nodes: Sequence[Node], root: int, stored: set[int], units: int) -> list[Nest]:
    """Those that compute one unit of a node. `stored` has every node that is read from memory."""
    (body, reads), (op, size, operands, _) = _body(nodes, root, stored), nodes[root]
    run = nodes[operands[0]].size // size if op in REDUCTIONS else 1
    cells = np.stack([cells_of(root, size).repeat(run), *reads]).reshape(1 + len(reads), units, -1)
    sources, indices = cells[:, 0] >> 32, indices_of(cells[:, 0])
    shifts = cells[:, 1] - cells[:, 0] if units > 1 else np.zeros_like(indices)
    nests, left = [], np.ones(indices.shape[1], bool)
    while left.any():  # a node that joins several others has a piece for each
        first = left.argmax()
        piece = ((sources == sources[:, first, None]) & (shifts == shifts[:, first, None])).all(0)
        left &= ~piece
        table = indices[:, piece]
        inner = ((run, table[:, min(run - 1, 1)] - table[:, 0]),) if op in REDUCTIONS else ()
        for starts, loops in _patterns(table[:, ::run], inner):
            accesses = tuple(
                Access(
                    int(sources[row, first]), int(start), int(shifts[row, first]), tuple(int(x[row]) for _, x in loops)
                )
                for row, start in enumerate(starts)
            )
            counts = tuple(count for count, _ in loops)
            nests.append(Nest(counts, op if op in REDUCTIONS else None, tuple(body), accesses))
            if len(nests) > _MOST_NESTS:
                raise Irregular
    return nests
