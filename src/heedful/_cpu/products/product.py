"""A product: how one type's register tile starts, steps and ends. `matmul.py` generates the tiles from it."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import I32, I64, Builder, current_product, primitive
from heedful._cpu.products.choice import ELEMENTS_PER_WORD, UNSIGNED, instruction_for
from heedful._cpu.products.instructions import emit_smmla, multiply_add_of
from heedful._cpu.simd.vectors import FLOATS, WORDS, Vec, emit_fma, emit_load, emit_splat, emit_store
from heedful._cpu.target import LANES, TARGET

INT8_HEADER = 2  # rows before an int8 panel's words: each lane's scale, and the value at which its sums start
LANES_HEADER = (
    5  # the same for the UNSIGNED product: each lane's scale, and four rows of which one is added to its sums
)
ROW_TERMS = 3  # words that the UNSIGNED product takes for each row: a scale, an addend, and the number of such a row


class TileArguments(NamedTuple):
    """As LLVM values. Strides count words."""

    c: Any
    c_stride: Any
    rescale: Any
    scales: Any
    a: Any
    a_row_stride: Any
    a_step: Any
    panel: Any
    panel_step: Any
    steps: Any
    pieces: Any
    piece_stride: Any


def _vectors_at(b: Builder, pointer: Any, count: int, kind: ir.Type = FLOATS) -> list[Any]:
    return [emit_load(b, pointer, I64(vector * LANES), kind) for vector in range(count)]


def _is_null(b: Builder, pointer: Any) -> Any:
    return b.icmp_unsigned("==", pointer, pointer.type(None))


class Product:
    """c[i, j] = c[i, j] * rescale[j] + sum. A null `rescale` overwrites c."""

    words_per_step = 1
    row_terms = 0  # how many words of `scales` each row has. With none, they belong to the lanes

    def __init__(self, name: str) -> None:
        self.name, self.multiply_add = name, multiply_add_of(name)
        self.heights = TARGET.shape.heights

    def emit_start(self, b: Builder, tile: TileArguments, rows: int, vectors: int) -> tuple[Any, list[Any]]:
        """The panel's first words, and the first sums."""
        return tile.panel, [FLOATS(None)] * (rows * vectors)

    def emit_step(
        self, b: Builder, words: Sequence[Any], panel: Any, panel_step: Any, vectors: int, sums: list[Any]
    ) -> None:
        """`words` point to each row's next."""
        columns = _vectors_at(b, panel, vectors)
        for row, word in enumerate(words):
            element = emit_splat(b, b.load(word, align=1))
            for index, column in enumerate(columns, row * vectors):
                sums[index] = self.multiply_add(b, element, column, sums[index])

    def _places(self, b: Builder, tile: TileArguments, rows: int, vectors: int) -> list[tuple[Any, Any]]:
        starts = [b.gep(tile.c, [b.mul(tile.c_stride, I64(row))]) for row in range(rows)]
        return [(start, I64(vector * LANES)) for start in starts for vector in range(vectors)]

    def _emit_overwrite(self, b: Builder, tile: TileArguments, vectors: int, sums: list[Any]) -> list[Any]:
        return sums

    def emit_end(self, b: Builder, tile: TileArguments, rows: int, vectors: int, sums: list[Any]) -> None:
        # Adding to `c` after the loop, not before, makes a long sum a sum of short ones: less rounding error.
        places = self._places(b, tile, rows, vectors)
        overwrite, accumulate, done = (b.append_basic_block() for _ in range(3))
        b.cbranch(_is_null(b, tile.rescale), overwrite, accumulate)
        b.position_at_end(overwrite)
        for place, total in zip(places, self._emit_overwrite(b, tile, vectors, sums), strict=True):
            emit_store(b, *place, total)
        b.branch(done)
        b.position_at_end(accumulate)
        for place, total, factor in zip(places, sums, cycle(_vectors_at(b, tile.rescale, vectors)), strict=False):
            emit_store(b, *place, emit_fma(b, emit_load(b, *place), factor, total))
        b.branch(done)
        b.position_at_end(done)


class _Pairs(Product):
    """When it overwrites c, each sum is multiplied by scales[j], which its operands could not take without rounding."""

    def _emit_overwrite(self, b: Builder, tile: TileArguments, vectors: int, sums: list[Any]) -> list[Any]:
        return list(map(b.fmul, sums, cycle(_vectors_at(b, tile.scales, vectors))))


