"""Dividing a stage's passes among threads, and the programs for one weight on its own."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import ELEMENTS_PER_WORD, PRODUCTS, RUN, weight_offset
from heedful._cpu.products.formats import INT4_RUN, Format, tables
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH, Jobs, Numbers, Operand
from heedful._cpu.runtime.kernel import Kernel, variants_of
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.layouts import ELEMENT_BYTES
from heedful._cpu.runtime.programs import Image, Program, Source, Stage
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import (
    MEASURED_COLUMNS,
    READ_TRANSPOSED,
    ROUTINE,
    CodebookJob,
    CodingJob,
    PassJob,
    RowsJob,
    StepJob,
)
from heedful._ops.transformer.cpu.passes import Manner, Pass, Plan, Sink, plan_stage
from heedful._ops.transformer.cpu.schedule import Phase, Strand
from heedful._ops.transformer.spec import PRODUCT, ROWS, Layer, Node, Weights

MANY = variants_of("heedful._ops.transformer.cpu.many", "many_tokens", PRODUCTS)
FEW = variants_of("heedful._ops.transformer.cpu.few", "few_tokens", PRODUCTS)
ROUTE = Kernel("heedful._ops.transformer.cpu.routing", "route")
PACK_WEIGHT, UNPACK_WEIGHT = (
    variants_of("heedful._ops.transformer.cpu.coding", f"{verb}_weight", ["int8"])["int8"]
    for verb in ("pack", "unpack")
)
CONVOLVE = Kernel("heedful._ops.transformer.cpu.convolve", "convolve")
LINEARIZED = Kernel("heedful._ops.transformer.cpu.linearized", "attention_linearized")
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


def rows_per_sample(samples: int, length: int, is_encoder: bool = False) -> int:
    """In the scratch arrays."""
    return length if length == 1 or (samples * length <= FEW_TOKENS and not is_encoder) else rounded_up(length)


@functools.cache
def codebook() -> CodebookJob:
    return CodebookJob(tables=Numbers((tables() + weight_offset()).astype("uint8").view("int64").ravel().tolist()))


def _step_job(fields: dict[str, Any], names: Mapping[str, str]) -> StepJob:
    renamed = {field: names[fields[field]] for field in _ARRAYS if fields.get(field) in names}
    return StepJob(**fields | renamed | ({"codebook": codebook()} if fields.get("run_bytes") == INT4_RUN else {}))


class Division(NamedTuple):
    """Of up to this many tokens among threads."""

    tokens: int
    threads: int
    product: str
    is_few: bool = False  # the weights stream past the tokens, whose bits then depend on their number
    groups: int = 0  # for experts, the tokens are pairs, in up to so many groups
    most_pairs: int = 0  # in one group
    busy_groups: int = 1  # about so many are not empty

    def of_pairs(self, experts: int, slots: int) -> "Division":
        pairs, most = self.tokens * slots, self.tokens if self.is_few else _BLOCK_PANELS * PANEL
        groups = min(experts + pairs // most, pairs)
        return self._replace(tokens=pairs, groups=groups, most_pairs=most, busy_groups=min(experts, pairs))

    @property
    def manner(self) -> Manner:
        """Threads share the products if there are too few tokens to give each a panel."""
        is_scarce = (
            self.groups < _PARTS_PER_THREAD * self.threads if self.groups else self.tokens < PANEL * self.threads
        )
        return Manner(self.product, self.is_few, self.is_few or (self.threads > 1 and is_scarce))

    def _blocks(self, sharing: int) -> dict[str, int]:
        if self.groups:
            return {"blocks": self.groups, "block_unit": 1, "panels": _BLOCK_PANELS, "most_pairs": self.most_pairs}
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
            return ceil_div(self.threads, self.busy_groups)  # a part is then some columns, and long runs read fastest
        wanted = max(_PARTS_PER_THREAD * self.threads, self.busy_groups * weights // _PART_WEIGHTS)
        return ceil_div(wanted - wanted % self.threads, self.busy_groups)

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
            steps = [_step_job(step, names) for step in each.steps]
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
    ranks: dict[Any, int] = {
        "x": 2,
        "out": 2,
        weights.weight: 2,
        weights.scales: 1,
        weights.columns: 1,
        weights.bias: 1,
    }
    given = zip(filter(None, ranks), dtypes, strict=True)
    sources = {name: any_strides(dtype, ranks[name]) for name, dtype in given}
    return Image(Program([division.stage(plan, {})], {}, division.threads), sources)


def _packed_kernels() -> list[Kernel]:
    return [UNPACK_WEIGHT, MANY["int8"], FEW["int8"]]


def _coding(form: Format, depth: int, dtype: str) -> tuple[CodingJob, dict[str, Source]]:
    """The inputs are the floats; and the values, the scales and any columns, as those of experts are."""
    job = CodingJob(rows=RUN_TIME_LENGTH, depth=depth, width=depth + -depth % RUN, parts=1, run_bytes=form.run_bytes)
    sources = {"floats": any_strides(dtype, 3), "values": any_strides("uint8", 3), "scales": any_strides("float32", 2)}
    return job, sources | ({"columns": any_strides("bfloat16", 2)} if form.has_columns else {})


@functools.lru_cache(PROGRAMS_KEPT)
def packing_image(form: Format, shape: tuple[int, int, int], dtype: str, threads: int) -> Image:
    """Its last inputs are the `nearest_entries`. The run-time length is the rows."""
    (matrices, rows, depth), (job, sources) = shape, _coding(form, shape[2], dtype)
    across, down = ceil_div(depth, MEASURED_COLUMNS), ceil_div(rows, LANES)
    stages = [
        Stage(
            PACK_WEIGHT,
            job.replace(parts=across, values=None),
            matrices * across * form.has_columns,
            _FLOPS_PER_FEATURE * rows * MEASURED_COLUMNS,
        ),
        Stage(PACK_WEIGHT, job.replace(parts=down), matrices * down, _FLOPS_PER_FEATURE * 4 * LANES * depth),
    ]
    return Image(
        Program(stages, {}, threads, upcoming=_packed_kernels),
        sources | {"codes": any_strides("uint8", 2), "errors": any_strides("int32", 2)},
    )


@functools.lru_cache(PROGRAMS_KEPT)
def unpacking_image(form: Format, rows: int, depth: int, dtype: str, threads: int) -> Image:
    """For up to this many rows. Its last input says which."""
    (job, sources), parts = _coding(form, depth, dtype), ceil_div(rows, PANEL)
    stage = Stage(
        UNPACK_WEIGHT, job.replace(parts=parts, codebook=codebook()), parts, _FLOPS_PER_FEATURE * PANEL * depth
    )
    return Image(Program([stage], {}, threads, upcoming=_packed_kernels), sources | {"chosen": any_strides("int64", 1)})
