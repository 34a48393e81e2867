"""The stages of a layer's kernels: their jobs, and how their work is divided."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import ELEMENTS_PER_WORD, GROUP, PRODUCTS
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH
from heedful._cpu.runtime.kernel import Kernel, variants_of
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.layouts import ELEMENT_BYTES
from heedful._cpu.runtime.programs import Image, Program, Source, Stage
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import FinishJob, JoinJob, NormJob, ProjectJob, WeightsJob
from heedful._ops.transformer.spec import IDENTITY, Half, LayerSpec, Norm, Weights

PROJECT = variants_of("heedful._ops.transformer.cpu.project", "project_block", PRODUCTS)
FINISH = variants_of("heedful._ops.transformer.cpu.finish", "finish_block", PRODUCTS)
PROJECT_FEW = variants_of("heedful._ops.transformer.cpu.few", "project_few", PRODUCTS)
CONVOLVE = Kernel("heedful._ops.transformer.cpu.convolve", "convolve")
WRITE_GATES = Kernel("heedful._ops.transformer.cpu.gates", "write_gates")
OUTPUT_GATE = Kernel("heedful._ops.transformer.cpu.gates", "output_gate")
FEW_TOKENS = 16  # with more, the tiled product is faster
_BLOCK_PANELS = ceil_div(192, PANEL)  # each block reads all the weights once, and should itself stay in the cache
_ROW_UNIT = 24  # a multiple of most register tiles' heights
_PARTS_PER_THREAD = 2
_PART_WEIGHTS = 1 << 19  # with few tokens, a large layer has more parts, so that a slow thread holds up no other
_FLOPS_PER_READ = 16  # a weight that comes from memory takes about as long


def rounded_up(count: int) -> int:
    """To three leading bits, or a whole vector. Plans see only this, so that few of them serve all sizes."""
    return count + -count % max(1 << count.bit_length() >> 3, LANES)


def _named(record: Any, prefix: str) -> dict[str, Any]:
    """Its fields, with a layer's prefix on the names of arrays."""
    return {field: prefix + value if isinstance(value, str) else value for field, value in record._asdict().items()}


_NO_NORM, _NO_WEIGHTS = NormJob(**Norm()._asdict()), WeightsJob(**Weights()._asdict(), target=None, cache_rows=None)


def norm_job(norm: Norm, prefix: str) -> NormJob:
    return NormJob(**_named(norm, prefix)) if norm.kind else _NO_NORM


def weights_job(weights: Weights, prefix: str, target: str | None = None, cache_rows: str | None = None) -> WeightsJob:
    return WeightsJob(**_named(weights, prefix), target=target, cache_rows=cache_rows) if weights.rows else _NO_WEIGHTS


def join_job(half: Half, prefix: str) -> JoinJob:
    gain = half.gain and prefix + half.gain
    return JoinJob(of_branch=norm_job(half.of_branch, prefix), gain=gain, after=norm_job(half.after, prefix))


_PROJECT_DEFAULTS = {
    **dict.fromkeys(("norm", "q_norm", "k_norm"), _NO_NORM),
    **dict.fromkeys(("branch", "joined", "cos", "sin")),
    "join": JoinJob(of_branch=_NO_NORM, gain=None, after=_NO_NORM),
    "gate": _NO_WEIGHTS,
    "activation": IDENTITY,
    "x_is_transposed": False,
    "rotary_dim": 0,
}


def _fills_vectors(job: ProjectJob) -> bool:
    """`project_few` takes only dense weights, and features in whole vectors."""
    fields = job.contents
    linears = [fields[name].contents for name in ("first", "second", "third", "gate")]
    sizes = [fields["dim"] / 2, fields["rotary_dim"] / 2, 0 if fields["head_dim"] == 1 else fields["head_dim"]]
    sizes += [linear["rows"] for linear in linears if linear["is_transposed"]]
    is_dense = all(linear["is_dense"] for linear in linears) and not fields["x_is_transposed"]
    return is_dense and all(size % LANES == 0 for size in sizes)


