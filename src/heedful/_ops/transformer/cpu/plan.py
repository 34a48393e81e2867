"""Dividing a stage's passes among threads, and the program of a linear layer on its own."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import ELEMENTS_PER_WORD, PRODUCTS
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH, Jobs, Numbers, Operand
from heedful._cpu.runtime.kernel import Kernel, variants_of
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.layouts import ELEMENT_BYTES
from heedful._cpu.runtime.programs import Image, Program, Source, Stage
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import READ_TRANSPOSED, ROUTINE, PassJob, RowsJob, StepJob
from heedful._ops.transformer.cpu.passes import Manner, Pass, Plan, Sink, plan_stage
from heedful._ops.transformer.cpu.schedule import Phase, Strand
from heedful._ops.transformer.spec import PRODUCT, ROWS, Layer, Node, Weights

MANY = variants_of("heedful._ops.transformer.cpu.many", "many_tokens", PRODUCTS)
FEW = variants_of("heedful._ops.transformer.cpu.few", "few_tokens", PRODUCTS)
CONVOLVE = Kernel("heedful._ops.transformer.cpu.convolve", "convolve")
FEW_TOKENS = 16  # with more, the tiled product is faster
_BLOCK_PANELS = ceil_div(192, PANEL)  # each block reads all the weights once, and should itself stay in the cache
_ROW_UNIT = 24  # a multiple of most register tiles' heights
_PARTS_PER_THREAD = 2
_PART_WEIGHTS = 1 << 19  # with few tokens, a large layer has more parts, so that a slow thread holds up no other
_FLOPS_PER_READ = 16  # a weight that comes from memory takes about as long
_FLOPS_PER_FEATURE = 50  # that is moved and worked on
_ARRAYS = [name for name, kind in StepJob.fields.items() if kind is Operand]


def rounded_up(count: int) -> int:
    """To three leading bits, or a whole vector. Plans see only this, so that few of them serve all sizes."""
    return count + -count % max(1 << count.bit_length() >> 3, LANES)


class Division(NamedTuple):
    """Of up to this many tokens among threads."""

    tokens: int
    threads: int
    product: str
    is_few: bool = False  # the weights stream past the tokens, whose bits then depend on their number

    @property
    def manner(self) -> Manner:
        """Threads share the products if there are too few tokens to give each a panel."""
        return Manner(
            self.product, self.is_few, self.is_few or (self.threads > 1 and self.tokens < PANEL * self.threads)
        )

    def _blocks(self, sharing: int) -> dict[str, int]:
        panels = ceil_div(self.tokens, PANEL)
        blocks = ceil_div(panels, sharing * _BLOCK_PANELS) * sharing
        # A narrower register tile is slower, so blocks are whole panels unless that would leave threads uneven.
        unit = PANEL if panels >= 4 * self.threads * _BLOCK_PANELS else LANES
        most_tokens = ceil_div(ceil_div(self.tokens, unit), blocks) * unit
        return {"blocks": blocks, "block_unit": unit, "panels": ceil_div(most_tokens, PANEL)}

    def _parts(self, plan: Plan, blocks: int, weights: int) -> int:
        if not self.is_few:
            return ceil_div(_PARTS_PER_THREAD * self.threads, blocks)
        if any(step.get("is_transposed") for each in plan.passes for step in each.steps):
            return self.threads  # a part is then some columns, and memory is fastest in long runs
        wanted = max(_PARTS_PER_THREAD * self.threads, weights // _PART_WEIGHTS)
        return wanted - wanted % self.threads

    def _bounds(self, each: Pass, before: int, share: float, parts: int) -> Numbers:
        """Every part has its `share` of the stage's weights, of which `before` are in earlier passes."""
        rows = LANES if self.is_few else _ROW_UNIT
        grain = 1 if each.unit_rows >= rows else math.lcm(rows, each.unit_rows) // each.unit_rows
        starts = (round((part * share - before) / each.unit_weights / grain) * grain for part in range(1, parts))
        return Numbers((0, *(min(max(start, 0), each.units) for start in starts), each.units))

    def stage(self, plan: Plan, names: Mapping[str, str]) -> Stage:
        """`names` has those of the plan's arrays that the program calls otherwise."""
        weights = sum(each.units * each.unit_weights for each in plan.passes)
        is_shared = self.manner.is_shared and weights > 0
        blocks = self._blocks(1 if is_shared or self.is_few else self.threads)
        parts, passes, before = self._parts(plan, blocks["blocks"], weights) if is_shared else 1, [], 0
        for each in plan.passes:
            steps = [
                StepJob(**step | {x: names[step[x]] for x in _ARRAYS if step.get(x) in names}) for step in each.steps
            ]
            bounds = self._bounds(each, before, weights / parts, parts) if each.units else Numbers()
            sizes = {"step_count": len(steps), "slice_units": each.slice_units}
            passes.append(PassJob(steps=Jobs(steps), bounds=bounds, is_whole=not each.units, **sizes))
            before += each.units * each.unit_weights
        pointers = [step["size"] for each in plan.passes for step in each.steps if step["kind"] == ROUTINE]
        memory = {"frame": plan.frame, "entries": plan.entries, "widest": max(plan.widest, *pointers, 1)}
        job = RowsJob(
            tokens=RUN_TIME_LENGTH, parts=parts, passes=Jobs(passes), pass_count=len(passes), **blocks, **memory
        )
        tokens = ceil_div(self.tokens, blocks["blocks"])
        per_weight = max(2 * tokens, _FLOPS_PER_READ) if self.is_few else 2 * tokens / ELEMENTS_PER_WORD[self.product]
        flops = per_weight * weights / parts + _FLOPS_PER_FEATURE * tokens * plan.widest * (not weights)
        return Stage((FEW if self.is_few else MANY)[self.product], job, blocks["blocks"] * parts, flops)


def any_strides(dtype: str, rank: int) -> Source:
    """An input whose every stride is taken at run time, in elements. One that broadcasts must be given as zero."""
    return Source(dtype, rank, tuple(range(rank)), ELEMENT_BYTES[dtype])


@functools.lru_cache(PROGRAMS_KEPT)
def linear_image(division: Division, weights: Weights, x_is_transposed: bool, dtypes: tuple[str, ...]) -> Image:
    """Its inputs are x, out, and the arrays that `weights` names. `dtypes` are theirs."""
    layer = Layer([Node(ROWS, weights.depth, (), "x"), Node(PRODUCT, weights.rows, (0,), weights)], [1])
    units = weights.rows // LANES if weights.rows % LANES == 0 else weights.rows
    plan = plan_stage(layer, [Phase([], [Strand([1], units, [])])], {0: "x"}, {1: [Sink("out")]}, division.manner)
    if x_is_transposed:
        plan.passes[0].steps[0]["kind"] = READ_TRANSPOSED
    ranks: dict[Any, int] = {"x": 2, "out": 2, weights.weight: 2, weights.scales: 1, weights.bias: 1}
    given = zip(filter(None, ranks), dtypes, strict=True)
    sources = {name: any_strides(dtype, ranks[name]) for name, dtype in given}
    return Image(Program([division.stage(plan, {})], {}, division.threads), sources)
