"""The matrix product under every kernel: register tiles that broadcast one operand and stream the other."""

from collections.abc import Callable
from typing import Any

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.builder import Function
from heedful._cpu.compiler.language import I64, Builder, current_product, helper, inline, primitive
from heedful._cpu.compiler.library import Library, Shared
from heedful._cpu.compiler.types import leaf_types
from heedful._cpu.products.product import Product, TileArguments, product_named
from heedful._cpu.products.views import Factors, Matrix, Rows, Sizes
from heedful._cpu.simd.lookahead import PIECE_BYTES, PIECE_STEPS, Lookahead, take_pieces
from heedful._cpu.simd.memory import CACHE_LINE, Floats, Longs, address_of, emit_prefetch
from heedful._cpu.simd.vectors import smaller
from heedful._cpu.target import LANES, TARGET
from heedful._cpu.variant import current_variant

TILE_VECTORS = TARGET.shape.vectors


State = list[Any]  # the values that a loop carries in registers


def _emit_repeat(b: Builder, count: Any, state: State, body: Callable[[State], State]) -> State:
    """`for _ in range(count): state = body(state)`."""

    def connect(phis: State, values: State, block: Any) -> None:
        for phi, value in zip(phis, values, strict=True):
            phi.add_incoming(value, block)

    before, loop, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.cbranch(b.icmp_signed(">", count, I64(0)), loop, after)
    b.position_at_end(loop)
    left, *carried = phis = [b.phi(value.type) for value in (count, *state)]
    updated, left = body(carried), b.sub(left, I64(1))
    connect(phis, [count, *state], before)
    connect(phis, [left, *updated], loop)
    b.cbranch(b.icmp_signed("!=", left, I64(0)), loop, after)
    b.position_at_end(after)
    results = [b.phi(value.type) for value in state]
    connect(results, state, before)
    connect(results, updated, loop)
    return results


def _opaque(b: Builder, value: Any) -> Any:
    """The same value, with its origin hidden. LLVM would rebuild each row's address from the one before, at a
    price of one more instruction per broadcast, on the ports that the multiplications need."""
    return b.opaque(value, "r")


