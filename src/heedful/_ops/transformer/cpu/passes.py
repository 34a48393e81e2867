"""A stage's phases as the steps that a kernel takes.

A *pass* is some steps. It takes whole rows once, or else a strand, a slice at a time.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import ELEMENTS_PER_WORD, GROUP, RUN
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import kernel_from
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu import job
from heedful._ops.transformer.cpu.frames import Buffer, lay_out
from heedful._ops.transformer.cpu.loops import Nest, nests_for, stored_among
from heedful._ops.transformer.cpu.schedule import Phase, Strand
from heedful._ops.transformer.spec import ENTRIES, PRODUCT, Layer, Weights

_TRANSPOSED_SLICE = 8 * GROUP  # a slice is then some columns, and memory is fastest in long runs


class Sink(NamedTuple):
    """An array that gets a node. With a `head_dim` it is a cache, and `cache_rows` says where its new rows start."""

    operand: str
    head_dim: int = 0
    cache_rows: str | None = None


class Pass(NamedTuple):
    steps: list[dict[str, Any]]  # the fields of each one's job
    units: int = 0  # none, if it takes whole rows
    slice_units: int = 1
    unit_rows: int = 0  # of its smallest product
    unit_weights: int = 0  # that are read for one unit


class Plan(NamedTuple):
    passes: list[Pass]
    frame: int  # features for each token
    entries: int  # floats that all tokens share
    widest: int  # of its values


class Manner(NamedTuple):
    product: str
    is_few: bool  # features lie along the lanes
    is_shared: bool  # threads divide the strands, and not the tokens


class _Planner:
    def __init__(self, layer: Layer, homes: Mapping[int, str], sinks: Mapping[int, list[Sink]], manner: Manner) -> None:
        self.nodes, self.homes, self.sinks, self.manner = layer.nodes, homes, sinks, manner
        self.passes: list[Pass] = []
        self.buffers: dict[int, Buffer] = {}
        self.packed: dict[tuple[int, str | None], Buffer] = {}  # by the node, and the factors of its columns
        self.entries: dict[int, int] = {}  # their offsets
        self.entries_size = self.clock = 0
        self.readers: dict[int, set[int]] = defaultdict(set)  # within the stage
        self.strand: Strand | None = None

    def _unit(self, index: int) -> int:
        return self.nodes[index].size // (self.strand.units if self.strand else 1)

    def _made(self, index: int) -> Buffer:
        is_slice = self.strand is not None and self.readers[index].issubset((*self.strand.nodes, *self.strand.feeds))
        size = self._unit(index) * self.passes[-1].slice_units if is_slice else self.nodes[index].size
        self.buffers[index] = Buffer(size, is_slice)
        return self.buffers[index]

    def _use(self, *buffers: Buffer) -> None:
        self.clock += 1
        for buffer in set(buffers):
            buffer.uses.append(self.clock)

    def _step(self, kind: int, size: int, **fields: Any) -> None:
        self._use(*(value for value in fields.values() if isinstance(value, Buffer)))
        self.passes[-1].steps.append({"kind": kind, "size": size, **fields})

    def _read(self, index: int) -> None:
        """Unless it is at hand."""
        node = self.nodes[index]
        if index in self.buffers or index in self.entries:
            return
        if node.op == ENTRIES:
            self._step(job.READ_ENTRIES, node.size, operand=node.detail, target=self.entries_size)
            self.entries[index] = self.entries_size
            self.entries_size += ceil_div(node.size, LANES) * LANES
        else:
            self._step(job.READ, node.size, operand=self.homes[index], target=self._made(index))

    def _write(self, index: int) -> None:
        for sink in self.sinks.get(index, ()):
            self._step(job.WRITE, self._unit(index), source=self.buffers[index], **sink._asdict())

    def _streams(self, index: int) -> bool:
        """For a few tokens, the quick products take only dense weights in whole vectors."""
        weights, product = self.nodes[index].detail, self.manner.product
        if product == "int8":
            return weights.run_bytes > 0
        if weights.is_transposed:
            return weights.is_dense and weights.depth % 4 == 0 and self._unit(index) % LANES == 0
        fills_words = weights.depth % (LANES * ELEMENTS_PER_WORD[product]) == 0
        is_stored_so = product != "bfloat16" or weights.dtype == "bfloat16"
        return weights.is_dense and fills_words and is_stored_so

    def _input_of(self, product: int) -> Buffer:
        """As the product reads it."""
        (index,), weights = self.nodes[product].operands, self.nodes[product].detail
        self._read(index)
        per_word, source = ELEMENTS_PER_WORD[self.manner.product], self.buffers[index]
        if per_word == 1 or (per_word == 4 and not weights.run_bytes):
            return source
        if self.manner.is_few and (weights.is_transposed or not self._streams(product)):
            return source
        if (key := (index, weights.columns)) not in self.packed:
            features = min(source.size, GROUP) if self.strand else source.size
            words = ceil_div(features, RUN) * RUN // per_word + 2 * ceil_div(features, GROUP)  # with scales
            self.packed[key] = Buffer(words, self.strand is not None)
            self._step(job.PACK, self._unit(index), source=source, target=self.packed[key], columns=weights.columns)
        return self.packed[key]

    def _multiply(self, kind: int, index: int, size: int, **fields: Any) -> None:
        weights = self.nodes[index].detail._asdict()
        self._step(kind, size, **{name: weights[name] for name in weights if name in job.StepJob.fields} | fields)

    def _project(self, index: int, source: Buffer) -> None:
        kind = job.PROJECT_ROW_BY_ROW if self.manner.is_few and not self._streams(index) else job.PROJECT
        self._multiply(kind, index, self._unit(index), source=source, target=self._made(index))
        self._write(index)

    def _nests(self, index: int, in_memory: set[int]) -> list[Nest]:
        nests = nests_for(self.nodes, index, in_memory, self.strand.units if self.strand else 1)
        reads = [(nest.accesses[0], read) for nest in nests for read in nest.accesses[1:] if read.node in self.buffers]
        out_of_step = {read.node for written, read in reads if read[1:] != written[1:]}
        self._made(index).may_overwrite = [self.buffers[read.node] for _, read in reads if read.node not in out_of_step]
        self._use(self.buffers[index], *(self.buffers[read.node] for _, read in reads))
        return nests

    def _routine(self, members: Sequence[int]) -> None:
        if not members:
            return
        wanted = {index for index in members if index in self.sinks or not self.readers[index].issubset(members)}
        stored = stored_among(self.nodes, members, wanted)
        in_memory = {*stored, *self.buffers, *self.entries}
        slots: dict[tuple[int, int], int] = {}  # it gets a pointer for each node and shift, so its text has no places

        def with_slots(nest: Nest) -> tuple[Any, ...]:
            return *nest[:3], [
                (slots.setdefault((node, shift), len(slots)), node in self.entries, start, shift, strides)
                for node, start, shift, strides in nest.accesses
            ]

        text = repr([with_slots(nest) for index in stored for nest in self._nests(index, in_memory)])
        routine = kernel_from(f"{__package__}.routines", "on_rows" if self.manner.is_few else "on_panels", text)
        self._step(job.ROUTINE, len(slots), routine=routine, places=list(slots))
        for index in stored:
            self._write(index)

    def _read_sources(self, members: Sequence[int]) -> None:
        for source in (source for index in members for source in self.nodes[index].sources()):
            if source not in members:
                self._read(source)

    def _whole_rows(self, prologue: Sequence[int]) -> None:
        self.passes.append(Pass([]))
        for are_products, run in itertools.groupby(prologue, lambda index: self.nodes[index].op == PRODUCT):
            if are_products:
                for index in run:
                    self._project(index, self._input_of(index))
            else:
                self._read_sources(members := list(run))
                self._routine(members)

    def _prepare(self, strand: Strand) -> dict[int, Buffer]:
        """The steps that a strand needs before it. It returns each product's input."""
        inputs = {index: self._input_of(index) for index in strand.nodes if self.nodes[index].op == PRODUCT}
        self._read_sources(strand.nodes)
        for index in strand.feeds:  # its sums start at its bias
            self._multiply(job.PROJECT, index, self.nodes[index].size, target=self._made(index), depth=0)
        return inputs

    def _slices(self, strand: Strand, inputs: dict[int, Buffer]) -> None:
        weights: list[Weights] = [self.nodes[index].detail for index in (*inputs, *strand.feeds)]
        rows = [self.nodes[index].size // strand.units for index in inputs]
        most_rows = _TRANSPOSED_SLICE if self.manner.is_few and weights[0].is_transposed else GROUP
        slice_units = min(max(most_rows // max(rows), 1), strand.units)
        unit_weights = sum(each.rows * each.depth for each in weights) // strand.units
        self.passes.append(Pass([], strand.units, slice_units, min(rows), unit_weights))
        self.strand, start = strand, self.clock + 1
        for index, source in inputs.items():
            self._project(index, source)
        self._routine([index for index in strand.nodes if index not in inputs])
        for index in strand.feeds:
            unit = self._unit(strand.nodes[-1])
            self._multiply(job.ADD_PRODUCT, index, unit, source=self._input_of(index), target=self.buffers[index])
        self.strand = None
        self._keep_for_all_slices(start)

    def _keep_for_all_slices(self, start: int) -> None:
        """A whole row must last through the pass. If threads share the pass, one may come back to it for more."""
        is_shared = self.manner.is_shared
        for buffer in (*self.buffers.values(), *self.packed.values()):
            if buffer.uses[-1] >= start and not buffer.is_slice:
                buffer.kept += start, sys.maxsize if is_shared else self.clock
            if buffer.uses[0] >= start:
                buffer.may_overwrite = [
                    other
                    for other in buffer.may_overwrite
                    if other.is_slice == buffer.is_slice
                    and (other.is_slice or (not is_shared and sum(time >= start for time in other.uses) == 1))
                ]

    def _place(self, node: int, shift: int) -> tuple[int, int, int]:
        if node in self.entries:
            return True, self.entries[node], shift
        return False, self.buffers[node].offset, 0 if self.buffers[node].is_slice else shift

    def _settle(self, step: dict[str, Any]) -> None:
        """Put offsets in the place of its buffers."""
        sliced = "target" if step["kind"] in (job.PROJECT, job.PROJECT_ROW_BY_ROW) else "source"
        if isinstance(step.get(sliced), Buffer) and not step[sliced].is_slice:
            step[f"{sliced}_shift"] = step["size"]
        step |= {name: value.offset for name, value in step.items() if isinstance(value, Buffer)}
        if "places" in step:
            step["places"] = Numbers(word for slot in step["places"] for word in self._place(*slot))

    def plan(self, phases: Sequence[Phase]) -> Plan:
        for index in (index for phase in phases for index in phase.nodes()):
            for source in self.nodes[index].sources():
                self.readers[source].add(index)
        for prologue, strands in phases:
            self._whole_rows(prologue)
            for strand, inputs in [(strand, self._prepare(strand)) for strand in strands]:
                self._slices(strand, inputs)
            self.passes.append(Pass([]))
            for index in (index for strand in strands for index in strand.feeds):
                self._write(index)
        buffers = [*self.buffers.values(), *self.packed.values()]
        frame = lay_out(buffers, LANES, RUN) if self.manner.is_few else lay_out(buffers, 0, LANES)
        for step in (step for each in self.passes for step in each.steps):
            self._settle(step)
        passes = [each for each in self.passes if each.steps]
        return Plan(passes, frame, self.entries_size, max(buffer.size for buffer in buffers))


def plan_stage(
    layer: Layer, phases: Sequence[Phase], homes: Mapping[int, str], sinks: Mapping[int, list[Sink]], manner: Manner
) -> Plan:
    """`homes` are the arrays that hold the nodes which it does not compute itself."""
    return _Planner(layer, homes, sinks, manner).plan(phases)