class Division(NamedTuple):
    """Of up to this many tokens among threads."""

    tokens: int
    threads: int
    product: str
    is_few: bool = False  # the weights stream past the tokens, whose bits then depend on their number

    @property
    def is_by_rows(self) -> bool:
        """There are too few tokens to give each thread a panel."""
        return self.is_few or (self.threads > 1 and self.tokens < PANEL * self.threads)

    def _blocks(self) -> dict[str, int]:
        panels = ceil_div(self.tokens, PANEL)
        sharing = 1 if self.is_by_rows else self.threads
        blocks = ceil_div(panels, sharing * _BLOCK_PANELS) * sharing
        # A narrower register tile is slower, so blocks are whole panels unless that would leave threads uneven.
        unit = PANEL if panels >= 4 * self.threads * _BLOCK_PANELS else LANES
        most_tokens = ceil_div(ceil_div(self.tokens, unit), blocks) * unit
        return {"tokens": RUN_TIME_LENGTH, "blocks": blocks, "block_unit": unit, "panels": ceil_div(most_tokens, PANEL)}

    def _item_flops(self, blocks: int, weights: int) -> float:
        return 2 * weights * ceil_div(self.tokens, blocks) / ELEMENTS_PER_WORD[self.product]

    def project(self, x: str, dim: int, linears: Sequence[WeightsJob], head_dim: int = 1, **fields: Any) -> Stage:
        """With a `head_dim`, no head is cut in two."""
        blocks, rows = self._blocks(), sum(linear.contents["rows"] for linear in linears)
        wanted_parts = ceil_div(_PARTS_PER_THREAD * self.threads, blocks["blocks"]) if self.is_by_rows else 1
        unit = _ROW_UNIT if head_dim == 1 else head_dim
        part_rows = max(ceil_div(rows, wanted_parts * unit), 1) * unit
        parts, (first, second, third) = max(ceil_div(rows, part_rows), 1), [*linears, *[_NO_WEIGHTS] * 3][:3]
        job = ProjectJob(
            **_PROJECT_DEFAULTS | blocks | fields,
            x=x,
            dim=dim,
            first=first,
            second=second,
            third=third,
            parts=parts,
            part_rows=part_rows,
            slice_rows=head_dim if first.contents["spacing"] > 1 else max(GROUP // head_dim, 1) * head_dim,
            head_dim=head_dim,
        )
        if self.is_few and _fills_vectors(job):
            return self._streaming(job, rows)
        flops = self._item_flops(blocks["blocks"], dim * part_rows)
        return Stage(PROJECT[self.product], job, blocks["blocks"] * parts, flops)

    def _streaming(self, job: ProjectJob, rows: int) -> Stage:
        dim, head_dim, first = (job.contents[name] for name in ("dim", "head_dim", "first"))
        unit = LANES if head_dim == 1 else head_dim
        if first.contents["is_transposed"]:  # a part is some columns, and memory is fastest in long runs
            wanted_parts, most_rows = self.threads, 8 * GROUP
        else:
            wanted_parts, most_rows = max(_PARTS_PER_THREAD * self.threads, rows * dim // _PART_WEIGHTS), GROUP
        most_rows = head_dim if first.contents["spacing"] > 1 else most_rows
        part_rows = max(ceil_div(rows, (wanted_parts - wanted_parts % self.threads) * unit), 1) * unit
        parts, slice_rows = max(ceil_div(rows, part_rows), 1), min(max(most_rows // unit, 1) * unit, part_rows)
        job = job.replace(parts=parts, part_rows=part_rows, slice_rows=slice_rows)
        return Stage(PROJECT_FEW[self.product], job, parts, dim * part_rows * max(2 * self.tokens, _FLOPS_PER_READ))

    def finish(self, layer: LayerSpec, prefix: str, x: str, attended: str, out: str) -> Stage:
        blocks, (dim, heads, _, head_dim, hidden) = self._blocks(), layer.sizes
        weights = {"o": layer.qkvo[3], "up": layer.up, "gate": layer.gate, "down": layer.down}
        job = FinishJob(
            **blocks,
            **{name: weights_job(each, prefix) for name, each in weights.items()},
            x=x,
            attended=attended,
            out=out,
            dim=dim,
            inner=heads * head_dim,
            first_join=join_job(layer.halves[0], prefix),
            norm=norm_job(layer.halves[1].before, prefix),
            activation=layer.activation,
            second_join=join_job(layer.halves[1], prefix),
        )
        flops = self._item_flops(blocks["blocks"], dim * (heads * head_dim + 2 * hidden))
        return Stage(FINISH[self.product], job, blocks["blocks"], flops)


def any_strides(dtype: str, rank: int) -> Source:
    """An input whose every stride is taken at run time, in elements. One that broadcasts must be given as zero."""
    return Source(dtype, rank, tuple(range(rank)), ELEMENT_BYTES[dtype])


@functools.lru_cache(PROGRAMS_KEPT)
def linear_image(
    division: Division, dim: int, weights: Weights, x_is_transposed: bool, dtypes: tuple[str, ...]
) -> Image:
    """Its inputs are x, out, and the arrays that `weights` names. `dtypes` are theirs."""
    ranks = {"x": 2, "out": 2} | {
        name: 1 + (name == weights.weight) for name in (weights.weight, weights.scales, weights.bias) if name
    }
    stage = division.project("x", dim, [weights_job(weights, "", "out")], x_is_transposed=x_is_transposed)
    sources = {name: any_strides(dtype, rank) for (name, rank), dtype in zip(ranks.items(), dtypes, strict=True)}
    return Image(Program([stage], {}, division.threads), sources)