class _Quads(Product):
    """c[i, j] += sum * scales[i] * the panel's scale for lane j."""

    row_terms = 1

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if instruction_for(name) == "vpmaddubsw" and LANES == 8:  # it needs two registers more
            self.heights = 6, 5, 3

    def emit_start(self, b: Builder, tile: TileArguments, rows: int, vectors: int) -> tuple[Any, list[Any]]:
        starts = _vectors_at(b, b.gep(tile.panel, [tile.panel_step]), vectors, WORDS)
        return b.gep(tile.panel, [b.mul(tile.panel_step, I64(INT8_HEADER))]), starts * rows

    def emit_end(self, b: Builder, tile: TileArguments, rows: int, vectors: int, sums: list[Any]) -> None:
        lane_scales = _vectors_at(b, tile.panel, vectors)
        for index, place in enumerate(self._places(b, tile, rows, vectors)):
            row_scale = emit_splat(b, b.load(b.gep(tile.scales, [I64(index // vectors)])))
            scaled = b.fmul(b.sitofp(sums[index], FLOATS), lane_scales[index % vectors])
            emit_store(b, *place, emit_fma(b, scaled, row_scale, emit_load(b, *place)))


class _UnsignedQuads(_Quads):
    """When it overwrites c, each sum goes through its row's terms. Either way it gets the panel's scale for lane j."""

    row_terms = ROW_TERMS

    def emit_start(self, b: Builder, tile: TileArguments, rows: int, vectors: int) -> tuple[Any, list[Any]]:
        return b.gep(tile.panel, [b.mul(tile.panel_step, I64(LANES_HEADER))]), [WORDS(None)] * (rows * vectors)

    def emit_end(self, b: Builder, tile: TileArguments, rows: int, vectors: int, sums: list[Any]) -> None:
        places, lane_scales = self._places(b, tile, rows, vectors), _vectors_at(b, tile.panel, vectors)
        overwrite, accumulate, done = (b.append_basic_block() for _ in range(3))
        b.cbranch(_is_null(b, tile.rescale), overwrite, accumulate)
        b.position_at_end(overwrite)
        for row in range(rows):
            scale, addend, number = (b.load(b.gep(tile.scales, [I64(ROW_TERMS * row + word)])) for word in range(3))
            added = b.gep(tile.panel, [b.mul(tile.panel_step, b.zext(b.bitcast(number, I32), I64))])
            for index, lane_scale in enumerate(lane_scales, row * vectors):
                total = emit_fma(b, b.sitofp(sums[index], FLOATS), emit_splat(b, scale), emit_splat(b, addend))
                emit_store(b, *places[index], emit_fma(b, total, lane_scale, emit_load(b, added, places[index][1])))
        b.branch(done)
        b.position_at_end(accumulate)
        for index, place in enumerate(places):
            earlier = b.fmul(emit_load(b, *place), emit_load(b, tile.rescale, place[1]))
            emit_store(b, *place, emit_fma(b, b.sitofp(sums[index], FLOATS), lane_scales[index % vectors], earlier))
        b.branch(done)
        b.position_at_end(done)


class _QuadMatrices(_Quads):
    """Arm's I8MM multiplies two rows by two lanes, two words deep. A sum holds such a square until the end."""

    words_per_step = 2

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.heights = 6, 6, 6, 4

    def emit_start(self, b: Builder, tile: TileArguments, rows: int, vectors: int) -> tuple[Any, list[Any]]:
        panel = super().emit_start(b, tile, rows, vectors)[0]
        return panel, [WORDS(None)] * ((rows + rows % 2) * vectors)  # the weights have no offset to make up for

    def emit_step(
        self, b: Builder, words: Sequence[Any], panel: Any, panel_step: Any, vectors: int, sums: list[Any]
    ) -> None:
        steps = zip(*(_vectors_at(b, start, vectors) for start in (panel, b.gep(panel, [panel_step]))), strict=True)
        lanes = [b.shuffle_vector(x, y, WORDS(order)) for x, y in steps for order in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for row in range(0, len(words), 2):
            pair = ir.VectorType(I64, 2)(ir.Undefined)
            for half, word in enumerate((words[row], words[min(row + 1, len(words) - 1)])):
                pair = b.insert_element(pair, b.load(b.bitcast(word, I64.as_pointer()), align=1), I64(half))
            for index, two_lanes in enumerate(lanes, row * vectors):
                sums[index] = emit_smmla(b, pair, two_lanes, sums[index])

    def emit_end(self, b: Builder, tile: TileArguments, rows: int, vectors: int, sums: list[Any]) -> None:
        by_rows = [
            b.shuffle_vector(sums[first], sums[first + 1], WORDS([2, 3, 6, 7] if row % 2 else [0, 1, 4, 5]))
            for row in range(rows)
            for first in range(row // 2 * 2 * vectors, (row // 2 + 1) * 2 * vectors, 2)
        ]
        super().emit_end(b, tile, rows, vectors, by_rows)


def product_named(name: str) -> Product:
    if name == UNSIGNED:
        return _UnsignedQuads(name)
    if name == "int8":
        return _QuadMatrices(name) if instruction_for(name) == "smmla" else _Quads(name)
    return _Pairs(name) if name == "bfloat16" else Product(name)


@primitive
def elements_per_word(b: Builder) -> int:
    """Of the product that the kernel is compiled for, as is the one below."""
    return I64(ELEMENTS_PER_WORD[current_product()])


@primitive
def multiply_add(b: Builder, x: Vec, y: Vec, sums: Vec) -> Vec:
    """One step of the register tile. The vectors hold words, and for int8 so do the sums."""
    name = current_product()
    sums = b.bitcast(sums, WORDS if ELEMENTS_PER_WORD[name] == 4 else FLOATS)
    return b.bitcast(multiply_add_of(name)(b, x, y, sums), FLOATS)
