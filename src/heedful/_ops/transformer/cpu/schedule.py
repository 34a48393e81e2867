"""The order in which a layer's nodes are computed.

A *phase* has products that need nothing of each other. Threads divide their rows, so whatever needs a whole row, as a
norm does, comes before them, in the phase's *prologue*. What needs only a few neighbouring rows, as an activation or a
head's rotation does, follows each slice of the products while that is still in the cache.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from heedful._cpu.products.choice import GROUP
from heedful._cpu.target import LANES
from heedful._ops.transformer.spec import BLOCKS, ENTRIES, PRODUCT, ROWS, Layer, indices_of

_NARROW_ROWS = 64
_LARGEST_UNDIVIDED = 256  # rows, as of a single head


class Strand(NamedTuple):
    """Products and what follows them. Each node falls into this many *units*, which need nothing of each other."""

    nodes: list[int]
    units: int
    feeds: list[int]  # products that take each slice of it as a part of their sums


class Phase(NamedTuple):
    prologue: list[int]
    strands: list[Strand]

    def nodes(self) -> list[int]:
        return [*self.prologue, *(index for strand in self.strands for index in (*strand.nodes, *strand.feeds))]


def _divisors(number: int) -> set[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return {*small, *(number // factor for factor in small)}


class _Scheduler:
    def __init__(self, layer: Layer, chains: bool) -> None:
        self.nodes, self.outputs, self.chains = layer.nodes, layer.outputs, chains
        self.sources = [node.sources() for node in self.nodes]
        self.users: list[list[int]] = [[] for _ in self.nodes]
        for index, sources in enumerate(self.sources):
            for source in sources:
                self.users[source].append(index)
        self.done = {index for index, node in enumerate(self.nodes) if node.op in (ROWS, ENTRIES)}
        self.barriers = {index for index, node in enumerate(self.nodes) if node.op in BLOCKS or self._is_wide(index)}

    def _is_wide(self, index: int) -> bool:
        """A product that is worth dividing. The first half of a low-rank adapter is not."""
        node, users = self.nodes[index], self.users[index]
        is_narrow = node.size <= _NARROW_ROWS and users and all(self.nodes[user].op == PRODUCT for user in users)
        return node.op == PRODUCT and not is_narrow

    def _rounds(self) -> list[list[int]]:
        """The barriers, each as late as it can be."""
        after = [0] * len(self.nodes)
        for index in reversed(range(len(self.nodes))):
            after[index] = max((after[user] + (user in self.barriers) for user in self.users[index]), default=0)
        counts = sorted({after[index] for index in self.barriers}, reverse=True)
        return [[index for index in sorted(self.barriers) if after[index] == count] for count in counts]

    def _missing(self, wanted: Iterable[int]) -> set[int]:
        """What is still to be computed for these, they included."""
        found, waiting = set[int](), list(wanted)
        while waiting:
            if (index := waiting.pop()) not in self.done and index not in found:
                found.add(index)
                waiting += self.sources[index]
        return found

    def _keeps_units_apart(self, index: int, inside: set[int], units: int) -> bool:
        """Every unit reads its own part of the nodes `inside`, and reads the others at an even pace."""
        if self.nodes[index].size % units:
            return False
        for operand in self.nodes[index].operands:
            if not isinstance(operand, np.ndarray) or units == 1:
                continue
            cells = operand.reshape(units, -1)
            shifts = cells[1] - cells[0]
            if (cells[1] >> 32 != cells[0] >> 32).any() or (np.diff(cells, axis=0) != shifts).any():
                return False
            for source in inside.intersection(self.sources[index]):
                is_its, unit = cells[0] >> 32 == source, self.nodes[source].size // units
                if (shifts[is_its] != unit).any() or (indices_of(cells[0][is_its]) >= unit).any():
                    return False
        return True

    def _grown(self, products: list[int]) -> list[tuple[set[int], set[int]]]:
        """Each strand's nodes, and the numbers of units that it can have."""
        strands = [({index}, _divisors(self.nodes[index].size)) for index in products]
        for index, node in enumerate(self.nodes):
            joined = [strand for strand in strands if not strand[0].isdisjoint(self.sources[index])]
            if not joined or node.op in (PRODUCT, *BLOCKS):
                continue
            inside = set[int]().union(*(members for members, _ in joined))
            if not self._missing(set(self.sources[index]) - inside).isdisjoint(self.barriers):
                continue
            counts = set.intersection(*(counts for _, counts in joined))
            counts = {units for units in counts if self._keeps_units_apart(index, inside, units)}
            if max(counts) > 1 or max(self.nodes[member].size for member in inside) <= _LARGEST_UNDIVIDED:
                strands = [strand for strand in strands if strand not in joined] + [(inside | {index}, counts)]
        return sorted(strands, key=lambda strand: min(strand[0]))

    def _pruned(self, members: set[int]) -> list[int]:
        """Without the ends that would only add to what the strand hands on, as a norm's squares would."""
        for index in sorted(members, reverse=True):
            users, read = self.users[index], members.intersection(self.sources[index])
            is_final = index in self.outputs or any(self.nodes[user].op in (PRODUCT, *BLOCKS) for user in users)
            are_handed_on = read and all(not members.issuperset(self.users[source]) for source in read)
            if are_handed_on and not is_final and members.isdisjoint(users):
                members.remove(index)
        return sorted(members)

    def _strand(self, members: list[int], counts: set[int]) -> Strand:
        """Its units are the smallest that fill whole vectors."""
        rows = min(self.nodes[index].size for index in members if self.nodes[index].op == PRODUCT)
        units = max(counts, key=lambda units: (rows // units % LANES == 0, units))
        last = self.nodes[members[-1]]
        users = self.users[members[-1]]
        is_chained = (
            self.chains
            and all(self.nodes[index].size == last.size for index in members)
            and GROUP % (last.size // units) == 0  # products add up in groups, however they are scheduled
            and all(self.nodes[user].op == PRODUCT for user in users)
        )
        return Strand(members, units, users if is_chained else [])

    def _phase(self, wanted: Iterable[int], strands: list[Strand]) -> Iterator[Phase]:
        inside = {index for strand in strands for index in strand.nodes}
        prologue = self._missing({*wanted, *(source for index in inside for source in self.sources[index])} - inside)
        if prologue or strands:
            phase = Phase(sorted(prologue), strands)
            self.done.update(phase.nodes())
            yield phase

    def order(self) -> Iterator[Phase | int]:
        for barriers in self._rounds():
            for block in (index for index in barriers if self.nodes[index].op in BLOCKS):
                yield from self._phase(self.sources[block], [])
                self.done.add(block)
                yield block
            grown = self._grown([index for index in barriers if index not in self.done])
            yield from self._phase((), [self._strand(self._pruned(members), counts) for members, counts in grown])
        yield from self._phase(self.outputs, [])


def schedule(layer: Layer, by_blocks: bool) -> list[list[Phase] | int]:
    """Its stages: the phases of each, or a block's node.

    `by_blocks`, each thread has tokens of its own, and takes them through all the phases between two blocks.
    """
    stages: list[list[Phase] | int] = []
    for step in _Scheduler(layer, by_blocks).order():
        if isinstance(step, int):
            stages.append(step)
        elif by_blocks and stages and isinstance(stages[-1], list):
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages
