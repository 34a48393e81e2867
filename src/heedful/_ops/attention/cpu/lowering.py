"""Writing a routine as a kernel's Python.

Each node is computed where it is cheapest: once; for a vector of keys, and kept in a row; for a vector of queries; or
for each key and vector of queries. The source is made of node numbers and this file's own words, never of a user's.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from heedful._core.functions.language import FUNCTIONS_OF_A_FLOAT, needed_for, table_of
from heedful._cpu.simd import steps, tables, vectors
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.calling import note_fault
from heedful._ops.attention.cpu.job import BLOCK_KEYS
from heedful._ops.attention.cpu.routines import Routine, routine_for
from heedful._ops.attention.cpu.workspace import RoutineArguments

_ONCE, _BY_QUERY, _BY_KEY, _BY_PAIR = range(4)  # as bits, so that a node has those of all its operands
_LEVELS = {"head": _BY_QUERY, "query": _BY_QUERY, "key": _BY_KEY, "score": _BY_PAIR, "panel": _BY_PAIR}
_ARGUMENTS = {
    "sample": "splat_word(a.sample)",
    "head": "load_words(a.heads, lane)",
    "query": "load_words(a.queries, lane)",
    "key": "load_words(a.keys, slot)",
    "score": "load(scores, index)",
}
# Kernels flush denormals to zero. These can make one, or turn one into a number that matters. `tanh` does neither.
_WITH_TAILS = {*FUNCTIONS_OF_A_FLOAT, "pow"} - {"tanh"}
_NOTE = (
    "if not all_lanes(faults == splat(0.0)) and a.fault: note_fault(a.fault, faults, a.queries + lane, a.keys[slot])"
)
_SOURCE = """
def routine(a: RoutineArguments) -> None:
    floats = Table(a.floats, a.float_stride, a.last_float)
    integers = Table(a.integers, a.integer_stride, a.last_integer)
    t_floats, d_floats = Table(a.t_floats, a.tangent_stride, a.last_float), Table(a.d_floats, 4, a.last_float)
    scores, t_scores, d_scores, t_d_scores, results = a.scores, a.t_scores, a.d_scores, a.t_d_scores, a.results
    {once}
    for slot in range(0, a.key_count, LANES):
        {by_key}
    for lane in range(0, a.width, LANES):
        is_row = lane_numbers() + splat_word(lane) < splat_word(a.row_count)
        {by_query}
        for slot in range(a.key_count):
            index = slot * PANEL + lane
            {by_pair}
        {after_keys}
"""


class _Lowering:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.nodes, self.types = routine, routine.nodes, steps.vector_types(routine.nodes)
        self.names: dict[str, Any] = {**vars(vectors), **vars(tables), "Floats": Floats, "Longs": Longs}
        self.names |= {"LANES": LANES, "PANEL": PANEL, "RoutineArguments": RoutineArguments, "__name__": __name__}
        self.names["note_fault"] = note_fault
        self.results = [*routine.stores.values(), *(node for pair in routine.scatters for node in pair)]
        self.results += [] if routine.fault is None else [routine.fault]
        self.levels: dict[int, int] = {}
        for index in needed_for(self.nodes, self.results):
            inherited = [self.levels[operand] for operand in self.nodes[index].operands]
            self.levels[index] = functools.reduce(int.__or__, inherited, _LEVELS.get(self.nodes[index].op, _ONCE))

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        name = f"step{len(self.names)}"
        self.names[name] = function
        return f"{name}({', '.join(arguments)})"

    def expression(self, index: int) -> str:
        (op, kind, operands, detail), own = self.nodes[index], self.types[index]
        given = [f"v{operand}" for operand in operands]
        if op in _ARGUMENTS or op == "panel":
            return _ARGUMENTS.get(op, f"load({detail}, index)")
        if op in ("read", "read_tangent"):
            entries = f"read_{table_of(kind)}({table_of(kind) if op == 'read' else 't_floats'}, {given[0]})"
            return self.call(steps.step("convert", own, (vectors.Vec,)), entries) if kind == "double" else entries
        if op == "literal" and kind == "double":
            return self.call(steps.doubles_of(float(detail)))
        if op == "literal":
            self.names[f"literal{index}"] = float(detail) if kind == "float" else int(detail)
            scalar = f"literal{index}"
        elif op == "number":
            table, pointer = table_of(kind), "Floats" if kind == "float" else "Longs"
            scalar = f"{pointer}({table}.address + larger({table}.last - {detail}, 0) * {table}.stride)[0]"
        else:
            return self.call(steps.step(op, own, tuple(self.types[operand] for operand in operands)), *given)
        return f"splat({scalar})" if kind == "float" else self.call(steps.splat_integer(own), scalar)

    def at_level(self, level: int) -> Iterator[str]:
        return (f"v{index} = {self.expression(index)}" for index, own in self.levels.items() if own == level)

    def source(self) -> str:
        once, by_query, by_key, by_pair = (list(self.at_level(level)) for level in range(4))
        if any(self.nodes[index].op in _WITH_TAILS for index in self.levels):
            once.insert(0, self.call(steps.keep_denormals))
        read_by_pairs = {
            x for index, level in self.levels.items() if level == _BY_PAIR for x in self.nodes[index].operands
        }
        for index in sorted(x for x in read_by_pairs.union(self.results) if self.levels[x] == _BY_KEY):
            make, keep, spread = steps.row_steps(self.types[index], BLOCK_KEYS)
            once.append(f"row{index} = {self.call(make)}")
            by_key.append(self.call(keep, f"row{index}", "slot", f"v{index}"))
            by_pair.insert(0, f"v{index} = {self.call(spread, f'row{index}', 'slot')}")
        by_pair += [f"store({panel}, index, v{index})" for panel, index in self.routine.stores.items()]
        if self.routine.fault is not None:
            by_pair += [f"faults = select(is_row & v{self.routine.fault}, splat(1.0), splat(0.0))", _NOTE]

        after_keys = []
        scatter = "if d_floats.address: add_to_floats(d_floats, v{}, select(is_row, {}, splat(0.0)))"
        for offset, added in self.routine.scatters:
            if self.levels[offset] & _BY_KEY:
                by_pair.append(scatter.format(offset, f"v{added}"))
            else:  # every key adds to the same entries
                by_query.append(f"sum{added} = splat(0.0)")
                by_pair.append(f"sum{added} = sum{added} + v{added}")
                after_keys.append(scatter.format(offset, f"sum{added}"))
        parts = {"once": (1, once), "by_key": (2, by_key), "by_query": (2, by_query), "by_pair": (3, by_pair)}
        parts["after_keys"] = 2, after_keys
        return _SOURCE.format(
            **{name: ("\n" + "    " * depth).join(lines or ["pass"]) for name, (depth, lines) in parts.items()}
        )


def _kernel(purpose: str, text: str) -> Callable[..., None]:
    lowering = _Lowering(routine_for(purpose, text))
    exec(lowering.source(), lowering.names)
    return lowering.names["routine"]


mask_routine, scores_routine, gradients_routine, tangents_routine, hessian_routine = (
    functools.partial(_kernel, purpose) for purpose in ("mask", "scores", "gradients", "tangents", "hessian")
)
