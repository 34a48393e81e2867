"""The matrix product under every kernel: register tiles that broadcast one operand and stream the other."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

from llvmlite import ir

from heedful._cpu.compiler.language import I64, Builder, helper, primitive
from heedful._cpu.products.views import Matrix, Rows, Sizes
from heedful._cpu.simd.lookahead import PIECE_BYTES, PIECE_STEPS, Lookahead, take_pieces
from heedful._cpu.simd.memory import CACHE_LINE, Floats, Longs, address_of, emit_prefetch
from heedful._cpu.simd.vectors import FLOATS, emit_fma, emit_load, emit_splat, emit_store, smaller
from heedful._cpu.target import LANES, TARGET

_HEIGHTS, TILE_VECTORS = TARGET.shape.heights, TARGET.shape.vectors


State = list[Any]  # the values that a loop carries in registers


def _emit_repeat(b: Builder, count: Any, state: State, body: Callable[[State], State]) -> State:
    """`for _ in range(count): state = body(state)`."""

    def connect(phis: State, values: State, block: ir.Block) -> None:
        for phi, value in zip(phis, values, strict=True):
            phi.add_incoming(value, block)

    before, loop, after = b.block, b.append_basic_block("loop"), b.append_basic_block("after")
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
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def _emit_sums(b: Builder, rows: int, vectors: int, arguments: Sequence[Any]) -> State:
    """The loop over the shared axis. Tiles of full height do nearly all the work: theirs is unrolled and prefetches."""
    a, a_row, a_step, panel, panel_step, steps, pieces, piece_stride = arguments
    starts = [_opaque(b, b.gep(a, [b.mul(a_row, I64(row))])) for row in range(rows)]

    def one_step(state: State) -> State:
        offset, panel, pieces, *sums = state
        columns = [emit_load(b, panel, I64(vector * LANES)) for vector in range(vectors)]
        for row, start in enumerate(starts):
            element = emit_splat(b, b.load(b.gep(start, [offset]), align=1))
            for index, column in enumerate(columns, row * vectors):
                sums[index] = emit_fma(b, element, column, sums[index])
        return [_opaque(b, b.add(offset, a_step)), b.gep(panel, [panel_step]), pieces, *sums]

    def one_piece(state: State) -> State:
        pieces, address = state[2], b.load(state[2])
        for offset in range(0, PIECE_BYTES, PIECE_BYTES // PIECE_STEPS):
            if offset % CACHE_LINE == 0:
                emit_prefetch(b, b.add(address, I64(offset)))
            state = one_step(state)
        return [*state[:2], b.gep(pieces, [piece_stride]), *state[3:]]

    state = [I64(0), panel, pieces, *[FLOATS(None)] * (rows * vectors)]
    if rows == _HEIGHTS[vectors - 1]:
        state = _emit_repeat(b, b.udiv(steps, I64(PIECE_STEPS)), state, one_piece)
        steps = b.urem(steps, I64(PIECE_STEPS))
    return _emit_repeat(b, steps, state, one_step)[3:]


def _emit_results(b: Builder, sums: State, vectors: int, c: Any, c_row: Any, rescale: Any) -> None:
    # Adding to `c` after the loop, not before, makes a long sum a sum of short ones: less rounding error.
    slots = [
        (b.gep(c, [b.mul(c_row, I64(index // vectors))]), I64(index % vectors * LANES), total)
        for index, total in enumerate(sums)
    ]
    with b.if_else(b.icmp_unsigned("==", rescale, ir.Constant(rescale.type, None))) as (overwrite, accumulate):
        with overwrite:
            for pointer, index, total in slots:
                emit_store(b, pointer, index, total)
        with accumulate:
            factors = [emit_load(b, rescale, I64(vector * LANES)) for vector in range(vectors)]
            for (pointer, index, total), factor in zip(slots, cycle(factors), strict=False):
                emit_store(b, pointer, index, emit_fma(b, emit_load(b, pointer, index), factor, total))


def _members(b: Builder, view: Any) -> list[Any]:
    return [b.extract_value(view, index) for index in range(len(view.type))]


def _tile_function(module: ir.Module, rows: int, vectors: int, argument_types: list[ir.Type]) -> ir.Function:
    # A function of its own, so that no value of the caller competes for the loop's registers.
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), f"register_tile_{rows}x{vectors}")
    function.attributes.add("noinline")
    c, c_row, rescale, *factors = function.args
    b = Builder(function.append_basic_block())
    _emit_results(b, _emit_sums(b, rows, vectors, factors), vectors, c, c_row, rescale)
    b.ret_void()
    return function


@primitive
def _register_tile(
    b: Builder,
    rows: int,
    vectors: int,
    c: Rows,
    rescale: Floats,
    a: Matrix,
    panel: Rows,
    steps: int,
    pieces: tuple[Longs, int],
) -> None:
    """Run the tile that was generated for this many rows and vectors."""
    arguments: list[Any] = [*_members(b, c), rescale, *_members(b, a), *_members(b, panel), steps, *_members(b, pieces)]
    done = b.append_basic_block("done")
    switch = b.switch(b.add(b.mul(rows, I64(TILE_VECTORS)), vectors), done)
    for width, tallest in enumerate(_HEIGHTS, 1):
        for height in range(1, tallest + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(height * TILE_VECTORS + width, b.block)
            b.call(_tile_function(b.module, height, width, [argument.type for argument in arguments]), arguments)
            b.branch(done)
    b.position_at_end(done)


@primitive
def _tallest_tile(b: Builder, vectors: int) -> int:
    return b.extract_element(ir.VectorType(I64, TILE_VECTORS)(list(_HEIGHTS)), b.sub(vectors, I64(1)))


@helper
def matmul(c: Rows, rescale: Floats, a: Matrix, b: Rows, sizes: Sizes, ahead: Lookahead) -> None:
    """c[i, j] = c[i, j] * rescale[j] + sum over t of a[i, t] * b[t, j]. A null `rescale` overwrites c."""
    (rows, columns, steps), column = sizes, 0
    while column < columns:
        rest = (columns - column) // LANES
        # A last tile of one vector cannot hide the latency of its additions, so split the last two evenly.
        vectors = (rest + 1) // 2 if rest == TILE_VECTORS + 1 else smaller(rest, TILE_VECTORS)
        factors, tallest = rescale + column if address_of(rescale) else rescale, _tallest_tile(vectors)
        for row in range(0, rows, tallest):
            height, out = smaller(rows - row, tallest), Rows(c.start + (row * c.stride + column), c.stride)
            pieces = take_pieces(ahead, steps // PIECE_STEPS if height == tallest else 0, address_of(out.start))
            left = Matrix(a.start + row * a.row_stride, a.row_stride, a.column_stride)
            _register_tile(height, vectors, out, factors, left, Rows(b.start + column, b.stride), steps, pieces)
        column += vectors * LANES
