"""Writing a routine's IR.

Each node is computed where it is cheapest: once; for a vector of keys, and kept in a row; for a vector of queries; or
for each key and vector of queries.
"""

import functools
from collections.abc import Callable
from typing import Any

from heedful._core.functions.language import FUNCTIONS_OF_A_FLOAT, needed_for, table_of
from heedful._cpu.compiler.emitting import emit_call, emit_range
from heedful._cpu.compiler.language import I64, Builder, inline, primitive
from heedful._cpu.compiler.types import RECORDS
from heedful._cpu.simd import steps
from heedful._cpu.simd.integers import constant
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.tables import Table, add_to_floats, read_floats, read_integers
from heedful._cpu.simd.vectors import (
    FLOATS,
    WORDS,
    Mask,
    Vec,
    Words,
    all_lanes,
    emit_load,
    emit_splat,
    lane_numbers,
    larger,
    select,
    splat,
    splat_word,
    store,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.calling import note_fault
from heedful._ops.attention.cpu.job import BLOCK_KEYS
from heedful._ops.attention.cpu.routines import Routine, routine_for
from heedful._ops.attention.cpu.workspace import RoutineArguments

_ONCE, _BY_QUERY, _BY_KEY, _BY_PAIR = range(4)  # as bits, so that a node has those of all its operands
_LEVELS = {"head": _BY_QUERY, "query": _BY_QUERY, "key": _BY_KEY, "score": _BY_PAIR, "panel": _BY_PAIR}
_FIELDS = {"head": "heads", "query": "queries", "key": "keys", "score": "scores"}  # where these nodes' vectors lie
_TABLES = {  # the fields that make each `Table`
    "floats": ("floats", "float_stride", "last_float"),
    "integers": ("integers", "integer_stride", "last_integer"),
    "t_floats": ("t_floats", "tangent_stride", "last_float"),
}
# Kernels flush denormals to zero. These can make one, or turn one into a number that matters. `tanh` does neither.
_WITH_TAILS = {*FUNCTIONS_OF_A_FLOAT, "pow"} - {"tanh"}


@inline
def _float_from_end(table: Table, place: int) -> float:
    return Floats(table.address + larger(table.last - place, 0) * table.stride)[0]


@inline
def _integer_from_end(table: Table, place: int) -> int:
    return Longs(table.address + larger(table.last - place, 0) * table.stride)[0]


@inline
def _are_rows(a: RoutineArguments, lane: int) -> Mask:
    return lane_numbers() + splat_word(lane) < splat_word(a.row_count)


@inline
def _add_to_gradient(address: int, last: int, offsets: Words, are_rows: Mask, added: Vec) -> None:
    if address:
        add_to_floats(Table(address, 4, last), offsets, select(are_rows, added, splat(0.0)))


@inline
def _note_any_fault(a: RoutineArguments, lane: int, slot: int, are_rows: Mask, are_faulty: Mask) -> None:
    faults = select(are_rows & are_faulty, splat(1.0), splat(0.0))
    if not all_lanes(faults == splat(0.0)) and a.fault:
        note_fault(a.fault, faults, a.queries + lane, a.keys[slot])


class _Lowering:
    def __init__(self, b: Builder, routine: Routine, arguments: Any) -> None:
        self.b, self.routine, self.arguments = b, routine, arguments
        self.nodes, self.types = routine.nodes, steps.vector_types(routine.nodes)
        layout = RECORDS[RoutineArguments]
        self.fields = {name: layout.read(b, arguments, name) for name in layout.kinds}
        self.values: dict[int, Any] = {}  # each node's vector

        self.results = [*routine.stores.values(), *(node for pair in routine.scatters for node in pair)]
        self.results += [] if routine.fault is None else [routine.fault]
        self.levels: dict[int, int] = {}
        for index in needed_for(self.nodes, self.results):
            inherited = [self.levels[operand] for operand in self.nodes[index].operands]
            self.levels[index] = functools.reduce(int.__or__, inherited, _LEVELS.get(self.nodes[index].op, _ONCE))

    def _table(self, name: str) -> tuple[Any, ...]:
        return tuple(self.fields[field] for field in _TABLES[name])

    def _vector(self, index: int, place: Any) -> Any:
        b, (op, kind, operands, detail), own = self.b, self.nodes[index], self.types[index]
        given, is_float = [self.values[operand] for operand in operands], table_of(kind) == "floats"
        if op in _FIELDS or op == "panel":
            return emit_load(b, self.fields[_FIELDS.get(op, str(detail))], place, FLOATS if is_float else WORDS)
        if op == "literal":
            return constant(own, float(detail) if is_float else int(detail))
        if op == "sample":
            found = emit_splat(b, self.fields["sample"])
        elif op == "number":
            read: Any = _float_from_end if is_float else _integer_from_end
            found = emit_splat(b, emit_call(b, read, self._table(table_of(kind)), I64(int(detail))))
        elif op in ("read", "read_tangent"):
            table = self._table(table_of(kind) if op == "read" else "t_floats")
            found = emit_call(b, read_floats if is_float else read_integers, table, *given)
        else:
            return steps.emit_step(b, op, own, *given)
        return steps.emit_step(b, "convert", own, found)

    def _compute(self, level: int, place: Any = None) -> None:
        """`place` is where the vectors of that level lie in their arrays."""
        for index, own in self.levels.items():
            if own == level:
                self.values[index] = self._vector(index, place)

    def _rows_by_key(self) -> dict[int, steps.Row]:
        """Of the nodes that depend only on the key, and that pairs read."""
        pairs = [self.nodes[index] for index, level in self.levels.items() if level == _BY_PAIR]
        read = sorted({operand for node in pairs for operand in node.operands}.union(self.results))
        rows = {x: steps.Row(self.b, self.types[x], BLOCK_KEYS) for x in read if self.levels[x] == _BY_KEY}
        with emit_range(self.b, self.fields["key_count"], LANES) as slot:
            self._compute(_BY_KEY, slot)
            for index, row in rows.items():
                row.keep(self.b, slot, self.values[index])
        return rows

    def _scatter(self, offset: int, are_rows: Any, added: Any) -> None:
        table = self.fields["d_floats"], self.fields["last_float"]
        emit_call(self.b, _add_to_gradient, *table, self.values[offset], are_rows, added)

    def _over_keys(self, lane: Any, rows: dict[int, steps.Row]) -> None:
        """For one vector of queries."""
        b, (_, stores, scatters, fault), values = self.b, self.routine, self.values
        are_rows = emit_call(b, _are_rows, self.arguments, lane)
        # Where every key adds to the same entries, their sum is added once.
        sums = {index: b.alloca(FLOATS) for index, (x, _) in enumerate(scatters) if not self.levels[x] & _BY_KEY}
        for total in sums.values():
            b.store(FLOATS(None), total)
        with emit_range(b, self.fields["key_count"]) as slot:
            place = b.add_in_range(b.mul(slot, I64(PANEL)), lane)
            values |= {index: row.spread(b, slot) for index, row in rows.items()}
            self._compute(_BY_PAIR, place)
            for panel, index in stores.items():
                emit_call(b, store, self.fields[panel], place, values[index])
            if fault is not None:
                emit_call(b, _note_any_fault, self.arguments, lane, slot, are_rows, values[fault])
            for index, (offset, added) in enumerate(scatters):
                if index in sums:
                    b.store(b.fadd(b.load(sums[index]), values[added]), sums[index])
                else:
                    self._scatter(offset, are_rows, values[added])
        for index, total in sums.items():
            self._scatter(scatters[index][0], are_rows, b.load(total))

    def write(self) -> None:
        if any(self.nodes[index].op in _WITH_TAILS for index in self.levels):
            steps.keep_denormals(self.b)
        self._compute(_ONCE)
        rows = self._rows_by_key()
        with emit_range(self.b, self.fields["width"], LANES) as lane:
            self._compute(_BY_QUERY, lane)
            self._over_keys(lane, rows)


def _kernel(purpose: str, text: str) -> Callable[..., None]:
    @primitive
    def body(b: Builder, arguments: RoutineArguments) -> None:
        _Lowering(b, routine_for(purpose, text), arguments).write()

    def routine(arguments: RoutineArguments) -> None:
        body(arguments)

    return routine


mask_routine, scores_routine, gradients_routine, tangents_routine, hessian_routine = (
    functools.partial(_kernel, purpose) for purpose in ("mask", "scores", "gradients", "tangents", "hessian")
)
