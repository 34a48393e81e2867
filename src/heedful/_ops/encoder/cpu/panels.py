"""A block of tokens in panels: moving it in and out, and multiplying it by weights."""

from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Matrix, Sizes, panel_rows
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.lookahead import Lookahead, prefetch_operand
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row, transpose, write_row
from heedful._cpu.simd.vectors import smaller, whole_vectors
from heedful._cpu.target import PANEL
from heedful._ops.encoder.cpu.plan import LayerJob

record(LayerJob)
_ROWS, _STEPS = 24, 384  # a piece of the weights, which serves all the panels while the next is prefetched
MOVED_COLUMNS = 256


@record
class Block(Record):
    """An array of `size` features is size x PANEL floats for each panel, one after the other."""

    first: int
    tokens: int
    panels: int
    ones: Floats
    rows: Floats  # PANEL x MOVED_COLUMNS, on their way in or out
    x: Floats
    branch: Floats
    spare: Floats
    hidden: Floats
    gate: Floats
    ahead: Annotated[Lookahead, 1]


@inline
def tokens_in(block: Block, panel: int) -> int:
    return smaller(block.tokens - panel * PANEL, PANEL)


@inline
def entry(vector: Operand, index: int, otherwise: float) -> float:
    return Floats(vector.address + index * vector.column_stride)[0] if vector.given else otherwise


@inline
def _row_address(operand: Operand, places: Operand, placed: bool, token: int) -> int:
    row = Longs(places.address + token * places.column_stride)[0] if placed and places.given else token
    return operand.address + row * operand.row_stride


@helper
def read_tokens(job: LayerJob, block: Block, target: Floats, operand: Operand, size: int, placed: bool) -> None:
    for panel in range(block.panels):
        count, token = tokens_in(block, panel), block.first + panel * PANEL
        for start in range(0, size, MOVED_COLUMNS):
            columns = smaller(size - start, MOVED_COLUMNS)
            for lane in range(count):
                address = _row_address(operand, job.places, placed, token + lane) + start * operand.column_stride
                read_row(block.rows + lane * MOVED_COLUMNS, operand, address, columns, 1.0)
            # A ragged end spills into the next panel, which is written later, or into the array's spare room.
            transpose(target + (panel * size + start) * PANEL, PANEL, block.rows, MOVED_COLUMNS, count, columns)


@helper
def write_tokens(job: LayerJob, block: Block, source: Floats, size: int, first_column: int, placed: bool) -> None:
    out = job.out
    for panel in range(block.panels):
        count, token = tokens_in(block, panel), block.first + panel * PANEL
        for start in range(0, size, MOVED_COLUMNS):
            columns = smaller(size - start, MOVED_COLUMNS)
            transpose(block.rows, MOVED_COLUMNS, source + (panel * size + start) * PANEL, PANEL, columns, count)
            for lane in range(count):
                address = (
                    _row_address(out, job.places, placed, token + lane) + (first_column + start) * out.column_stride
                )
                write_row(out, address, block.rows + lane * MOVED_COLUMNS, columns, 1.0, False)


@helper
def start_with_bias(block: Block, target: Floats, size: int, bias: Operand, first: int) -> None:
    for panel in range(block.panels):
        for feature in range(size):
            fill(target + (panel * size + feature) * PANEL, PANEL, entry(bias, first + feature, 0.0))


@helper
def add_product(
    block: Block,
    target: Floats,
    size: int,
    weight: Operand,
    first_row: int,
    first_column: int,
    source: Floats,
    steps: int,
) -> None:
    """target[i] += the sum over t < steps of weight[first_row + i, first_column + t] * source[t], for i < size."""
    corner = weight.address + first_row * weight.row_stride + first_column * weight.column_stride
    a_row, a_step, ahead = weight.row_stride // 4, weight.column_stride // 4, block.ahead
    for row in range(0, size, _ROWS):
        for step in range(0, steps, _STEPS):
            height, depth = smaller(size - row, _ROWS), smaller(steps - step, _STEPS)
            next_row, next_step = (row, step + _STEPS) if step + _STEPS < steps else (row + _ROWS, 0)
            ahead.count = 0
            following = corner + next_row * weight.row_stride + next_step * weight.column_stride
            prefetch_operand(ahead, weight, following, _ROWS, smaller(steps - next_step, _STEPS))
            a = Matrix(Floats(corner) + (row * a_row + step * a_step), a_row, a_step)
            for panel in range(block.panels):
                c, b = target + (panel * size + row) * PANEL, source + (panel * steps + step) * PANEL
                width = whole_vectors(tokens_in(block, panel))
                matmul(panel_rows(c), block.ones, a, panel_rows(b), Sizes(height, width, depth), ahead)