def _emit_tile(b: Builder, product: Product, rows: int, vectors: int, tile: TileArguments) -> None:
    """The loop over the shared axis. Tiles of full height do nearly all the work: theirs is unrolled and prefetches."""
    starts = [_opaque(b, b.gep(tile.a, [b.mul(tile.a_row_stride, I64(row))])) for row in range(rows)]
    words = product.words_per_step
    a_step, panel_step = b.mul(tile.a_step, I64(words)), b.mul(tile.panel_step, I64(words))

    def one_step(state: State) -> State:
        offset, panel, pieces, *sums = state
        product.emit_step(b, [b.gep(start, [offset]) for start in starts], panel, tile.panel_step, vectors, sums)
        return [_opaque(b, b.add(offset, a_step)), b.gep(panel, [panel_step]), pieces, *sums]

    def one_piece(state: State) -> State:
        pieces, address = state[2], b.load(state[2])
        for offset in range(0, PIECE_BYTES, PIECE_BYTES * words // PIECE_STEPS):
            if offset % CACHE_LINE == 0:
                emit_prefetch(b, b.add(address, I64(offset)))
            state = one_step(state)
        return [*state[:2], b.gep(pieces, [tile.piece_stride]), *state[3:]]

    panel, sums = product.emit_start(b, tile, rows, vectors)
    state, steps = [I64(0), panel, tile.pieces, *sums], tile.steps
    if rows == product.heights[vectors - 1]:
        state = _emit_repeat(b, b.udiv(steps, I64(PIECE_STEPS)), state, one_piece)
        steps = b.urem(steps, I64(PIECE_STEPS))
    product.emit_end(b, tile, rows, vectors, _emit_repeat(b, b.udiv(steps, I64(words)), state, one_step)[3:])


def _product() -> Product:
    return product_named(current_product())


def _tile_function(library: Library, rows: int, vectors: int) -> Function:
    """A function of its own, so that no value of the caller competes for the loop's registers."""

    def write(b: Builder) -> None:
        _emit_tile(b, _product(), rows, vectors, TileArguments(*b.function.args))
        b.ret()

    name = current_variant().symbol(f"register_tile_{rows}x{vectors}")
    return library.generated(name, ir.VOID, _TILE_PARAMETERS, write, _TILES)


def _tile_functions(library: Library) -> dict[int, Function]:
    """By rows * TILE_VECTORS + vectors."""
    shapes = [(rows, vectors) for vectors, most in enumerate(_product().heights, 1) for rows in range(1, most + 1)]
    return {rows * TILE_VECTORS + vectors: _tile_function(library, rows, vectors) for rows, vectors in shapes}


_TILE_PARAMETERS = leaf_types(tuple[Rows, Factors, Matrix, Rows, int, Longs, int])
_TILES = Shared("register_tiles", lambda library: _tile_functions(library).values(), is_optimal=True)


@primitive
def _register_tile(
    b: Builder,
    rows: int,
    vectors: int,
    c: Rows,
    factors: Factors,
    a: Matrix,
    panel: Rows,
    steps: int,
    pieces: tuple[Longs, int],
) -> None:
    """Run the tile that was generated for this many rows and vectors."""
    tiles = _tile_functions(b.module)
    done, cases = b.append_basic_block(), {shape: b.append_basic_block() for shape in tiles}
    b.switch(b.add(b.mul(rows, I64(TILE_VECTORS)), vectors), done, cases)
    for shape, tile in tiles.items():
        b.position_at_end(cases[shape])
        b.call(tile, [*c, *factors, *a, *panel, steps, *pieces])
        b.branch(done)
    b.position_at_end(done)


@primitive
def _tallest_tile(b: Builder, vectors: int) -> int:
    return b.extract_element(ir.VectorType(I64, TILE_VECTORS)(list(_product().heights)), b.sub(vectors, I64(1)))


@primitive
def _row_terms(b: Builder) -> int:
    return I64(_product().row_terms)


@helper
def multiply(c: Rows, factors: Factors, a: Matrix, b: Rows, sizes: Sizes, ahead: Lookahead) -> None:
    """Find each sum over t of a[i, t] * b[t, j], in the kernel's product, which also says how it goes into c."""
    (rows, columns, steps), column = sizes, 0
    while column < columns:
        rest = (columns - column) // LANES
        # A last tile of one vector cannot hide the latency of its additions, so split the last two evenly.
        vectors = (rest + 1) // 2 if rest == TILE_VECTORS + 1 else smaller(rest, TILE_VECTORS)
        rescale = factors.rescale + column if address_of(factors.rescale) else factors.rescale
        tallest = _tallest_tile(vectors)
        for row in range(0, rows, tallest):
            height, out = smaller(rows - row, tallest), Rows(c.start + (row * c.stride + column), c.stride)
            pieces = take_pieces(ahead, steps // PIECE_STEPS if height == tallest else 0, address_of(out.start))
            own = Factors(rescale, factors.scales + (row * _row_terms() if _row_terms() else column))
            left = Matrix(a.start + row * a.row_stride, a.row_stride, a.column_stride)
            _register_tile(height, vectors, out, own, left, Rows(b.start + column, b.stride), steps, pieces)
        column += vectors * LANES


@inline
def matmul(c: Rows, rescale: Floats, a: Matrix, b: Rows, sizes: Sizes, ahead: Lookahead) -> None:
    """c[i, j] = c[i, j] * rescale[j] + sum over t of a[i, t] * b[t, j]. In float32, a null `rescale` overwrites c."""
    multiply(c, Factors(rescale, Floats(0)), a, b, sizes, ahead)
