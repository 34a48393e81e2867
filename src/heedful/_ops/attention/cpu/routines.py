"""A *routine* is a user's function, or a derivative of it, as a small kernel that the large ones call for each tile.

Only the routine is compiled for a new function. This file says what each computes, from and into which panels.
"""

import math
from typing import NamedTuple

from heedful._core.functions.derivatives import Extension
from heedful._core.functions.faults import add_fault
from heedful._core.functions.language import FLOAT_KINDS, Node, needed_for, parse
from heedful._core.functions.symbols import Symbol
from heedful._ops.attention.cpu.job import FAULTY


class Routine(NamedTuple):
    nodes: list[Node]  # beside the language's own, they may be a `literal`, a `panel` or a `read_tangent`
    stores: dict[str, int]  # the node that goes into each of these panels
    scatters: list[tuple[int, int]]  # the nodes of an offset, and of what is added to the table's gradient there
    fault: int | None = None  # the node that tells whether a visible pair has a fault


class _Writer(Extension):
    def __init__(self, text: str) -> None:
        super().__init__(parse(text))
        self.result, used = self.at(len(self.nodes) - 1), needed_for(self.nodes, [len(self.nodes) - 1])
        self.score = next((index for index, node in enumerate(self.nodes) if node.op == "score"), -1)
        self.reads = [
            index for index in used if self.nodes[index].op == "read" and self.nodes[index].kind in FLOAT_KINDS
        ]

    def panel(self, name: str) -> Symbol:
        return self.symbol(self.recorder.add("panel", "float32", detail=name))

    def offset_of(self, read: int) -> int:
        return self.nodes[read].operands[0]

    def input_tangents(self) -> dict[int, Symbol]:
        tangents = {self.score: self.panel("t_scores")}
        for read in self.reads:
            tangent = self.symbol(self.recorder.add("read_tangent", "float32", self.at(self.offset_of(read)).value))
            tangents[read] = self.cast(tangent, self.at(read).dtype_name)
        return tangents

    def fault(self) -> Symbol | None:
        node = add_fault(self.nodes, self.result.value.node)
        return None if node is None else self.at(node)

    def gradients(self, upstream: Symbol) -> list[Symbol]:
        """Of the score, and then of each read."""
        seeds = [{x: self.cast(1.0, self.at(x).dtype_name)} for x in (self.score, *self.reads)]
        return [upstream * self.tangent(self.result, seed) for seed in seeds]

    def routine(self, stores: dict[str, Symbol], added: list[Symbol] | None = None) -> Routine:
        scatters = [(self.offset_of(read), x.value.node) for read, x in zip(self.reads, added or [], strict=False)]
        return Routine(self.nodes, {name: x.value.node for name, x in stores.items()}, scatters)


def _mask(w: _Writer) -> Routine:
    verdict, fault = w.cast(w.result, "float32"), w.fault()
    return w.routine({"results": verdict if fault is None else w.where(fault, FAULTY, verdict)})


def _scores(w: _Writer) -> Routine:
    is_hidden, fault = w.at(w.score) == -math.inf, w.fault()
    routine = w.routine({"results": w.where(is_hidden, -math.inf, w.result)})
    return routine if fault is None else routine._replace(fault=(fault & ~is_hidden).value.node)


def _gradients(w: _Writer) -> Routine:
    upstream = w.panel("d_scores")
    d_score, *d_reads = [w.where(upstream == 0, 0.0, x) for x in w.gradients(upstream)]
    return w.routine({"d_scores": d_score}, d_reads)


def _tangents(w: _Writer) -> Routine:
    return w.routine({"results": w.tangent(w.result, w.input_tangents())})


def _hessian(w: _Writer) -> Routine:
    upstream, upstream_tangent = w.panel("d_scores"), w.panel("t_d_scores")
    gradients, is_hidden = w.gradients(upstream), (upstream == 0) & (upstream_tangent == 0)
    seeds = {upstream.value.node: upstream_tangent, **w.input_tangents()}
    t_d_score, *t_d_reads = [w.where(is_hidden, 0.0, w.tangent(x, seeds)) for x in gradients]
    return w.routine({"d_scores": w.where(is_hidden, 0.0, gradients[0]), "t_d_scores": t_d_score}, t_d_reads)


_PURPOSES = {"mask": _mask, "scores": _scores, "gradients": _gradients, "tangents": _tangents, "hessian": _hessian}


def routine_for(purpose: str, text: str) -> Routine:
    return _PURPOSES[purpose](_Writer(text))
