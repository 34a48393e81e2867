"""A block of tokens in panels, and moving it in and out."""

from typing import Annotated, NamedTuple

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.products.choice import GROUP, ROTATED
from heedful._cpu.products.product import elements_per_word
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.arena import Arena, take_floats
from heedful._cpu.simd.lookahead import Lookahead
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row, transpose
from heedful._cpu.simd.vectors import larger, smaller, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import BlocksJob
from heedful._ops.transformer.cpu.tokens import Target, row_address, write_token

_MOVED_COLUMNS = 128
PIECE_ROWS = 96  # the most rows of weights that are staged at a time


class Features(NamedTuple):
    """`size` x PANEL floats for each of the block's panels, one after the other."""

    start: Floats
    size: int


@record
class Block(Record):
    first: int
    tokens: int
    panels: int
    ones: Floats
    rows: Floats  # PANEL x _MOVED_COLUMNS, on their way in or out
    factors: Floats  # a norm's weights, or a gain, in float32
    terms: Floats  # a bias, likewise
    piece: Floats  # weights that the product cannot read in place
    rotated: Floats  # one vector's lanes of a group, on their way to int8
    x: Floats
    branch: Floats
    source: Floats  # what the next product multiplies, if that is not x
    packed: Floats  # the same, in the product's words
    hidden: Floats
    packed_hidden: Floats
    gate: Floats
    cos: Floats
    sin: Floats
    ahead: Annotated[Lookahead, 1]


@inline
def take_features(arena: Arena, job: BlocksJob, size: int) -> Floats:
    """With room for a ragged end, and in int8 for padding and scales."""
    return take_floats(
        arena, (job.panels * (size + 2 * ROTATED if size < 2 * ROTATED else size) + LANES) * PANEL if size else 0
    )


@helper
def lay_out_block(job: BlocksJob, work: Block, arena: Arena, widest: int, slice_rows: int) -> None:
    work.ones, work.rows = take_floats(arena, PANEL), take_floats(arena, PANEL * _MOVED_COLUMNS)
    longest = whole_vectors(larger(widest, slice_rows))
    work.factors, work.terms = take_floats(arena, longest), take_floats(arena, longest)
    work.piece, work.rotated = take_floats(arena, PIECE_ROWS * GROUP + LANES), take_floats(arena, GROUP * LANES)
    work.x, work.hidden = take_features(arena, job, job.dim), take_features(arena, job, slice_rows)
    work.packed = take_features(arena, job, widest if elements_per_word() > 1 else 0)
    work.gate = take_features(arena, job, slice_rows if job.gate.rows else 0)


@inline
def _first_token(job: BlocksJob, index: int) -> int:
    units = (job.tokens + job.block_unit - 1) // job.block_unit
    return smaller(index * units // job.blocks * job.block_unit, job.tokens)


@helper
def select_block(job: BlocksJob, block: Block, index: int) -> None:
    block.first = _first_token(job, index)
    block.tokens = _first_token(job, index + 1) - block.first
    block.panels = (block.tokens + PANEL - 1) // PANEL
    fill(block.ones, PANEL, 1.0)


@inline
def tokens_in(block: Block, panel: int) -> int:
    return smaller(block.tokens - panel * PANEL, PANEL)


@inline
def width_of(block: Block, panel: int) -> int:
    return whole_vectors(tokens_in(block, panel))


@inline
def row_of(features: Features, panel: int, feature: int) -> Floats:
    return features.start + (panel * features.size + feature) * PANEL


@shared
def read_tokens(job: BlocksJob, block: Block, target: Features, operand: Operand) -> None:
    for panel in range(block.panels):
        count, token = tokens_in(block, panel), block.first + panel * PANEL
        for start in range(0, target.size, _MOVED_COLUMNS):
            columns = smaller(target.size - start, _MOVED_COLUMNS)
            for lane in range(count):
                address = row_address(job, operand, token + lane) + start * operand.column_stride
                read_row(block.rows + lane * _MOVED_COLUMNS, operand, address, columns, 1.0)
            # A ragged end spills into the next panel, which is written later, or into the array's spare room.
            transpose(row_of(target, panel, start), PANEL, block.rows, _MOVED_COLUMNS, count, columns)


@shared
def read_transposed(block: Block, target: Features, operand: Operand) -> None:
    """From an operand with a row for each feature."""
    for feature in range(target.size):
        for panel in range(block.panels):
            address = (
                operand.address + feature * operand.row_stride + (block.first + panel * PANEL) * operand.column_stride
            )
            read_row(row_of(target, panel, feature), operand, address, tokens_in(block, panel), 1.0)


@helper
def write_tokens(job: BlocksJob, block: Block, source: Features, out: Target, first_column: int) -> None:
    for panel in range(block.panels):
        count, token = tokens_in(block, panel), block.first + panel * PANEL
        for start in range(0, source.size, _MOVED_COLUMNS):
            columns = smaller(source.size - start, _MOVED_COLUMNS)
            transpose(block.rows, _MOVED_COLUMNS, row_of(source, panel, start), PANEL, columns, count)
            for lane in range(count):
                write_token(job, out, token + lane, first_column + start, block.rows + lane * _MOVED_COLUMNS, columns)
