"""A block of tokens in panels, and moving it in and out."""

from typing import Annotated, NamedTuple

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.products.choice import GROUP, RUN
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.arena import Arena, take_bytes, take_floats
from heedful._cpu.simd.lookahead import Lookahead
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row, transpose
from heedful._cpu.simd.vectors import smaller, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import RowsJob, StepJob
from heedful._ops.transformer.cpu.tokens import POINTERS, group_at, row_address, write_token

_MOVED_COLUMNS = 128
PIECE_ROWS = 96  # the most rows of weights that are staged at a time


class Features(NamedTuple):
    """`size` x PANEL floats in each of the block's frames."""

    offset: int
    size: int


@record
class Block(Record):
    expert: int
    first: int
    tokens: int
    panels: int
    frame: int  # its features. A panel's tokens share one, each in its lane
    frames: Floats
    entries: Floats
    ones: Floats
    rows: Floats  # PANEL x _MOVED_COLUMNS, on their way in or out
    terms: Floats  # a bias, or the factors of the columns
    piece: Floats  # weights that the product cannot read in place
    rotated: Floats  # one vector's lanes of a group, on their way to int8
    argument: int  # a routine's
    ahead: Annotated[Lookahead, 1]


@inline
def lay_out_block(job: RowsJob, work: Block, arena: Arena) -> None:
    work.frame, work.frames = job.frame, take_floats(arena, job.panels * job.frame * PANEL)
    work.entries, work.terms = take_floats(arena, job.entries), take_floats(arena, job.widest + RUN)
    work.ones, work.rows = take_floats(arena, PANEL), take_floats(arena, PANEL * _MOVED_COLUMNS)
    work.piece, work.rotated = take_floats(arena, PIECE_ROWS * GROUP + LANES), take_floats(arena, GROUP * LANES)
    work.argument = take_bytes(arena, 8 * (POINTERS + job.widest))


@inline
def _first_token(job: RowsJob, index: int) -> int:
    units = (job.tokens + job.block_unit - 1) // job.block_unit
    return smaller(index * units // job.blocks * job.block_unit, job.tokens)


@helper
def select_block(job: RowsJob, block: Block, index: int) -> None:
    if job.groups.given:
        block.expert, block.first, block.tokens = group_at(job, index)
    else:
        block.expert, block.first = 0, _first_token(job, index)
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
def row_of(block: Block, panel: int, feature: int) -> Floats:
    return block.frames + (panel * block.frame + feature) * PANEL


@shared
def read_tokens(job: RowsJob, block: Block, target: Features, operand: Operand) -> None:
    for panel in range(block.panels):
        count, token = tokens_in(block, panel), block.first + panel * PANEL
        for start in range(0, target.size, _MOVED_COLUMNS):
            columns = smaller(target.size - start, _MOVED_COLUMNS)
            for lane in range(count):
                address = row_address(job, operand, token + lane) + start * operand.column_stride
                read_row(block.rows + lane * _MOVED_COLUMNS, operand, address, columns, 1.0)
            transpose(row_of(block, panel, target.offset + start), PANEL, block.rows, _MOVED_COLUMNS, count, columns)


@shared
def read_transposed(block: Block, target: Features, operand: Operand) -> None:
    """From an operand with a row for each feature."""
    for feature in range(target.size):
        for panel in range(block.panels):
            address = (
                operand.address + feature * operand.row_stride + (block.first + panel * PANEL) * operand.column_stride
            )
            read_row(row_of(block, panel, target.offset + feature), operand, address, tokens_in(block, panel), 1.0)


@helper
def write_tokens(job: RowsJob, block: Block, source: Features, step: StepJob, first_column: int) -> None:
    for panel in range(block.panels):
        count, token = tokens_in(block, panel), block.first + panel * PANEL
        for start in range(0, source.size, _MOVED_COLUMNS):
            columns = smaller(source.size - start, _MOVED_COLUMNS)
            transpose(block.rows, _MOVED_COLUMNS, row_of(block, panel, source.offset + start), PANEL, columns, count)
            for lane in range(count):
                write_token(job, step, token + lane, first_column + start, block.rows + lane * _MOVED_COLUMNS, columns)
