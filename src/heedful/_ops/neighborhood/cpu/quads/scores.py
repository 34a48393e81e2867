"""A quad's products, and its scores."""

from typing import NamedTuple

from heedful._cpu.compiler.language import inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Rows, Sizes, row_major
from heedful._cpu.simd.functions import INFINITY, LOWEST
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import (
    Vec,
    Words,
    lane_numbers,
    load,
    maximum,
    select,
    smaller,
    splat,
    splat_word,
    store,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Tile, Workspace
from heedful._ops.neighborhood.cpu.boxes import Reach, box_of, map_of, section_size
from heedful._ops.neighborhood.cpu.job import QUAD
from heedful._ops.neighborhood.cpu.quads.scratch import Scratch


class Quad(NamedTuple):
    lane: int  # its first, in the tile
    rows: int
    first: int  # the slots that any of its queries sees
    slots: int


class _Row(NamedTuple):
    """One of a quad's. Its slots count from the quad's first."""

    scores: Floats
    biases: Floats
    first: Words  # the range that the first axis lets it see
    width: Words


@inline
def _slots_of(work: Workspace, reach: Reach, lane: int) -> tuple[int, int]:
    """The range of slots that the first axis lets this lane see."""
    box = box_of(work)
    section = section_size(box)
    first = (reach.firsts[lane] - box.first_key[0]) * section
    return first, first + reach.widths[lane] * section


@inline
def quad_at(work: Workspace, tile: Tile, reach: Reach, lane: int) -> Quad:
    rows, first = smaller(tile.count - lane, QUAD), _slots_of(work, reach, lane)[0]
    return Quad(lane, rows, first, _slots_of(work, reach, lane + rows - 1)[1] - first)


@inline
def multiply_columns(
    job: AttentionJob, work: Workspace, quad: Quad, target: Floats, rows: Floats, columns: Floats, count: int
) -> None:
    """The dot product of each of the quad's rows, among the tile's `rows`, with each of its slots."""
    width, sizes = whole_vectors(count), Sizes(quad.rows, whole_vectors(quad.slots), count)
    own, panel = row_major(rows + quad.lane * width, width), Rows(columns + quad.first, map_of(job).halo_slots)
    matmul(Rows(target, map_of(job).quad_slots), Floats(0), own, panel, sizes, work.ahead)


@inline
def weigh_rows(
    job: AttentionJob, work: Workspace, quad: Quad, target: Floats, weights: Floats, rows: Floats, width: int
) -> None:
    """Sum the slots' rows by the quad's weights, into its rows of `target`."""
    own, seen = Rows(target + quad.lane * width, width), Rows(rows + quad.first * width, width)
    sizes = Sizes(quad.rows, width, quad.slots)
    matmul(own, Floats(0), row_major(weights, map_of(job).quad_slots), seen, sizes, work.ahead)


@inline
def _row_at(job: AttentionJob, work: Workspace, scratch: Scratch, reach: Reach, quad: Quad, row: int) -> _Row:
    """A row past the quad's last sees what the last does. Its scores are junk."""
    lane = quad.lane + smaller(row, quad.rows - 1)
    first, end = _slots_of(work, reach, lane)
    scores, biases = scratch.scores + row * map_of(job).quad_slots, scratch.biases + scratch.lane_biases[lane]
    return _Row(scores, biases + quad.first, splat_word(first - quad.first), splat_word(end - first))


@inline
def _finish_vector(row: _Row, slot: int, slots: Words) -> Vec:
    hidden = splat(-INFINITY)
    bias = select(slots - row.first < row.width, load(row.biases, slot), hidden)  # unsigned, so it checks both sides
    score = select(bias == hidden, hidden, load(row.scores, slot) + bias)
    store(row.scores, slot, score)
    return score


@inline
def finish_scores(
    job: AttentionJob, work: Workspace, scratch: Scratch, reach: Reach, quad: Quad
) -> tuple[Vec, Vec, Vec, Vec]:
    """Add the biases, and hide what each row cannot see. It returns each row's largest in each lane, or LOWEST."""
    w, x = _row_at(job, work, scratch, reach, quad, 0), _row_at(job, work, scratch, reach, quad, 1)
    y, z = _row_at(job, work, scratch, reach, quad, 2), _row_at(job, work, scratch, reach, quad, 3)
    a = b = c = d = splat(LOWEST)
    for slot in range(0, quad.slots, LANES):
        slots = lane_numbers() + splat_word(slot)
        a, b = maximum(_finish_vector(w, slot, slots), a), maximum(_finish_vector(x, slot, slots), b)
        c, d = maximum(_finish_vector(y, slot, slots), c), maximum(_finish_vector(z, slot, slots), d)
    return a, b, c, d
